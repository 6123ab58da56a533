"""Public types of `WaitFor`."""

from handrail.errors import HandrailError


class EventTimeoutError(HandrailError):
    """The event did not arrive before the WaitFor's timeout."""
