from decimal import Decimal
from typing import Any

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, model_validator

from handrail import Chain, Context, FixRequest, Loop, Sensitive, Violation, Workflow
from handrail.engines.views import serialize_record
from handrail.errors import DefinitionError, InvalidInputError
from handrail.patterns.loop.models import Exhausted


class Clause(BaseModel):
    title: str
    rate: Decimal


class Deal(BaseModel):
    party: str = "Acme"
    clauses: list[Clause]


def build_deal(*rates):
    return Deal(clauses=[Clause(title=f"clause {n}", rate=rate) for n, rate in enumerate(rates)])


def check(draft: Deal) -> list[Violation]:
    return [
        Violation(error_code="HIGH", field_path=f"$.clauses[{n}].rate", expected="3 at most", actual=c.rate)
        for n, c in enumerate(draft.clauses)
        if c.rate > 3
    ]


def lower_and_change_other_fields(request: FixRequest[Deal]) -> Deal:
    return Deal(party="Other", clauses=[Clause(title="?", rate=c.rate - 1) for c in request.current.clauses])


def return_unchanged(request: FixRequest[Deal]) -> Deal:
    return request.current


def list_stop_reasons(engine, run):
    return [(r.info["stopped"], r.info["iterations"]) for r in engine.journal(run.id) if "stopped" in r.info]


def test_loop_changes_only_named_fields_and_validates_the_last_fix(engine):
    run = engine.run(Workflow("deals", Loop(check, lower_and_change_other_fields)), build_deal(1, 6))
    assert run.output == build_deal(1, 3)
    assert list_stop_reasons(engine, run) == [("passed", 3)]


def test_loop_exhaustion_fails_with_the_last_draft_and_a_resume_allows_more_fixes(engine):
    run = engine.run(
        Workflow("deals", Loop(check, lower_and_change_other_fields, max_iterations=2)), build_deal(6)
    )
    assert (run.status, run.output, run.error.type) == ("failed", None, "LoopExhaustedError")
    assert "HIGH at $.clauses[0].rate" in run.error.message
    assert Deal(**run.error.details["draft"]) == build_deal(4)
    assert [v["actual"] for v in run.error.details["violations"]] == [4]
    assert list_stop_reasons(engine, run) == [("max_iterations", 2)]
    assert engine.resume(run.id).output == build_deal(3)


def test_loop_revalidates_a_human_draft(engine):
    run = engine.run(Workflow("deals", Loop(check, return_unchanged, on_exhausted="human")), build_deal(9))
    [task] = engine.tasks(run_id=run.id)
    assert run.status == "needs_human"
    assert task.data["clauses"][0]["rate"] == "9"
    assert task.evidence["details"]["stopped"] == "no_progress"

    def supply(value):
        return engine.supply(engine.tasks(run_id=run.id)[0].id, value)

    with pytest.raises(InvalidInputError, match="clauses"):
        supply({"party": "Acme"})
    assert supply(build_deal(8).model_dump(mode="json")).status == "needs_human"
    assert supply(build_deal(2, 1).model_dump(mode="json")).output == build_deal(2, 1)


def test_loop_passes_evidence_to_on_exhausted(engine):
    def escalate(last: Exhausted[Deal]) -> str:
        return f"{last.stopped}: {last.violations[0].error_code}, {last.current.clauses[0].rate}"

    flow = Workflow("deals", Loop(check, lower_and_change_other_fields, 1, on_exhausted=escalate))
    assert engine.run(flow, build_deal(9)).output == "max_iterations: HIGH, 8"


def test_loops_nest_and_each_fix_has_its_own_idempotency_key(local_engine):
    keys = []

    def lower(request: FixRequest[Deal], ctx: Context) -> Deal:
        keys.append(ctx.idempotency_key)
        return lower_and_change_other_fields(request)

    def return_draft(draft: Deal) -> Deal:
        return draft

    def return_current(request: FixRequest[Deal]) -> Deal:
        assert request.original == build_deal(7)
        return request.current

    flow = Loop(
        Chain(return_draft, check), Chain(return_current, Loop(check, lower, 2, on_exhausted=return_draft))
    )
    assert local_engine.run(Workflow("deals", flow), build_deal(7)).output == build_deal(3)
    assert len(set(keys)) == len(keys) == 4


def run_on(engine, draft, report, *proposals):
    """Run a loop over plain data whose validator and fixer are given as data."""
    remaining = iter(proposals)

    def validate(draft: Any) -> Any:
        return report(draft)

    def fix(request: FixRequest[Any]) -> Any:
        return next(remaining)

    return engine.run(Workflow("plain", Loop(validate, fix, 5)), draft)


def build_failing_check(path="$", **more):
    return lambda draft: [Violation(error_code="BAD", field_path=path, **more)]


@pytest.mark.parametrize(
    ("report", "proposals", "ending"),
    [
        (lambda draft: [], [], ("passed", 0)),
        (lambda draft: {"status": "PASS", "errors": []}, [], ("passed", 0)),
        (build_failing_check(fixable=False), [], ("unfixable", 0)),
        (build_failing_check(), ["1234the first draft56789"], ("no_progress", 1)),
        (
            build_failing_check(),
            ["12345the first draft67890", "12345the first draft67890"],
            ("no_progress", 2),
        ),
        (build_failing_check(), ["something else altogether", "the first draft"], ("oscillation", 2)),
        (
            lambda draft: {"status": "pass", "errors": build_failing_check()(draft)},
            ["the first draft"],
            ("no_progress", 1),
        ),
    ],
)
def test_loop_reports_its_stop_reason(local_engine, report, proposals, ending):
    run = run_on(local_engine, "the first draft", report, *proposals)
    assert list_stop_reasons(local_engine, run) == [ending]
    assert (run.status == "completed") == (ending[0] == "passed")


@pytest.mark.parametrize("report", [None, True, {}, {"status": "FAIL", "errors": []}, ["too high"]])
def test_loop_never_passes_an_unreadable_report(local_engine, report):
    run = run_on(local_engine, "draft", lambda draft: report)
    assert (run.status, run.error.type) == ("failed", "ContractError")


A, B, C = ({"id": name, "n": 9} for name in "abc")


@pytest.mark.parametrize(
    ("path", "draft", "proposed", "expected"),
    [
        ("/a~1b/0", {"a/b": [1, 2]}, {"a/b": [3, 4]}, {"a/b": [3, 2]}),
        ("$[-1]", [1, 2], [3, 4], [1, 4]),
        ("$[0]", [1, 5], [5, 5], [5, 5]),
        ("x.y", {"x": {"y": 1, "z": 1}}, {"x": {"y": 2}}, {"x": {"y": 2, "z": 1}}),
        ("$.x", {"y": 1}, {"x": 1, "y": 2, "z": 3}, {"x": 1, "y": 1}),
        ("$.x", {"x": 1, "y": 1}, {}, {"y": 1}),
        ("$.x.y", {"x": None}, {"x": {"y": 1, "z": 1}}, {"x": {"y": 1}}),
        ("/7", {7: "a", 8: "b"}, {7: "c", 8: "d"}, {7: "c", 8: "b"}),
        ("$[?@ > 5]", [9, 1, 7], [0, 0, 0], [0, 1, 0]),
        ("$['名称']", {"名称": "甲", "x": 1}, {"名称": "乙"}, {"名称": "乙", "x": 1}),
        ("$[1]", [A, B, C], [A, C], [A, C]),
        ("/-", [A], [C, A, B], [A, B]),
        ("$[0].n", [A, B], [B, {**A, "n": 1}], [{**A, "n": 1}, B]),
        ("$[1].n", [A, B, C], [{**B, "n": 1}, C], [A, {**B, "n": 1}, C]),
    ],
)
def test_loop_restricts_a_fix_to_the_reported_paths(local_engine, path, draft, proposed, expected):
    run = run_on(
        local_engine, draft, lambda now: build_failing_check(path)(now) if now == draft else [], proposed
    )
    assert run.output == expected


@pytest.mark.parametrize(
    ("path", "message"),
    [("$.clause[0]", 'Did you mean "clauses"'), ("$.clauses[", "neither a JSONPath"), ("$..x", "nothing")],
)
def test_loop_reports_an_invalid_path(local_engine, path, message):
    def validate(draft: Deal) -> list[Violation]:
        return build_failing_check(path)(draft)

    assert (
        message
        in local_engine.run(Workflow("deals", Loop(validate, return_unchanged)), build_deal(1)).error.message
    )


def test_loop_fix_that_needs_its_other_changes_is_rejected(local_engine):
    class Split(BaseModel):
        ours: int = Field(alias="Ours")
        theirs: int

        @model_validator(mode="after")
        def whole(self):
            assert self.ours + self.theirs == 100
            return self

    def validate(draft: Split) -> list[Violation]:
        return build_failing_check("$.Ours")(draft)

    def fix(request: FixRequest[Split]) -> Split:
        return Split(Ours=50, theirs=50)

    run = local_engine.run(Workflow("splits", Loop(validate, fix)), {"Ours": 10, "theirs": 90})
    assert run.error.details["draft"] == {"ours": 10, "theirs": 90}


def test_loop_keeps_fields_that_the_validator_does_not_read(local_engine):
    class Signed(Deal):
        signer: str

    flow = Workflow("deals", Loop(check, lower_and_change_other_fields), input=Signed)
    assert local_engine.run(flow, Signed(signer="buyer", **dict(build_deal(4)))).output.signer == "buyer"


def test_loop_masks_private_fields_in_reports(local_engine):
    class Payee(BaseModel):
        name: str
        account: Sensitive[str]

    def validate(payee: Payee) -> list[Violation]:
        return [
            Violation(error_code="BAD", field_path=name, actual=field_value) for name, field_value in payee
        ]

    def fix(request: FixRequest[Payee]) -> Payee:
        assert request.current.account == "DE-0042"
        return request.current

    run = local_engine.run(Workflow("payees", Loop(validate, fix)), {"name": "Acme", "account": "DE-0042"})
    assert [v["actual"] for v in run.error.details["violations"]] == ["Acme", "********"]
    for record in local_engine.journal(run.id):
        assert "DE-0042" not in repr(serialize_record(local_engine.store, record, data=True))


ROWS = st.lists(st.fixed_dictionaries({"id": st.integers(0, 3), "n": st.integers(0, 3)}), max_size=4)


@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(ROWS.filter(len), ROWS, st.integers(0, 3))
def test_loop_never_changes_unreported_fields(local_engine, rows, proposed, index):
    index %= len(rows)
    reports = iter([build_failing_check(f"$[{index}].n")(rows), []])
    fixed = run_on(local_engine, rows, lambda draft: next(reports), proposed).output
    fixed[index]["n"] = rows[index]["n"]
    assert fixed == rows


def test_loop_reports_all_definition_errors():
    def return_boolean(draft: Deal) -> bool: ...

    def accept_draft(draft: Deal) -> str: ...

    with pytest.raises(DefinitionError) as caught:
        Workflow("deals", Loop(return_boolean, accept_draft, 0, on_exhausted="shrug"))
    for part in (
        "max_iterations",
        "list[Violation]",
        "gives FixRequest[Deal]",
        "returns str",
        "on_exhausted",
    ):
        assert part in str(caught.value)


def test_fix_request_references_the_drafts_and_is_displayed_in_full(local_engine):
    def check(draft: dict[str, Any]) -> list[Violation]:
        return [] if draft["done"] else [Violation(error_code="OPEN", field_path="$.done")]

    def fix(request: FixRequest[dict[str, Any]]) -> dict[str, Any]:
        return {**request.current, "done": True}

    draft = {"done": False, "text": "x" * 10_000}
    run = local_engine.run(Workflow("w", Loop(check, fix)), draft)

    records, store = list(local_engine.journal(run.id)), local_engine.store
    assert sum(len(store.get_payload(record)) for record in records) < 21_000
    [fixing] = [
        serialize_record(store, record, data=True) for record in records if "/fix" in str(record.node)
    ]
    assert fixing["input"]["original"] == fixing["input"]["current"] == draft
