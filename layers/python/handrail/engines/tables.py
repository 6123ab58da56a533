"""Publishes a workflow's decision tables without a deploy. The command line and the HTTP API call this."""

from dataclasses import replace
from typing import Any

from handrail.definition.workflow import Workflow
from handrail.engines.publications import Json, Publications
from handrail.errors import DefinitionError, InvalidInputError, NotFoundError, Problem, UnroutableContextError
from handrail.journal.records import Actor
from handrail.patterns.router.actions import TableDecision
from handrail.patterns.router.table_compatibility import find_list_fields
from handrail.rules.analysis.diff import Diff, Replay, count_moves, diff
from handrail.rules.check import check, explain
from handrail.rules.conditions import Diagnostic
from handrail.rules.table import DecisionTable
from handrail.runtime.lifecycle import validate_input
from handrail.serialization.contracts import get_contract
from handrail.stores.base import Store

_MAX_LISTED_EDITS = 1000


def list_table_routers(workflow: Workflow) -> dict[str, TableDecision]:
    """Return the workflow's table routers, by node path."""
    return {path: node for path, node in workflow.plan.nodes.items() if isinstance(node, TableDecision)}


def find_table_router(workflow: Workflow, router: str | None = None) -> TableDecision:
    """Return the router with the name or path `router`, which is optional if there is only one."""
    nodes = list_table_routers(workflow)
    matches = [node for node in nodes.values() if router in (None, node.name)]
    if router in nodes:
        return nodes[router]
    if len(matches) == 1:
        return matches[0]
    if not nodes:
        raise NotFoundError(f'workflow "{workflow.name}" has no router with a decision table')
    raise InvalidInputError(f'choose a router of workflow "{workflow.name}": {", ".join(nodes)}')


def check_table_for_router(node: TableDecision, table: DecisionTable) -> list[Diagnostic]:
    """Return the table's diagnostics, including its incompatibilities with the router."""
    return [
        *node.live.find_errors(table),
        *(f for f in check(table, find_list_fields(table, node.input_type)) if f.code != "no_default"),
    ]


class LiveTables(Publications[DecisionTable]):
    """Manages the published tables of one router. The caller is responsible for authorization.

    Args:
        store: The engine's store.
        workflow: The deployed workflow.
        router: The name or path of the router. Optional if the workflow has one table.

    Raises:
        NotFoundError: The workflow has no router with a decision table.
        InvalidInputError: `router` does not identify exactly one router.
    """

    def __init__(self, store: Store, workflow: Workflow, router: str | None = None) -> None:
        self.node = find_table_router(workflow, router)
        super().__init__(store, workflow.name, self.node.path, self.node.live)
        self._router_plan = replace(workflow.plan, input=get_contract(self.node.input_type))

    def table(self, version: str | None = None) -> DecisionTable:
        """Return one version of the table.

        Args:
            version: "deployed", or 6 or more leading digits of a SHA-256 in the history. Defaults to the
                active table.

        Raises:
            NotFoundError: `version` does not identify exactly one table.
        """
        return self.load_version(version)

    def check(self, table: DecisionTable) -> list[Diagnostic]:
        """Return the diagnostics of `table` for this router."""
        return check_table_for_router(self.node, table)

    def try_input(self, input: Any, version: str | None = None, *, cells: bool = False) -> Json:
        """Decide as a run would, after the same validation, defaults and conversions. Starts nothing.

        Args:
            input: The value that reaches the router.
            version: As for `table`.
            cells: First read each string as a spreadsheet cell of its field's type, such as "12,000".

        Returns:
            The `label`, the matching `rule`, and the `verdicts` of each rule down to that one.

        Raises:
            InvalidInputError: `input` does not fit the router's input type.
            UnroutableContextError: A field has a type that the rules cannot compare.
        """
        from handrail.rules.inputs import convert_cells

        table = self.table(version)
        if cells:
            input = convert_cells(input, table, self.node.input_type)
        verdicts = explain(table, validate_input(self._router_plan, input).decode())
        match = next((verdict for verdict in verdicts if verdict.matched), None)
        return {
            "label": match and match.label,
            "rule": match and match.rule,
            "verdicts": [verdict._asdict() for verdict in verdicts],
        }

    def review(self, table: DecisionTable) -> Json:
        """Return the diagnostics of `table`, its differences from the active table, and a replay."""
        from handrail.rules.analysis.edits import list_edits

        pointer = self._load_pointer()
        findings, old = self.check(table), self._load_active(pointer)
        known_warnings = {_identify_finding(finding) for finding in self.check(old)} if findings else set()
        edits = list_edits(old, table)
        return {
            "ok": all(finding.severity != "error" for finding in findings),
            "sha256": table.sha256,
            "replacing": pointer["table"],
            "revision": self._format_revision(pointer),
            "findings": [
                finding.as_json() | {"is_new": _identify_finding(finding) not in known_warnings}
                for finding in findings
            ],
            "edits": edits[:_MAX_LISTED_EDITS],
            "edit_count": len(edits),
            "diff": self.diff(table, old),
            "replay": self.replay(table, old),
        }

    def publish(
        self,
        table: DecisionTable,
        actor: Actor,
        *,
        percent: float | None = None,
        note: str = "",
        strict: bool = False,
        replacing: str | None = None,
        revision: str | None = None,
    ) -> Json:
        """Activate a table, or start a canary with it.

        Args:
            table: The new table.
            actor: Who is recorded in the history.
            percent: Route only this percentage of runs with `table`.
            note: A comment for the history.
            strict: Treat warnings as errors.
            replacing: The SHA-256 of the table that is expected to be active.
            revision: The `revision` of the status that the caller last read.

        Returns:
            The new status, with `warnings`.

        Raises:
            DefinitionError: `table` has errors.
            InvalidInputError: `percent` or `note` is out of range.
            ConflictError: `replacing` or `revision` is stale, or another canary is running.
        """
        findings = self.check(table)
        if errors := [finding for finding in findings if strict or finding.severity == "error"]:
            raise DefinitionError(Problem(finding.location, finding.message) for finding in errors)
        status = self._publish_version(table, actor, percent, note, replacing, revision)
        return status | {"warnings": [finding.as_json() for finding in findings]}

    def diff(self, new: DecisionTable, old: DecisionTable | None = None) -> Diff:
        """Return the inputs that `new` decides differently from `old` (default: the active table)."""
        return diff(old or self.table(), new, find_list_fields(new, self.node.input_type))

    def replay(self, new: DecisionTable, old: DecisionTable | None = None, limit: int = 1000) -> Replay:
        """Count the decisions of the latest `limit` unerased runs that `new` would change from `old`."""
        old = old or self.table()
        values = ((run_id, visit.input.decode()) for run_id, visit in self._iter_recorded_visits(limit))
        return count_moves(
            (run_id, _find_label(old, value), _find_label(new, value)) for run_id, value in values
        )


def _find_label(table: DecisionTable, value: Any) -> str | None:
    try:
        return table.decide(value).label
    except UnroutableContextError:
        return None


def _identify_finding(finding: Diagnostic) -> tuple[Any, ...]:
    """Return a key that ignores the finding's location and example, which differ between two files."""
    detail = finding.message if finding.code == "lookalike" else None  # one rule can have several
    return finding.code, finding.rules, detail
