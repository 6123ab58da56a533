"""Aggregates of runs for statistics, compacted from the index and the journal when they are read."""
