"""When a case regresses: outputs, scorers, recorded replies, repetitions and the budget."""

import itertools
import sqlite3
from contextlib import closing
from typing import Literal
from xml.etree import ElementTree

import pytest
from pydantic import BaseModel

from handrail import (
    Actor,
    Agent,
    Chain,
    FixRequest,
    IntentRouter,
    Loop,
    Parallel,
    Sensitive,
    Source,
    Violation,
    Workflow,
    evaluate,
    step,
)
from handrail.engines.evaluation.report_formats import format_junit
from handrail.engines.evaluation.scorers import ModelJudge, score_similarity
from handrail.errors import InvalidInputError, NeedsHumanError, NotFoundError
from handrail.models.base import ModelError
from handrail.testing import ScriptedModel, assert_no_regressions, tool_call, use_model
from tests.support.evaluation import list_differences

CARD = "4111 1111 1111 1111"
ANSWER = {"verdict": "needs review", "sku": "A-1", "note": "The parcel arrived wet."}


class Assessment(BaseModel):
    verdict: Literal["needs review", "all clear"]
    sku: str
    note: str


def build_workflow(*script, prompt="Assess.", **options):
    model = ScriptedModel(*script)
    return Workflow("assess", Agent("assess", prompt=prompt, output=Assessment, model=model, **options))


def answer_with(**changes):
    return lambda request: ANSWER | changes


@pytest.fixture
def recorded(sampled_engine):
    sampled_engine.run(build_workflow(ANSWER), run_id="r-1")
    return sampled_engine


def test_typed_output_is_compared_and_free_text_is_not(recorded):
    reworded = evaluate(build_workflow(answer_with(note="It came soaked.")), recorded)
    assert (reworded.ok, reworded.unscored_count) == (True, 1)
    assert list_differences(evaluate(build_workflow(answer_with(verdict="all clear")), recorded)) == [
        'the output differs at $.verdict: "needs review" -> "all clear"'
    ]
    assert not evaluate(build_workflow(answer_with(sku="B-2")), recorded).ok


def test_text_without_spaces_is_free_text(sampled_engine):
    sampled_engine.run(build_workflow(answer_with(note="荷物が濡れて届きました。")))
    report = evaluate(build_workflow(answer_with(note="届いた荷物は濡れていた。")), sampled_engine)
    assert (report.ok, report.unscored_count) == (True, 1)


@pytest.mark.parametrize("fault", ["unavailable", "credentials"])
def test_provider_outage_makes_the_report_incomplete_and_is_no_regression(recorded, fault):
    def fail_request(request):
        raise ModelError(fault, "no reply")

    report = evaluate(build_workflow(fail_request, backoff=0), recorded)

    assert (report.ok, report.regressions, report.counts["skipped"]) == (False, [], 1)
    [error] = ElementTree.fromstring(format_junit(report)).iter("error")
    assert "could not call their model" in error.get("message")


def test_text_that_no_model_wrote_is_compared(sampled_engine):
    def build_greeter(greeting):
        return Workflow(
            "greet", step(lambda name: f"{greeting} {name}", name="greet", input=str, output=str, pure=True)
        )

    sampled_engine.run(build_greeter("Hello"), "Ada")
    assert list_differences(evaluate(build_greeter("Hi"), sampled_engine)) == [
        'the output differs at $: "Hello Ada" -> "Hi Ada"'
    ]


def test_scorer_gets_typed_values_and_decides_on_free_text(recorded):
    def mentions_parcel(input, recorded_output, new_output):
        assert (input, recorded_output) == (None, Assessment(**ANSWER))
        return "parcel" in new_output.note

    scorers = [mentions_parcel, score_similarity]
    assert evaluate(build_workflow(answer_with(note="The parcel was wet.")), recorded, scorers=scorers).ok
    report = evaluate(
        build_workflow(answer_with(note="Nothing to add here at all, sorry.")), recorded, scorers=scorers
    )
    assert list_differences(report)[0] == 'the score of "mentions_parcel" is below 0.5: 1.00 -> 0.00'
    assert (
        report.before.mean_scores["score_similarity"],
        report.after.mean_scores["score_similarity"] < 0.5,
    ) == (1, True)


@pytest.mark.parametrize(
    ("scorer", "message"), [(lambda *_: 7, "from 0 to 1"), (lambda *_: 1 / 0, "ZeroDivision")]
)
def test_faulty_scorer_is_refused(recorded, scorer, message):
    with pytest.raises(InvalidInputError, match=f'on case "r-1".*{message}'):
        evaluate(build_workflow(answer_with()), recorded, scorers=[scorer])


def test_model_judge_scores_within_the_budget(recorded):
    judge_model = ScriptedModel({"reason": "It says the opposite.", "score": 0.1})
    changed = build_workflow(answer_with(note="The parcel arrived dry."))
    unjudged = evaluate(changed, recorded)

    report = evaluate(changed, recorded, scorers=[ModelJudge("Same facts.", model=judge_model)])

    [request] = judge_model.requests
    assert all(text in request.text for text in ("Same facts.", "arrived wet", "arrived dry"))
    assert (report.ok, report.after.mean_scores, report.spent_tokens > unjudged.spent_tokens) == (
        False,
        {"judge": 0.1},
        True,
    )


def test_recorded_model_calls_nothing_and_detects_a_changed_request(recorded):
    def find_change(**options):
        return list_differences(evaluate(build_workflow(**options), recorded, recorded_model=True))

    assert find_change() == []
    assert find_change(prompt="Judge.") == [
        'assess/assess: the request differs in its prompt: "Assess." -> "Judge."'
    ]
    assert "instructions" in find_change(instructions="Be brief.")[0]
    assert "settings" in find_change(temperature=0.5)[0]


def test_recorded_model_needs_no_configured_model_and_follows_a_moved_agent(sampled_engine):
    def read_length(text: str) -> int:
        return len(text)

    agent = Agent("write", prompt="Write.", backoff=0)
    router = IntentRouter(
        "topic",
        examples={"a": ["One"], "b": ["Two"]},
        routes={"a": read_length, "b": read_length},
        embedder="none",
    )
    script = ModelError("unavailable", "down"), "Some text", {"label": "b", "confidence": 0.99}, "Some text"
    with use_model(ScriptedModel(*script)):
        runs = [
            sampled_engine.run(Workflow("writing", Chain(agent, router))) for _ in range(2)
        ]  # the second is cached
    assert [run.output for run in runs] == [9, 9]

    moved = Workflow("writing", Chain(Workflow("drafting", agent), router))
    assert assert_no_regressions(moved, sampled_engine, recorded_model=True).spent_tokens == 0
    with pytest.raises(InvalidInputError, match=r"no model is set.*--recorded-model"):
        evaluate(moved, sampled_engine)


def test_run_that_failed_for_lack_of_a_model_reproduces_offline(sampled_engine):
    run = sampled_engine.run(flow := Workflow("writing", Agent("write", prompt="Write.")))

    assert run.error.type == "ModelNotConfiguredError"
    assert evaluate(flow, sampled_engine, recorded_model=True).counts["same"] == 1


def test_model_option_replaces_the_model_and_tool_calls_are_compared(sampled_engine):
    def look_up() -> str:
        return "found"

    flow = Workflow(
        "asking", Agent("ask", prompt="Go.", tools=[look_up], model=ScriptedModel(tool_call("look_up"), "ok"))
    )
    sampled_engine.run(flow)
    assert list_differences(evaluate(flow, sampled_engine, model=ScriptedModel("ok"))) == [
        "ask: makes other tool calls in turn 1: look_up({}) -> nothing"
    ]


def test_tool_that_asked_for_a_person_keeps_its_recorded_result(sampled_engine):
    def escalate() -> str:
        raise NeedsHumanError("ask a person")

    run = sampled_engine.run(flow := build_workflow(lambda request: tool_call("escalate"), tools=[escalate]))
    assert (run.status, evaluate(flow, sampled_engine).counts["same"]) == ("needs_human", 1)


def test_repeat_distinguishes_variance_from_a_regression(recorded):
    answers = itertools.cycle([ANSWER, ANSWER | {"sku": "B-2"}])
    varying = evaluate(build_workflow(lambda request: next(answers)), recorded, repeat=4)
    changed = evaluate(build_workflow(answer_with(sku="B-2")), recorded, repeat=4)

    assert [(r.ok, r.cases[0].verdict, r.cases[0].failed_count) for r in (varying, changed)] == [
        (True, "flaky", 2),
        (False, "regressed", 4),
    ]
    assert (varying.after.pass_rate, varying.before.pass_interval) == (0.5, (0.2065, 1))


def test_budget_is_never_exceeded_and_makes_the_report_incomplete(sampled_engine):
    flow = build_workflow(answer_with(), max_tokens=100)
    for _ in range(12):
        sampled_engine.run(flow)

    report = evaluate(flow, sampled_engine, max_tokens=1000)

    assert 0 < report.spent_tokens <= 1000
    assert 0 < report.skipped["over the budget"] == 12 - report.counts["same"]
    assert (report.ok, report.regressions) == (False, [])
    with pytest.raises(InvalidInputError, match='price of "scripted" is not known'):
        evaluate(flow, sampled_engine, max_dollars=1)


def test_value_that_a_person_supplied_is_the_right_answer(engine):
    def check(n: int) -> list[Violation]:
        return [] if n > 5 else [Violation(error_code="LOW", field_path="$", actual=n)]

    def build_loop(answer):
        fixer = Agent("fix", prompt="Fix.", output=int, model=ScriptedModel(lambda request: answer))
        return Workflow("fixing", Loop(check, fixer, 1, on_exhausted="human"))

    engine.run(build_loop("1"), 0)
    engine.supply(engine.tasks()[0].id, 9, actor=Actor("lead-1"))

    verdicts = [evaluate(build_loop(answer), engine).cases[0].verdict for answer in "198"]
    assert verdicts == ["same", "improved", "regressed"]


def test_loop_gets_the_extra_iterations_of_a_recorded_resume(sampled_engine):
    def build_loop(minimum):
        def check(n: int) -> list[Violation]:
            return [] if n >= minimum else [Violation(error_code="LOW", field_path="$", actual=n)]

        @step(pure=True)
        def increment(request: FixRequest[int]) -> int:
            return request.current + 1

        return Workflow("fixing", Loop(check, increment, 1))

    failed = sampled_engine.run(build_loop(2), 0)
    assert (failed.status, sampled_engine.resume(failed.id).output) == ("failed", 2)

    assert [evaluate(build_loop(n), sampled_engine).cases[0].verdict for n in (2, 9)] == ["same", "regressed"]


def test_backup_that_a_resume_made_unnecessary_is_no_omission(sampled_engine):
    outages = ["feed"]

    class Price(BaseModel):
        amount: int | None

    def read_feed(sku: str) -> Price:
        if outages:
            raise ConnectionError("down")
        return Price(amount=5)

    sources = {name: Source(read_feed, backup=step(read_feed, name="backup")) for name in ("first", "second")}
    failed = sampled_engine.run(flow := Workflow("feeds", Parallel(sources, degradation="backups")), "A-1")
    outages.clear()
    assert (failed.status, sampled_engine.resume(failed.id).status) == ("failed", "completed")

    assert list_differences(evaluate(flow, sampled_engine)) == []


def test_erased_runs_are_counted_and_sensitive_values_stay_masked(engine):
    class Payment(BaseModel):
        card: Sensitive[str]
        memo: str = ""

    def build_payments(transform):
        @step(pure=True)
        def prepare(payment: Payment) -> Payment:
            return Payment(card=transform(payment.card), memo=f"paid with {payment.card}")

        def charge(payment: Payment) -> bool:
            return True

        return Workflow("payments", Chain(prepare, charge))

    for run_id in ("kept", "erased"):
        engine.run(build_payments(str), {"card": CARD}, run_id=run_id)
    engine.erase("erased")

    for transform, text in ((lambda card: card[::-1], "$.card"), (int, "ValueError")):
        report = evaluate(build_payments(transform), engine)
        assert (report.skipped, len(report.regressions)) == ({"erased": 1}, 1)
        assert (text in str(report.as_json()), "1111" in str(report.as_json())) == (True, False)


def test_damaged_run_is_skipped_and_the_others_are_evaluated(local_engine):
    for run_id in ("intact", "damaged"):
        local_engine.run(build_workflow(ANSWER), run_id=run_id)
    with closing(sqlite3.connect(local_engine.store.path)) as database, database:
        database.execute("UPDATE journal SET hash = zeroblob(32) WHERE run_id = 'damaged' AND seq = 1")

    report = evaluate(build_workflow(ANSWER), local_engine)
    assert (report.counts["same"], report.skipped) == (1, {"damaged": 1})


def test_selection_and_helper_refuse_what_would_prove_nothing(recorded):
    with pytest.raises(NotFoundError, match='no run of workflow "other"'):
        evaluate(Workflow("other", Agent("ask", prompt="Go.")), recorded)
    with pytest.raises(InvalidInputError, match="repeat must be"):
        evaluate(build_workflow(), recorded, repeat=0)
    with pytest.raises(AssertionError, match=r"r-1: regressed\n  the output differs at \$.sku"):
        assert_no_regressions(build_workflow(answer_with(sku="B-2")), recorded, run_ids=["r-1"])
    recorded.erase("r-1")
    with pytest.raises(AssertionError, match="every case was skipped"):
        assert_no_regressions(build_workflow(), recorded)
