"""Configurable sources for a Parallel."""

from datetime import datetime
from decimal import Decimal

from pydantic import BaseModel

from handrail import Parallel, Workflow

ACME = {"company": "Acme"}


class Query(BaseModel):
    company: str
    note: str = ""


class Facts(BaseModel):
    outlook: str | None = None
    revenue: float | None = None
    staff: int | None = None
    price: Decimal | None = None
    as_of: datetime | None = None


class Feed:
    def __init__(self, **facts):
        self.facts, self.down, self.calls = facts, False, 0

    def __call__(self, query: Query) -> Facts:
        self.calls += 1
        if self.down:
            raise ConnectionError("no answer")
        return Facts(**self.facts)


def build_watch_workflow(sources, **options):
    return Workflow("watch", Parallel(sources, **options))
