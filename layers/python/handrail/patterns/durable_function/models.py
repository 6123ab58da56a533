"""Public errors of durable functions."""

from handrail.errors import HandrailError, NeedsHumanError


class NondeterminismError(NeedsHumanError):
    """A replay did not request a recorded call. `details` has the `recorded` and the `requested` calls."""


class UndeclaredCalleeError(NeedsHumanError):
    """A durable function requested a callee or an event that its definition does not have."""


class NotDurableError(HandrailError):
    """A durable function did something that cannot be replayed, such as I/O or a direct call of a step."""
