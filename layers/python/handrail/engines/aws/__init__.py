"""The AWS engine and its Lambda entry points.

An execution carries only a small cursor. The handlers read the journal to decide what to do, so any execution
can be lost or repeated.
"""
