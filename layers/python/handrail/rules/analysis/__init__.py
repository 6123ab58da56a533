"""Searches the input space of a decision table for overlaps and differences."""
