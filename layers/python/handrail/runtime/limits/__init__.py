"""Rate and concurrency limits that hold across runs."""
