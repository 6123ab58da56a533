"""Explains a step that called models: its messages, its tool calls, and where its time went."""
