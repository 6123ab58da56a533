"""`Loop` and `FixAgent`: validate a draft, fix its invalid fields and repeat."""
