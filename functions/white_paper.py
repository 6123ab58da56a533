"""Writes a short paper from given sources, and checks every figure in it against them."""

import re

from pydantic import BaseModel, Field

from handrail import Agent, step
from handrail.patterns.refine import Check, Draft, Round

SOURCES_PER_ROUND = 3
_NUMBER_PATTERN = re.compile(r"\d+(?:[.,]\d+)*")


class Brief(BaseModel):
    topic: str
    audience: str
    sources: list[str] = Field(min_length=1)


@step
def find_sources(round: Round[Brief]) -> list[str]:
    """Return the unused sources that share the most words with the topic and the open questions."""
    questions = round.draft.open_questions if round.draft else []
    query_words = _extract_words(" ".join([round.request.topic, *questions, *round.feedback]))
    unused = [source for source in round.request.sources if source not in round.facts]
    return sorted(unused, key=lambda source: -len(query_words & _extract_words(source)))[:SOURCES_PER_ROUND]


outline = Agent(
    "outline",
    prompt="Sources: {material}\n\nOutline, in three sentences, a paper on {request.topic} for "
    "{request.audience}. List the questions that the sources leave open.",
    input=Round[Brief],
    output=Draft,
    max_tokens=600,
)

write = Agent(
    "write",
    prompt="New sources: {material}\nThe draft so far: {draft.text}\nThe checker's objections: {objections}\n"
    "The editor's feedback: {feedback}\n\nRewrite the draft as one paragraph on {request.topic} for "
    "{request.audience}. Use only figures from the sources. List any claim that you are unsure of.",
    input=Round[Brief],
    output=Draft,
    max_tokens=600,
)


@step
def check_figures(round: Round[Brief]) -> Check:
    assert round.draft
    used, sources = _extract_numbers(round.draft.text), round.request.sources
    cited = [source for source in sources if _extract_numbers(source) & used]
    objections = [f"no source has the figure {n}" for n in sorted(used - _extract_numbers(" ".join(sources)))]
    if not cited:
        objections.append("the draft cites no figure from the sources")
    if round.number == 1:
        objections.append("this is only the outline")
    return Check(verified=not objections, facts=cited, objections=objections, score=len(cited))


def _extract_words(text: str) -> set[str]:
    return set(re.findall(r"\w{4,}", text.lower()))


def _extract_numbers(text: str) -> set[str]:
    return set(_NUMBER_PATTERN.findall(text))
