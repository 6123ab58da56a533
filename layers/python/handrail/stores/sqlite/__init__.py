"""The local store, on one SQLite file."""
