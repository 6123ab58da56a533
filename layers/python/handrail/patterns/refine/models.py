"""The input and output types of a `Refine`, and the comparison of two versions."""

import re
from collections import Counter
from difflib import unified_diff
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

_SHINGLE_CHARACTERS = 5
_SENTENCE_END = re.compile(r"\n|(?<=[.!?]) +|(?<=[。！？])")


def _omit_docstring(schema: dict[str, Any], model: type) -> None:
    """Keep Draft's docstring out of the schema that is sent to models. A subclass keeps its own."""
    if model.__doc__ == Draft.__doc__:
        schema.pop("description", None)


class Draft(BaseModel):
    """One version of the work: its `text`, what remains open or uncertain, and a `confidence` from 0 to 1."""

    model_config = ConfigDict(json_schema_extra=_omit_docstring)

    text: str
    open_questions: list[str] = []
    uncertain_claims: list[str] = []
    confidence: float = Field(default=0, ge=0, le=1)


Stop = Literal["converged", "verified", "accepted", "budget", "deadline", "max_rounds", "review_expired"]


class Round[T, D = Draft](BaseModel):
    """The input of one round: the request of type `T`, the latest draft, and the context so far."""

    number: int  # from 1
    request: T
    draft: D | None = None  # the latest version
    facts: list[str] = []  # every fact verified so far
    material: list[str] = []  # gathered for this round
    objections: list[str] = []  # the checker's objections to the latest version
    feedback: list[str] = []  # the comments of every rejected review

    def __prompt_footer__(self) -> str:
        """Return the verified facts, which are appended to every prompt rendered from a round."""
        return (
            "\n- ".join(["Verified facts, which nothing may contradict:", *self.facts]) if self.facts else ""
        )


class Check(BaseModel):
    """A checker's view of one version. The `score`, if any, tells which version is best."""

    verified: bool
    facts: list[str] = []
    objections: list[str] = []
    score: float = 0


class Change(BaseModel):
    """How a round's text differs from the one before."""

    round: int
    similarity: float
    diff: str


class Review[D = Draft](BaseModel):
    """What a person is shown when the work pauses."""

    why: str
    draft: D
    change: Change
    facts: list[str]
    objections: list[str]


class Refined[D = Draft](BaseModel):
    """The result of a `Refine`: the chosen draft, why the rounds stopped, and each round's change."""

    draft: D
    stopped: Stop
    needs_review: bool
    rounds: int
    facts: list[str]
    changes: list[Change]


def compute_text_similarity(before: str, after: str) -> float:
    """Return the Dice coefficient of the texts' character shingles. Linear, and script-independent."""
    old, new = (
        Counter(
            text[index : index + _SHINGLE_CHARACTERS]
            for index in range(max(len(text) - _SHINGLE_CHARACTERS + 1, 1))
        )
        for text in (" ".join(before.split()), " ".join(after.split()))
    )
    return 2 * (old & new).total() / (old.total() + new.total())


def diff_text(before: str, after: str) -> str:
    """Return a unified diff by sentence, since a paragraph of prose is often one line."""
    old, new = ([part for part in _SENTENCE_END.split(text) if part.strip()] for text in (before, after))
    return "\n".join(list(unified_diff(old, new, lineterm="", n=1))[2:])
