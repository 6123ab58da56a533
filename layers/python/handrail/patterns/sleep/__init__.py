"""`Sleep`: a durable timer."""
