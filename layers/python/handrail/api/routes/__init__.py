"""The routes. Each checks the caller's permission and delegates to the engine."""
