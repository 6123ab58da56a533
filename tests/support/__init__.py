"""Helpers and fixtures that tests of several packages share."""

from pathlib import Path

PROJECT_ROOT = Path(__file__).parents[2]
