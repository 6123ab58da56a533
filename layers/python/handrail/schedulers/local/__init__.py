"""Schedules the lanes of a run on threads."""
