"""Connects the providers to Pydantic AI's model layer. Imported only when a model is first called."""
