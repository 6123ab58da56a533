"""Reads and writes decision tables as YAML, JSON, CSV and xlsx."""
