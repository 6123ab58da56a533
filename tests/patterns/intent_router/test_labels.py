"""Labels that take effect without a deploy: for equal texts, and as published examples."""

import json
import zlib
from pathlib import Path

import pytest

from handrail import Actor, Workflow, evaluate
from handrail.engines.examples import LiveExamples
from handrail.engines.retention import prune_runs
from handrail.errors import ConflictError
from handrail.patterns.intent_queue import LabellingQueue
from handrail.patterns.intent_router import published_texts
from handrail.patterns.intent_router.label_index import compute_slot
from handrail.rules.canary import choose_arm
from handrail.stores.base import RunFilter
from handrail.testing import skip_time
from handrail.testing.models import ScriptedModel
from tests.support.cli import invoke
from tests.support.intents import (
    EXAMPLES,
    Secretive,
    build_desk_workflow,
    build_intent_router,
    get_last_decision,
    route_text,
)

CLERK, QUEUE_NAME = Actor("clerk"), "desk.topic"


def label_new_text(engine, workflow, text, label):
    engine.run(workflow, text)
    queue = LabellingQueue(engine.store)
    queued = queue.texts(QUEUE_NAME)[0]
    queue.label(QUEUE_NAME, queued.id, label, CLERK)
    return queued


def call_examples(engine, operation, **arguments):
    return engine.call_tables("desk", operation, {"subject": "examples", **arguments}, CLERK)


def test_equal_text_follows_its_label_until_dismissed(engine):
    workflow, queue = build_desk_workflow(refresh=30), LabellingQueue(engine.store)
    queued = label_new_text(engine, workflow, "Gift vouchers?", "billing")
    skip_time(30)
    assert route_text(engine, workflow, " gift  VOUCHERS?") == ("billing", "label")
    assert route_text(engine, workflow, "Gift cards?") == ("other", "default")
    queue.dismiss(QUEUE_NAME, queued.id)
    assert route_text(engine, workflow, "Gift vouchers?") == ("other", "default")
    assert [(text.id, text.count) for text in queue.texts(QUEUE_NAME, dismissed=True)] == [(queued.id, 2)]
    queue.restore(QUEUE_NAME, queued.id)
    assert route_text(engine, workflow, "Gift vouchers?") == ("billing", "label")
    engine.erase(queued.run_id)
    assert route_text(engine, workflow, "Gift vouchers?") == ("other", "default")


def test_labels_cost_no_store_read_for_other_texts(local_engine, monkeypatch):
    workflow, reads, get_document = build_desk_workflow(), [], local_engine.store.get_document
    label_new_text(local_engine, workflow, "Gift vouchers?", "billing")
    skip_time(60)
    local_engine.run(workflow, "where is my parcel")
    monkeypatch.setattr(
        local_engine.store, "get_document", lambda *key: reads.append(key) or get_document(*key)
    )
    local_engine.run(workflow, "my order is late")
    assert [key for key in reads if key[0].startswith(("intents", "rules"))] == []


def test_evaluate_follows_labels_as_a_run_does(local_engine):
    workflow = build_desk_workflow()
    label_new_text(local_engine, workflow, "Gift vouchers?", "billing")
    skip_time(60)
    run = local_engine.run(workflow, "Gift vouchers?")
    [case] = evaluate(workflow, local_engine, run_ids=[run.id]).cases
    assert (run.output, case.verdict) == ("billing", "same")


def test_label_of_format_1_takes_effect_once_the_queue_is_listed(local_engine):
    workflow, store = build_desk_workflow(), local_engine.store
    local_engine.run(workflow, "Gift vouchers?")
    [document] = store.list_documents(namespace := f"intents/queue/{QUEUE_NAME}")
    entry = json.loads(document.data) | {"label": "billing", "by": "clerk", "labelled_at": 1.0}
    del entry["slot"]
    store.update_document(namespace, document.key, lambda _: json.dumps(entry).encode())
    assert LabellingQueue(store).texts(QUEUE_NAME) == []
    skip_time(60)
    assert route_text(local_engine, workflow, "Gift vouchers?") == ("billing", "label")


def test_label_without_a_route_is_ignored(local_engine):
    label_new_text(local_engine, build_desk_workflow(), "Gift vouchers?", "billing")
    redeployed = build_desk_workflow(labels=["delivery", "other"], examples={"delivery": ["my parcel"]})
    assert route_text(local_engine, redeployed, "Gift vouchers?") == ("other", "default")
    assert LiveExamples(local_engine.store, redeployed).review()["omitted"]["unrouted"] == 1


def test_examples_are_published_as_a_canary_promoted_and_rolled_back(engine):
    workflow = build_desk_workflow()
    label_new_text(engine, workflow, "Gift vouchers?", "billing")
    review = call_examples(engine, "review")
    assert review["changes"] == [{"text": "Gift vouchers?", "old_label": None, "new_label": "billing"}]
    # The only run's text follows its label already, so publishing changes no route.
    assert (review["replay"]["decisions"], review["replay"]["changed"]) == (1, 0)
    assert review["evaluation"]["candidate"]["texts"] == 2
    call_examples(engine, "publish", percent=50, reviewed=review["sha256"], revision=review["revision"])
    skip_time(60)
    for arm in ("stable", "canary"):
        run_id = next(id for n in range(99) if choose_arm(id := f"r{n}", review["sha256"], 50) == arm)
        info = get_last_decision(engine, engine.run(workflow, "my order is late", run_id=run_id))
        assert (info["arm"], info.get("examples")) == (arm, review["sha256"] if arm == "canary" else None)
    assert [arm["labels"] for arm in call_examples(engine, "compare").values()] == [{"delivery": 1}] * 2
    assert call_examples(engine, "promote")["table"] == review["sha256"]
    assert call_examples(engine, "rollback")["published"] is None
    actions = [event["action"] for event in call_examples(engine, "history")]
    assert actions == ["rolled back", "promoted", "canary at 50%"]


@pytest.mark.usefixtures("local_model")
def test_published_examples_teach_the_classifier_similar_texts(local_engine):
    topic = build_intent_router(embedder="local", threshold=0.8)
    topic.tiers.fitted = None  # writes no file beside the tests
    workflow, similar = Workflow("desk", topic, input=str), "do you sell any gift vouchers"
    for text in ("Do you sell gift vouchers?", "Do you have gift vouchers?"):
        label_new_text(local_engine, workflow, text, "billing")
    examples = LiveExamples(local_engine.store, workflow)
    assert route_text(local_engine, workflow, similar) == ("other", "default")
    evaluation = examples.review([(similar, "billing")])["evaluation"]
    assert (evaluation["active"].coverage, evaluation["candidate"].coverage) == (0, 1)
    review = examples.review()
    assert (review["evaluation"]["candidate"].texts, review["replay"].changed) == (2, 1)
    examples.publish(CLERK)
    assert route_text(local_engine, workflow, similar) == ("billing", "classifier")
    examples.rollback(CLERK)
    assert route_text(local_engine, workflow, similar) == ("other", "default")


def test_publish_refuses_labels_that_changed_since_the_review(local_engine):
    workflow = build_desk_workflow()
    examples = LiveExamples(local_engine.store, workflow)
    with pytest.raises(ConflictError, match="nothing to publish"):
        examples.publish(CLERK)
    label_new_text(local_engine, workflow, "Gift vouchers?", "billing")
    reviewed = examples.review()["sha256"]
    label_new_text(local_engine, workflow, "Drones?", "delivery")
    with pytest.raises(ConflictError, match="changed since the review"):
        examples.publish(CLERK, reviewed=reviewed)


def test_published_text_is_removed_by_erasure(engine):
    workflow = build_desk_workflow()
    queued = label_new_text(engine, workflow, "my diagnosis", "billing")
    call_examples(engine, "publish")
    skip_time(60)
    assert route_text(engine, workflow, "my diagnosis")[0] == "billing"
    slot = compute_slot("my diagnosis")
    assert engine.store.get_document(f"intents/labels/{QUEUE_NAME}", str(slot))
    engine.erase(queued.run_id)
    assert engine.store.list_documents(f"intents/labels/{QUEUE_NAME}") == []
    assert engine.store.list_documents(f"intents/queue/{QUEUE_NAME}") == []
    skip_time(60)
    assert route_text(engine, workflow, "my diagnosis") == ("other", "default")
    assert engine.store.list_documents("rules-texts/topic") == []
    chunks = [chunk for chunk in engine.store.list_documents("rules-tables") if chunk.key.startswith("chunk")]
    assert [b"diagnosis" in zlib.decompress(chunk.data) for chunk in chunks] == [False, False]


def test_published_text_survives_pruning_and_the_next_publication(local_engine):
    workflow, store = build_desk_workflow(), local_engine.store
    label_new_text(local_engine, workflow, "Gift vouchers?", "billing")
    LiveExamples(store, workflow).publish(CLERK)
    assert prune_runs(store, store.list_runs(RunFilter("desk"), 10), CLERK)
    label_new_text(local_engine, workflow, "Drones?", "delivery")
    LiveExamples(store, workflow).publish(CLERK)
    assert route_text(local_engine, workflow, "Gift vouchers?") == ("billing", "cache")
    skip_time(60)
    assert route_text(local_engine, workflow, "Gift vouchers?") == ("billing", "label")


def test_published_text_of_a_pruned_run_is_listed_and_can_be_erased(engine):
    workflow, store, queue = build_desk_workflow(), engine.store, LabellingQueue(engine.store)
    published = label_new_text(engine, workflow, "my diagnosis", "billing")
    call_examples(engine, "publish")
    label_new_text(engine, workflow, "never published", "billing")
    assert len(prune_runs(store, store.list_runs(RunFilter("desk"), 10), CLERK)) == 2
    listed = queue.texts(QUEUE_NAME, labelled=True)
    assert [(text.run_id, text.text) for text in listed] == [(published.run_id, "my diagnosis")]

    assert engine.erase(published.run_id) is None
    for namespace in ("rules-texts/topic", f"intents/labels/{QUEUE_NAME}", f"intents/queue/{QUEUE_NAME}"):
        assert store.list_documents(namespace) == []
    skip_time(60)
    assert route_text(engine, workflow, "my diagnosis") == ("other", "default")


def test_erase_deletes_the_cache_entry_of_a_text(local_engine):
    workflow = build_desk_workflow(model=ScriptedModel(lambda request: {"label": "billing", "confidence": 1}))
    run_ids = [local_engine.run(workflow, text).id for text in ("4711", "0815")]
    local_engine.erase(run_ids[0])
    entries = local_engine.store.list_documents("intents/cache")
    assert [json.loads(entry.data)[0] for entry in entries] == run_ids[1:]


def test_erase_command_follows_pruned_forks_to_their_published_texts(local_engine):
    workflow, store = build_desk_workflow(), local_engine.store
    local_engine.run(workflow, "my diagnosis", run_id="original")
    local_engine.fork("original", "other", new_id="copy")
    published_texts.store_text(store, "topic", "copy", "text-1", "my diagnosis")
    prune_runs(store, store.list_runs(RunFilter("desk"), 10), CLERK)
    assert "Erase them first: copy" in invoke("erase", "original", "--store", store.path).err
    for run_id in ("copy", "original"):
        assert invoke("erase", run_id, "--store", store.path, "--json").json["erased"]
    assert b"diagnosis" not in Path(store.path).read_bytes()


def test_queue_pages_to_its_end_while_texts_are_added_and_labelled(local_engine):
    workflow, queue = build_desk_workflow(Secretive, text="text"), LabellingQueue(local_engine.store)
    for number in range(7):
        local_engine.run(workflow, {"text": f"question {number}"})
    texts, before = [], None
    while page := queue.texts(QUEUE_NAME, limit=2, before=before, reveal=True):
        texts, before = texts + [each.text for each in page], page[-1].page_key
        queue.label(QUEUE_NAME, page[0].id, "billing", CLERK)
        for suffix in "ab":
            local_engine.run(workflow, {"text": f"later {len(texts)}{suffix}"})
    assert texts == [f"question {number}" for number in reversed(range(7))]


def test_private_text_follows_its_label_but_is_not_published(local_engine):
    workflow = build_desk_workflow(Secretive, text="text")
    label_new_text(local_engine, workflow, {"text": "my pin"}, "billing")
    skip_time(60)
    assert route_text(local_engine, workflow, {"text": "My PIN"}) == ("billing", "label")
    review = LiveExamples(local_engine.store, workflow).review()
    assert (review["changes"], review["omitted"]["private"]) == ([], 1)


def test_deploy_of_other_examples_deactivates_the_publication(local_engine):
    workflow = build_desk_workflow()
    label_new_text(local_engine, workflow, "Gift vouchers?", "billing")
    published = LiveExamples(local_engine.store, workflow).publish(CLERK)["table"]
    assert LiveExamples(local_engine.store, build_desk_workflow()).status()["table"] == published
    redeployed = LiveExamples(local_engine.store, build_desk_workflow(examples=[EXAMPLES, {"other": ["hi"]}]))
    assert redeployed.status()["set_aside"] == {"table": published, "cause": "replaced", "was_canary": False}
    assert redeployed.rollback(CLERK, to=published)["set_aside"] is None
