import json
import os

import pytest
from pydantic import BaseModel

from handrail import Actor, Budget, Workflow, clock
from handrail.errors import DefinitionError, InvalidInputError, NotFoundError
from handrail.models.base import ModelError
from handrail.patterns.intent_queue import LabellingQueue
from handrail.runtime.plan import Signal
from handrail.testing.models import ScriptedModel
from tests.support.intents import (
    EXAMPLES,
    Secretive,
    build_desk_workflow,
    build_intent_router,
    build_verdict,
    get_last_decision,
    route_text,
)


class Mail(BaseModel):
    sender: str
    body: str | None = None


def test_intent_router_tries_tiers_in_order(engine):
    model = ScriptedModel(build_verdict("billing"), build_verdict("billing", 0.84), build_verdict(None, 0.99))
    workflow = build_desk_workflow(model=model, keywords={"delivery": ["van"]})
    assert route_text(engine, workflow, " Where is my  PARCEL") == ("delivery", "cache")
    run = engine.run(workflow, "you overcharged me")
    info = get_last_decision(engine, run)
    assert (run.output, info["tier"], info["confidence"]) == ("billing", "model", 0.9)
    assert route_text(engine, workflow, "You overcharged me") == ("billing", "cache")
    assert route_text(engine, workflow, "no van today") == ("delivery", "keywords")
    assert route_text(engine, workflow, "vanilla") == ("other", "default")
    assert len(model.requests) == 3
    assert [each.text for each in LabellingQueue(engine.store).texts("desk.topic")] == ["vanilla"]


@pytest.mark.parametrize(
    "change",
    [
        {"prompt": "We sell shoes."},
        {"examples": [EXAMPLES, {"billing": ["one more"]}]},
        {"synonyms": {"bill": ["check"]}},
        {"model": ScriptedModel(build_verdict("delivery"), name="another")},
        {"model_threshold": 0.5},
    ],
)
def test_intent_router_invalidates_the_cache_on_change(local_engine, change):
    model = ScriptedModel(build_verdict("billing"), build_verdict("delivery"))
    assert route_text(local_engine, build_desk_workflow(model=model), "hello") == ("billing", "model")
    assert route_text(local_engine, build_desk_workflow(model=model), "hello") == ("billing", "cache")
    assert route_text(local_engine, build_desk_workflow(**{"model": model, **change}), "hello") == (
        "delivery",
        "model",
    )


def test_intent_router_sends_nearest_examples_and_the_message_as_data(local_engine):
    examples = {f"topic_{n}": [f"about thing{n} case{k}" for k in range(9)] for n in range(120)}
    model = ScriptedModel(build_verdict("made_up"), build_verdict("topic_77"))
    workflow = build_desk_workflow(labels=[*examples, "other"], examples=examples, model=model)
    text = "thing77 case8 \"} {labels} '; drop table runs"
    assert route_text(local_engine, workflow, text) == ("topic_77", "model")
    question = json.loads(model.requests[0].messages[0].text)
    assert (question["message"], len(question["labels"]), len(question["examples"])) == (text, 100, 10)
    assert question["examples"]["topic_77"][0] == "about thing77 case8"


def test_intent_router_skips_a_slow_model_until_a_probe_is_fast(engine):
    delays = [2, 0, 2, 2, 2, 0, 0]

    def respond_with_billing(request):
        clock.skip(delays.pop(0))
        return build_verdict("billing")

    workflow = build_desk_workflow(model=ScriptedModel(respond_with_billing))
    texts = (f"question {n}" for n in range(20))

    def list_tiers(count):
        return [route_text(engine, workflow, next(texts))[1] for _ in range(count)]

    assert list_tiers(4) == ["model"] * 4
    assert get_last_decision(engine, engine.run(workflow, "next"))["skipped"] == {"model": "slow"}
    clock.skip(31)
    assert list_tiers(2) == ["model", "default"]
    clock.skip(31)
    assert list_tiers(2) == ["model", "model"]


def test_intent_router_falls_back_to_keywords_when_the_model_fails(local_engine):
    model = ScriptedModel(lambda request: ModelError("credentials", "no key"))
    workflow = build_desk_workflow(model=model, keywords={"billing": ["refund"]})
    runs = [local_engine.run(workflow, f"refund {n}") for n in range(5)]
    assert {run.output for run in runs} == {"billing"}
    assert len(model.requests) == 3
    assert get_last_decision(local_engine, runs[-1])["skipped"] == {"model": "failing"}


def test_intent_router_spent_budget_skips_the_model(local_engine):
    model = ScriptedModel()
    run = local_engine.run(
        Workflow("desk", build_intent_router(model=model), budget=Budget(tokens=5)), "hello"
    )
    assert (run.output, model.requests) == ("other", [])
    assert get_last_decision(local_engine, run)["skipped"] == {"model": "BudgetExceededError"}


def test_intent_router_escalates_without_a_default_and_stores_the_label(engine):
    workflow = build_desk_workflow(labels=["billing", "delivery"], default=None)
    run = engine.run(workflow, "hello")
    assert (run.status, run.error.details["labels"]) == ("needs_human", ["billing", "delivery"])
    [task] = engine.tasks()
    with pytest.raises(InvalidInputError, match="not a route"):
        engine.answer(task.id, Signal("supply", Actor("clerk"), {"value": "sales"}))
    run = engine.answer(task.id, Signal("supply", Actor("clerk"), {"value": "billing"}))
    assert (run.output, get_last_decision(engine, run)["tier"]) == ("billing", "human")
    assert LabellingQueue(engine.store).examples("desk.topic") == [("hello", "billing")]


def test_intent_queue_accepts_labels_and_dismissals(local_engine):
    workflow, queue = build_desk_workflow(), LabellingQueue(local_engine.store)
    for text in ("spam", "hello", "hello"):
        local_engine.run(workflow, text)
    hello, spam = queue.texts("desk.topic")
    assert (hello.count, queue.texts("desk.topic", before=hello.page_key)) == (2, [spam])
    with pytest.raises(InvalidInputError, match='Did you mean "billing"'):
        queue.label("desk.topic", hello.id, "biling", Actor("clerk"))
    queue.label("desk.topic", hello.id, "billing", Actor("clerk"))
    queue.label("desk.topic", hello.id, "delivery", Actor("clerk"))
    queue.dismiss("desk.topic", spam.id)
    with pytest.raises(NotFoundError):
        queue.dismiss("desk.topic", spam.id)
    assert queue.texts("desk.topic") == []
    assert {each.labelled_by for each in queue.texts("desk.topic", labelled=True)} == {"clerk"}
    assert queue.examples("desk.topic") == [("hello", "delivery")]


def test_erase_removes_text_from_the_intent_queue_and_cache(engine):
    workflow = build_desk_workflow(
        model=ScriptedModel(build_verdict(None), build_verdict("billing"), build_verdict("delivery"))
    )
    runs = [engine.run(workflow, text) for text in ("my diagnosis", "my salary")]
    kept = [
        d.data
        for space in ("intents/cache", "intents/queue/desk.topic")
        for d in engine.store.list_documents(space)
    ]
    headers = [record.header for run in runs for record in engine.journal(run.id)]
    assert len(kept) == 2
    assert not any(b"diagnosis" in data or b"salary" in data for data in kept + headers)
    for run in runs:
        engine.erase(run.id)
    assert LabellingQueue(engine.store).texts("desk.topic") == []
    assert route_text(engine, workflow, "my salary") == ("delivery", "model")


def test_intent_queue_masks_private_text(local_engine):
    queue, value = LabellingQueue(local_engine.store), {"text": "my pin", "note": "public"}
    local_engine.run(build_desk_workflow(Secretive, text="text"), value)
    local_engine.run(build_desk_workflow(Secretive, text="note"), value)
    assert [each.text for each in queue.texts("desk.topic")] == ["public", "********"]
    for each in queue.texts("desk.topic"):
        queue.label("desk.topic", each.id, "billing", None)
    assert queue.examples("desk.topic") == [("public", "billing")]
    assert ("my pin", "billing") in queue.examples("desk.topic", reveal=True)


@pytest.mark.parametrize("body", [None, "", " \n", "???", "\x00'; --", "x" * 10_000_000], ids=range(6))
def test_intent_router_sends_malformed_text_to_the_default(local_engine, body):
    workflow = build_desk_workflow(Mail, text="body", keywords={"billing": ["refund"]})
    assert route_text(local_engine, workflow, {"sender": "refund", "body": body}) == ("other", "default")


def test_intent_router_escalates_a_value_without_text(local_engine):
    run = local_engine.run(build_desk_workflow(dict), {"message": "hello"})
    assert run.status == "needs_human"
    assert 'no text in "text"' in run.error.message


def test_intent_router_reports_all_definition_errors():
    with pytest.raises(DefinitionError) as refusal:
        build_desk_workflow(
            Mail,
            examples={**EXAMPLES, "biling": ["x"]},
            synonyms={"card": ["plastic"], "bag": ["Plastic"]},
            default="others",
            embedder="minilm",
            treshold=0.5,
            model_threshold=85,
        )
    for expected in (
        'label "biling" has no route. Did you mean "billing"?',
        '"Plastic" stands for both',
        'default, "others"',
        '"minilm" is not an embedder',
        'Did you mean "threshold"?',
        "thresholds from 0 to 1",
        "needs text=",
    ):
        assert expected in str(refusal.value)
    with pytest.raises(DefinitionError, match='no example or keyword for the route "sales"'):
        build_desk_workflow(labels=["billing", "delivery", "sales", "other"])


def test_intent_router_grants_a_model_only_where_called():
    def list_models(**options):
        return build_desk_workflow(**options).plan.nodes["topic"].profile.models

    titan = "bedrock:amazon.titan-embed-text-v2:0"
    assert list_models(model="none") == ()
    assert list_models(model="bedrock:chat", embedder=titan) == ("bedrock:chat", titan)


@pytest.mark.skipif(not os.environ.get("HANDRAIL_TEST_MODEL_URL"), reason="needs a real model")
def test_intent_router_classifies_with_a_real_model(local_engine, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", os.environ["HANDRAIL_TEST_MODEL_URL"])
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    workflow = build_desk_workflow(model="openai:local", model_threshold=0, timeout=120)
    assert route_text(local_engine, workflow, "you charged my card twice") == ("billing", "model")


def test_long_texts_with_a_common_prefix_are_classified_separately(engine):
    model = ScriptedModel(build_verdict("billing"), build_verdict("delivery"))
    workflow, prefix = build_desk_workflow(model=model), "Dear team. " * 300

    assert route_text(engine, workflow, prefix + "You overcharged me") == ("billing", "model")
    assert route_text(engine, workflow, prefix + "The van never came") == ("delivery", "model")
    assert "van never came" in model.requests[1].messages[0].content[0].text.lower()


def test_text_above_the_length_limit_is_matched_only_by_keywords(engine):
    workflow = build_desk_workflow(model=ScriptedModel(), keywords={"delivery": ["van"]})

    run = engine.run(workflow, "Dear team. " * 2000 + "The van never came")

    assert run.output == "delivery"
    assert "the limit is 20,000" in get_last_decision(engine, run)["skipped"]["model"]
