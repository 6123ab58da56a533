"""Reserves and settles tokens, dollars, calls and time against budgets."""
