"""`WaitFor`: waits for an external event."""
