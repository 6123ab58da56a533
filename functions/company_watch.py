"""Five sources of facts about one company. The request contains their data, so no feed is needed."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from handrail import Agent, step
from handrail.patterns.parallel import Consensus, Verdict

Outlook = Literal["growing", "stable", "shrinking"]

_STABLE_THRESHOLD = 0.03  # a change of less than this share counts as stable


class Filing(BaseModel):
    filed: datetime
    revenue_millions: float
    revenue_millions_before: float = Field(gt=0)
    staff: int


class Estimate(BaseModel):
    made: datetime
    revenue_millions: float


class Filings(BaseModel):
    filings: list[Filing] = []


class Estimates(BaseModel):
    estimates: list[Estimate] = []


class Prices(BaseModel):
    closing_prices: list[float] = []


class Postings(BaseModel):
    open_roles_by_month: list[int] = []


class Press(BaseModel):
    company: str
    articles: list[str] = []
    press_releases: list[str] = []


class Dossier(Press, Filings, Estimates, Prices, Postings):
    """Each source takes only its own part."""


class CompanyFacts(BaseModel):
    outlook: Outlook | None = None
    revenue_millions: float | None = None
    staff: int | None = None
    as_of: datetime | None = None


class Story(BaseModel):
    outlook: Literal["growing", "stable", "shrinking", "not mentioned"]


def classify_trend(series: list[float]) -> Outlook:
    if len(series) < 2:
        raise LookupError("a trend needs at least two figures")
    change = series[-1] - series[0]
    return (
        "stable" if abs(change) <= _STABLE_THRESHOLD * series[0] else "growing" if change > 0 else "shrinking"
    )


@step
def read_filings(data: Filings) -> CompanyFacts:
    if not data.filings:
        raise LookupError("there is no filing")
    latest = max(data.filings, key=lambda filing: filing.filed)
    return CompanyFacts(
        outlook=classify_trend([latest.revenue_millions_before, latest.revenue_millions]),
        revenue_millions=latest.revenue_millions,
        staff=latest.staff,
        as_of=latest.filed,
    )


@step
def read_estimates(data: Estimates) -> CompanyFacts:
    if not data.estimates:
        raise LookupError("there is no estimate")
    latest = max(data.estimates, key=lambda estimate: estimate.made)
    return CompanyFacts(revenue_millions=latest.revenue_millions, as_of=latest.made)


@step
def read_prices(data: Prices) -> CompanyFacts:
    return CompanyFacts(outlook=classify_trend(data.closing_prices))


@step
def read_postings(data: Postings) -> CompanyFacts:
    return CompanyFacts(outlook=classify_trend([*data.open_roles_by_month]))


read_news = Agent(
    "read_news",
    prompt="By these articles alone, is {company} growing, stable or shrinking?\n\n{articles}",
    input=Press,
    output=Story,
    max_tokens=100,
)

read_press_releases = Agent(
    "read_press_releases",
    prompt="By these press releases alone, is {company} growing, stable or shrinking?\n\n{press_releases}",
    input=Press,
    output=Story,
    max_tokens=100,
)

weigh_evidence = Agent(
    "weigh_evidence",
    prompt="Sources contradict each other about a company. Give the likeliest account.\n\n{readings}",
    input=Consensus[CompanyFacts],
    output=Verdict[CompanyFacts],
    max_tokens=500,
)
