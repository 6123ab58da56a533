"""Readers of the files that users write: JSON, YAML, CSV, JSON Lines and xlsx."""
