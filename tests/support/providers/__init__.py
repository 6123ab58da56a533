"""A loopback server that simulates each provider, and rejects a request that breaks its documented rules."""
