"""The response models of the routes for decision tables and intent routers."""

from datetime import datetime
from typing import Any

from pydantic import Field

from handrail.api.responses import JsonObject, ResponseModel, Timestamp


class TableStatus(ResponseModel):
    workflow: str
    router: str
    deployed: str
    table: str = Field(description="The SHA-256 of the active table")
    revision: str | None = None
    published: str | None
    canary: JsonObject | None
    set_aside: JsonObject | None = Field(None, description="A publication that a deploy made inactive")
    last: JsonObject | None
    refresh: float


class PublishedTable(TableStatus):
    warnings: list[JsonObject]


class Rules(ResponseModel):
    status: TableStatus
    sha256: str
    table: JsonObject
    rows: list[list[Any]]
    fields: dict[str, str] = Field(description="The kind of each tested field, such as number or date")


class Publication(ResponseModel):
    number: int
    action: str
    table: str
    deployed: str
    actor: JsonObject
    at: Timestamp
    note: str


class CanaryComparison(ResponseModel):
    stable: JsonObject
    canary: JsonObject


class TableDecision(ResponseModel):
    label: str | None
    rule: str | None
    verdicts: list[JsonObject]


class TableReview(ResponseModel):
    ok: bool
    sha256: str
    replacing: str
    revision: str | None = None
    findings: list[JsonObject]
    edits: list[JsonObject] = Field([], description="The old and new cells of the first 1,000 changed rules")
    edit_count: int = 0
    diff: JsonObject
    replay: JsonObject


class TableCheck(ResponseModel):
    findings: list[JsonObject]


class ExamplesReview(ResponseModel):
    sha256: str
    replacing: str
    revision: str
    changes: list[JsonObject]
    omitted: dict[str, int] = Field(
        description="Labelled texts that are private, or whose label has no route"
    )
    evaluation: JsonObject | None
    replay: JsonObject | None
    warnings: list[str]


class IntentRouter(ResponseModel):
    router: str
    labels: list[str]


class QueuedText(ResponseModel):
    id: str
    run_id: str
    at: datetime
    text: str
    guess: str | None
    label: str | None
    labelled_by: str | None
    labelled_at: datetime | None
    count: int = Field(description="The number of equal texts")
    is_private: bool
    dismissed: bool


class TextReference(ResponseModel):
    id: str


class LabelledText(TextReference):
    label: str
