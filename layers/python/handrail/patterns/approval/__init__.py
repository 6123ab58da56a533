"""`Approval`: people decide whether a run continues."""
