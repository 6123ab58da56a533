"""The groups of operations that `Engine` is composed of."""
