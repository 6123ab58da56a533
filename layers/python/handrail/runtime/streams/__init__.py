"""What a run does for the readers of its stream. `engines.streaming` is the reading side."""
