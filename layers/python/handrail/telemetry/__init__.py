"""Derives metrics and traces from journal records."""
