"""Derives a run's AG-UI events from its journal and from the live text of its model requests."""
