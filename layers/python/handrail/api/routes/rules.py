"""Routes that read, test and publish a workflow's decision tables."""

from base64 import b64encode
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from handrail.api import responses, rule_responses
from handrail.api.calls import Call
from handrail.api.routing import (
    BINARY,
    Comment,
    HttpResponse,
    Name,
    RequestModel,
    RouteGroup,
    build_attachment,
)

if TYPE_CHECKING:
    from handrail.rules.table import DecisionTable

Router = Annotated[Name | None, Field(description="A name or path; not needed where there is one table")]
Version = Annotated[Name | None, Field(description='The start of a SHA-256, or "deployed"')]
FileName = Annotated[Name, Field(description="Its extension selects the format: .xlsx, .csv, .yaml or .json")]
Revision = Annotated[Name | None, Field(description="Refuse unless the status still has this revision")]

routes = RouteGroup("rules")


class Change(RequestModel):
    note: Comment = ""
    revision: Revision = None


class Rollback(Change):
    to: Version = None


@routes.add("GET /workflows/<workflow>/rules", "get_rules")
def get_rules(
    call: Call, workflow: str, router: Router = None, version: Version = None
) -> rule_responses.Rules:
    """Get the active table or an earlier version, as data and as spreadsheet rows."""
    from handrail.rules.inputs import infer_cell_kinds
    from handrail.rules.io.export import iter_rows

    status = call_as_reader(call, workflow, "status", router=router)
    table = _load_table(call, workflow, router, version or status["table"])  # the table of the same revision
    rows = [list(row) for row in iter_rows(table)]
    return rule_responses.Rules(
        status=status, sha256=table.sha256, table=table.as_data(), rows=rows, fields=infer_cell_kinds(table)
    )


@routes.add("GET /workflows/<workflow>/rules/file", "download_rules", media_type=BINARY)
def download_rules(
    call: Call,
    workflow: str,
    format: Literal["csv", "xlsx", "yaml", "json"] = "csv",
    router: Router = None,
    version: Version = None,
) -> HttpResponse:
    """Download the table as an editable file."""
    from handrail.rules.io.export import dump_table

    name = f"{workflow}-rules.{format}"
    return build_attachment(dump_table(_load_table(call, workflow, router, version), name), name)


@routes.add("GET /workflows/<workflow>/rules/history", "list_publications")
def list_publications(
    call: Call, workflow: str, router: Router = None
) -> responses.Items[rule_responses.Publication]:
    """List the publications, newest first."""
    history = call_as_reader(call, workflow, "history", router=router)
    return responses.Items(items=[rule_responses.Publication(**entry) for entry in history])


@routes.add("GET /workflows/<workflow>/rules/canary", "compare_canary")
def compare_canary(call: Call, workflow: str, router: Router = None) -> rule_responses.CanaryComparison:
    """Compare the running canary with the active table."""
    return rule_responses.CanaryComparison(**call_as_reader(call, workflow, "compare", router=router))


@routes.add("POST /workflows/<workflow>/rules/try", "try_rules")
def try_rules(
    call: Call,
    workflow: str,
    body: Any,
    router: Router = None,
    version: Version = None,
    cells: Annotated[bool, Field(description='Read strings as spreadsheet cells, such as "12,000"')] = False,
) -> rule_responses.TableDecision:
    """Validate an input as a run would, and explain which rule matches and why no earlier one does."""
    options = {"cells": True} if cells else {}  # an earlier release has no such parameter
    decision = call_as_reader(
        call, workflow, "try_input", router=router, input=body, version=version, **options
    )
    return rule_responses.TableDecision(**decision)


@routes.add("POST /workflows/<workflow>/rules/check", "check_rules")
def check_rules(
    call: Call, workflow: str, upload: bytes, name: FileName, sheet: Name | None = None, router: Router = None
) -> rule_responses.TableCheck:
    """Report a table's errors and warnings only, which is faster than a review."""
    table = _encode_file(upload, name, sheet)
    return rule_responses.TableCheck(
        findings=call_as_publisher(call, workflow, "check", router=router, table=table)
    )


@routes.add("POST /workflows/<workflow>/rules/review", "review_rules")
def review_rules(
    call: Call, workflow: str, upload: bytes, name: FileName, sheet: Name | None = None, router: Router = None
) -> rule_responses.TableReview:
    """Report a table's conflicts and the decisions that it would change, without publishing it."""
    review = call_as_publisher(
        call, workflow, "review", router=router, table=_encode_file(upload, name, sheet)
    )
    return rule_responses.TableReview(**review)


@routes.add("POST /workflows/<workflow>/rules/publish", "publish_rules")
def publish_rules(
    call: Call,
    workflow: str,
    upload: bytes,
    name: FileName,
    sheet: Name | None = None,
    router: Router = None,
    note: Comment = "",
    percent: Annotated[float | None, Field(gt=0, lt=100, description="A canary's share of runs")] = None,
    replacing: Annotated[Name | None, Field(description="Refuse unless this SHA-256 is active")] = None,
    revision: Revision = None,
) -> rule_responses.PublishedTable:
    """Check a table and activate it."""
    options = {"router": router, "note": note, "percent": percent, "replacing": replacing}
    table = _encode_file(upload, name, sheet)
    status = call_as_publisher(call, workflow, "publish", table=table, revision=revision, **options)
    return rule_responses.PublishedTable(**status)


@routes.add("POST /workflows/<workflow>/rules/promote", "promote_rules")
def promote_rules(
    call: Call, workflow: str, body: Change, router: Router = None
) -> rule_responses.TableStatus:
    """Activate the canary's table for every run."""
    status = call_as_publisher(call, workflow, "promote", router=router, **body.model_dump())
    return rule_responses.TableStatus(**status)


@routes.add("POST /workflows/<workflow>/rules/rollback", "roll_back_rules")
def roll_back_rules(
    call: Call, workflow: str, body: Rollback, router: Router = None
) -> rule_responses.TableStatus:
    """Stop the canary or, if there is none, activate an earlier table."""
    status = call_as_publisher(call, workflow, "rollback", router=router, **body.model_dump())
    return rule_responses.TableStatus(**status)


def _load_table(call: Call, workflow: str, router: str | None, version: str | None) -> DecisionTable:
    from handrail.rules.table import DecisionTable

    return DecisionTable.loads(
        call_as_reader(call, workflow, "table", router=router, version=version), "table.json"
    )


def _encode_file(content: bytes, name: str, sheet: str | None) -> dict[str, Any]:
    return {"content": b64encode(content).decode(), "name": name, "sheet": sheet}


def call_as_reader(call: Call, workflow: str, operation: str, **arguments: Any) -> Any:
    call.caller.require(workflow, "read", "publish")
    return call.engine.call_tables(workflow, operation, arguments, call.actor)


def call_as_publisher(call: Call, workflow: str, operation: str, **arguments: Any) -> Any:
    call.caller.require(workflow, "publish")
    return call.engine.call_tables(workflow, operation, arguments, call.actor)
