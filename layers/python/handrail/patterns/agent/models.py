"""The public types of an `Agent`."""

from handrail.errors import HandrailError


class AgentStoppedError(HandrailError):
    """An agent was stopped before it answered. `details["reason"]` is "max_turns" or "repeating"."""
