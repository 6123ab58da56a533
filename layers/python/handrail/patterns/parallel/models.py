"""Public types of `Parallel`."""

from dataclasses import KW_ONLY, dataclass
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from handrail.clock import Duration
from handrail.definition.flow import FlowLike
from handrail.patterns.swarm.models import Reason

FallbackLevel = Literal["history", "backups", "partial", "fail"]


@dataclass(frozen=True)
class Source:
    """A flow that `Parallel` queries, with its options.

    Args:
        flow: The flow that returns the source's reading.
        timeout: The limit for the whole flow, waits included. Without it, the flow has 30 s of working
            time, and each wait has its own timeout.
        reliability: The source's initial weight, above 0 and at most 1. Feedback adjusts it.
        backup: A source to query if this one is lost.
    """

    flow: FlowLike
    _: KW_ONLY
    timeout: Duration | None = None
    reliability: float = 0.8
    backup: FlowLike | Source | None = None


class Reading[T](BaseModel):
    """One source's result.

    Attributes:
        value: The result, reduced to the fields of `facts` if there are any.
        origin: Where the value came from. A reading from `history` fills gaps and never votes.
        as_of: When the value was true.
        reliability: The source's weight in a vote, from 0 to 1.
    """

    value: T
    origin: Literal["live", "backup", "history"]
    as_of: datetime
    reliability: float


class Finding(BaseModel):
    """How one field was decided.

    Attributes:
        status: The result of the vote.
        confidence: The fraction of the total weight that supports the value.
        supporting: The sources that agree with the value.
        dissenting: The sources that contradict it.
        tied: The sources on each side of a tie.
    """

    status: Literal["agreed", "disputed", "tie", "verified", "filled", "not_mentioned"]
    confidence: float = 0
    supporting: list[str] = []
    dissenting: list[str] = []
    tied: list[list[str]] = []


class LostSource(BaseModel):
    """A source that returned no usable result: why, and what replaced it."""

    source: str
    reason: Reason
    detail: str
    replaced_by: Literal["backup", "history"] | None = None


class Verdict[T](BaseModel):
    """What a verifier returns. Only the disputed fields of `value` are read; None leaves one undecided."""

    value: T
    account: str = Field(description="The likeliest account of what is true, and why")
    confidence: float = Field(ge=0, le=1)


class Verification(BaseModel):
    """The verifier's explanation and confidence, and the sources that contradict its verdict."""

    account: str
    confidence: float
    dissenting: list[str]


class Consensus[T](BaseModel):
    """The result of a `Parallel`.

    Attributes:
        status: `degraded` if every lost source was replaced, `partial` if some were not.
        value: The decided record, or None if the sources have no fields in common.
        findings: How each field was decided.
        readings: Each source's result.
        lost: The sources that returned no usable result.
        warnings: One message for each lost source.
        verification: The verifier's result, if it ran.
    """

    status: Literal["complete", "degraded", "partial"]
    value: T | None
    findings: dict[str, Finding]
    readings: dict[str, Reading[T]]
    lost: list[LostSource]
    warnings: list[str]
    verification: Verification | None = None

    @property
    def disputed(self) -> list[str]:
        """The fields on which the sources contradict each other."""
        return [name for name, finding in self.findings.items() if finding.dissenting or finding.tied]
