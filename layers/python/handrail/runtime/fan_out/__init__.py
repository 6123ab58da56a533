"""Starts child lanes, limits their concurrency and joins them."""
