import json
import re
from decimal import Decimal
from typing import Literal

import pytest
from pydantic import BaseModel, create_model

from handrail import Actor, Agent, Budget, Workflow
from handrail.models.base import ModelError, Reply
from handrail.models.remedies import Remedy
from handrail.runtime.plan import Signal
from handrail.testing import ScriptedModel, skip_time, use_model

GOOD = '{"verdict": "pass", "score": 7}'
DRAFT = '{"verdict": "fail", "score": 0}'


class Review(BaseModel):
    verdict: Literal["pass", "fail"]
    score: int
    note: str = ""


def build_review_workflow(model, output=Review, **options):
    return Workflow(
        "review", Agent("judge", prompt="Judge.", output=output, model=model, backoff=0, **options)
    )


@pytest.mark.parametrize(
    "reply",
    [
        f"```json\n{GOOD}\n```",
        f"Here it is [1]:\n{GOOD}\nAnything else? {{smile}}",
        f"<think>Perhaps {DRAFT}, or {{ not</think>{GOOD}",
        f'Perhaps {DRAFT}, or {{"a"</think>\n{GOOD}',
        f"{GOOD} <think>or was it {DRAFT}?</think> {GOOD}",
        f"{GOOD}\nThat is, {GOOD}",
        '{"verdict": "pass", "score": 7,\n}',
        "\ufeff" + GOOD,
    ],
)
def test_repair_unwraps_json_without_another_call(local_engine, reply):
    assert local_engine.run(build_review_workflow(ScriptedModel(reply))).output == Review(
        verdict="pass", score=7
    )


def test_repair_preserves_strings(local_engine):
    note = "a,} </think> ```"
    reply = f'Sure: {{"verdict": "pass", "score": 7, "note": "{note}",}}'
    assert local_engine.run(build_review_workflow(ScriptedModel(reply))).output.note == note


@pytest.mark.parametrize(
    "reply",
    [
        f"<think>{DRAFT}</think>",
        f"<think>{DRAFT}",
        f"<think>{DRAFT}</think>I cannot say.",
        '{"verdict": "fail", "score": }',
        '{"verdict": "fail", "score": 1',
        f'{{"earlier": {DRAFT}, "verdict": ',
        f"Either {DRAFT} or {GOOD}",
        f"[THINK]{DRAFT}[/THINK]I cannot say.",
        '{"verdict": "pass", "verdict": "fail", "score": 0}',
    ],
)
def test_repair_never_accepts_a_draft_or_fragment(local_engine, reply):
    model = ScriptedModel(reply, GOOD)
    assert local_engine.run(build_review_workflow(model)).output.verdict == "pass"
    assert len(model.requests) == 2


@pytest.mark.parametrize(
    ("output", "reply", "value"),
    [
        (str, "<think>hm</think> Fine. ", "Fine."),
        (str, "hm</think>Fine.", "hm</think>Fine."),
        (str, "Well.<think>hm</think> Fine.", "Well.<think>hm</think> Fine."),
        (str, "Write <reasoning>why</reasoning> first.", "Write <reasoning>why</reasoning> first."),
        (Decimal, '{"value": 12345678901234567.891}', Decimal("12345678901234567.891")),
        (int, '{"value": 3}', 3),
        (bool, "```\ntrue\n```", True),
        (list[int], "They are [1, 2,].", [1, 2]),
        (Literal["yes", "no"], "yes", "yes"),
    ],
)
def test_model_call_parses_non_object_answers(local_engine, output, reply, value):
    assert local_engine.run(build_review_workflow(ScriptedModel(reply), output)).output == value


def test_model_call_rejects_a_boolean_for_a_number(local_engine):
    model = ScriptedModel("[true]", '["2"]')
    assert local_engine.run(build_review_workflow(model, list[int])).output == [2]
    assert "0: Input should be a valid integer" in model.requests[1].text


class Screening(BaseModel):
    flagged: bool = False
    why: str = ""


@pytest.mark.parametrize("reply", [{"result": {"flagged": True}}, {"Flaged": True, "why": "fraud"}])
def test_default_never_replaces_a_misnamed_field(local_engine, reply):
    model = ScriptedModel(reply, {"flagged": True, "remark": "spare keys do no harm"})
    assert local_engine.run(build_review_workflow(model, Screening)).output.flagged
    assert "The fields are: flagged, why" in model.requests[1].text


def test_invalid_fields_are_retried_with_the_errors(engine):
    model = ScriptedModel('{"verdict": "maybe"}', GOOD)
    assert engine.run(build_review_workflow(model)).output.score == 7
    for evidence in ('"maybe"', "verdict: Input should be 'pass' or 'fail'", "score: Field required"):
        assert evidence in model.requests[1].text


def test_truncated_reply_is_rejected_and_max_tokens_is_raised(local_engine):
    model = ScriptedModel(Reply(DRAFT, stop="cut_off"), GOOD)
    assert local_engine.run(build_review_workflow(model, max_tokens=50)).output.verdict == "pass"
    assert [request.max_tokens for request in model.requests] == [50, 100]


def test_budget_limited_max_tokens_is_not_retried(local_engine):
    model = ScriptedModel("x" * 10_000)
    assert (
        local_engine.run(build_review_workflow(model, budget=Budget(tokens=500))).error.type
        == "BudgetExceededError"
    )
    assert len(model.requests) == 1


@pytest.mark.parametrize(
    ("failure", "calls"),
    [
        (ModelError("throttled", "slow down"), 1),
        (ModelError("timeout", "too slow"), 3),
        (ModelError("context", "too long"), 1),
        (ModelError("credentials", "bad key"), 1),
        (ModelError("quota", "no more today"), 1),
        (Reply(stop="filtered"), 1),
        (Reply("No.", stop="refused"), 1),
    ],
)
def test_fallback_model_replaces_a_failing_one(local_engine, failure, calls):
    first = ScriptedModel(lambda request: failure)
    assert (
        local_engine.run(build_review_workflow(first, fallbacks=[ScriptedModel(GOOD)])).status == "completed"
    )
    assert len(first.requests) == calls


def test_invalid_credentials_fail_and_resume_calls_again(engine):
    run = engine.run(
        build_review_workflow(ScriptedModel(ModelError("credentials", "the key was revoked"), GOOD))
    )
    assert (run.status, run.error.details["fault"]) == ("failed", "credentials")
    assert "the key was revoked" in run.error.message
    assert engine.resume(run.id).output.score == 7


def test_circuit_breaker_skips_an_unavailable_model(local_engine):
    down = ScriptedModel(*[ModelError("unavailable", "503")] * 3, DRAFT)
    workflow = build_review_workflow(down, fallbacks=[ScriptedModel(lambda request: GOOD)])
    assert [local_engine.run(workflow).output.verdict for _ in range(3)] == ["pass"] * 3
    assert len(down.requests) == 3
    skip_time(31)
    assert local_engine.run(workflow).output.verdict == "fail"


def test_exhausted_remedies_escalate_with_every_attempt(engine):
    run = engine.run(build_review_workflow(ScriptedModel("one", "two", "three", GOOD)))
    assert run.status == "needs_human"
    assert [attempt["reply"] for attempt in run.error.details["attempts"]] == ["one", "two", "three"]
    [task] = engine.tasks(run_id=run.id)
    assert engine.answer(task.id, Signal("retry", Actor("operator-1", ("operator",)))).output.score == 7


def test_recorded_response_is_never_requested_again(engine):
    faults = [OSError("lost")]

    def fail_once(attempt):
        if faults:
            raise faults.pop()

    model = ScriptedModel(DRAFT, GOOD)
    run = engine.run(build_review_workflow(model, remedies=[fail_once]))
    assert run.status == "failed"
    assert engine.resume(run.id).output.verdict == "fail"
    assert len(model.requests) == 1


def test_retry_accepts_custom_diagnoses_and_remedies(local_engine):
    def check_explanation(attempt):
        if attempt.value and attempt.value.verdict == "fail" and not attempt.value.note:
            return Remedy(feedback="A fail needs a note.")
        return Remedy("human") if attempt.problem == "refused" else None

    model = ScriptedModel(DRAFT, Reply(stop="refused"))
    run = local_engine.run(
        build_review_workflow(model, remedies=[check_explanation], fallbacks=[ScriptedModel(GOOD)])
    )
    assert model.requests[1].messages[-1].text == "A fail needs a note."
    assert run.status == "needs_human"


def test_missing_model_is_explained_and_a_script_overrides_any_name(engine):
    run = engine.run(build_review_workflow(""))
    assert "Set HANDRAIL_MODEL" in run.error.message
    with use_model(ScriptedModel(GOOD)):
        assert engine.resume(run.id).output.score == 7


def infer_type(schema):
    if "enum" in schema:
        return Literal[tuple(schema["enum"])]
    if schema["type"] == "array":
        return list[infer_type(schema["items"])]
    if schema["type"] == "object":
        required = schema.get("required", ())
        fields = {
            name: (infer_type(part), ... if name in required else None)
            for name, part in schema["properties"].items()
        }
        return create_model("Part", __config__={"extra": "allow"}, **fields)
    return {"string": str, "integer": int, "number": float, "boolean": bool}[schema["type"]]


def test_recorded_model_replies_parse_in_one_call(local_engine, public_data):
    directory, model = public_data / "model-replies", ScriptedModel()
    schemas = json.loads((directory / "schemas.json").read_text())
    workflows = {
        name: build_review_workflow(model, infer_type(schema), attempts=1) for name, schema in schemas.items()
    }
    replies = [json.loads(line) for line in (directory / "replies.jsonl").read_text().splitlines()]
    for reply in replies:
        model.add(reply["raw"])
        workflow, answer = workflows[reply["scenario"]], reply["raw"].split("</think>")[-1]
        expected, _ = json.JSONDecoder().raw_decode(answer, re.search(r"[\[{]", answer).start())
        assert local_engine.run(workflow).output == workflow.plan.output.validate(expected), reply
    assert len(model.requests) == len(replies) > 0
