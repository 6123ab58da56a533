"""The stored records: journal entries, their typed headers and cursors, and index rows."""
