"""The signals that end an attempt during a rerun. Not Exceptions, so that no handler catches them."""

from handrail.engines.evaluation.recording import Visit
from handrail.engines.evaluation.values import Difference


class Diverged(BaseException):
    """The rerun needs a result that the recording does not have."""

    def __init__(self, difference: Difference) -> None:
        self.difference = difference


class UseRecording(BaseException):
    """A pure node cannot finish offline, and takes the result of `visit` instead."""

    def __init__(self, visit: Visit) -> None:
        self.visit = visit


class Aborted(BaseException):
    """Carries `error` out of the rerun, past the workflow's own error handling."""

    def __init__(self, error: Exception) -> None:
        self.error = error
