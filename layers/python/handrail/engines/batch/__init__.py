"""Runs a workflow on each row of a file, so that a rerun repeats no row."""
