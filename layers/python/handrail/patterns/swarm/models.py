"""Public types of `Swarm`."""

from typing import Literal

from pydantic import BaseModel

from handrail.errors import HandrailError

Reason = Literal["failed", "timeout", "expired", "no_agent", "not_needed"]


class TooFewResultsError(HandrailError):
    """A join received fewer results than its minimum. `details["missing"]` lists the causes."""


class Missing(BaseModel):
    """A task that returned no result, and the reason."""

    partition: str
    index: int  # of its task in what `split` returned
    reason: Reason
    detail: str
    agent: str | None = None


class Gathered[T](BaseModel):
    """The input of a swarm's `merge`.

    Attributes:
        status: `partial` if any task is missing.
        results: The results, in task order.
        partitions: The partition of each result.
        missing: The tasks that returned no result.
    """

    status: Literal["complete", "partial"]
    results: list[T]
    partitions: list[str]
    missing: list[Missing]
