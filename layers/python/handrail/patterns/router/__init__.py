"""`Router`: routes a value by a decision table or a function."""
