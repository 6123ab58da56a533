"""A router waits for a throttled embedder or model instead of skipping its tier."""

import pytest

from handrail import RateLimit
from handrail.models.base import ModelError
from handrail.testing import ScriptedModel, skip_time
from tests.support.intents import build_desk_workflow, get_last_decision

TEXT = "where is my late parcel"
ANSWER = {"label": "billing", "confidence": 0.99}


@pytest.mark.parametrize("embedder", ["openai:small", "bedrock:cohere.embed-english-v3"])
def test_router_waits_for_a_throttled_embedder(local_engine, embedding_server, embedder):
    workflow = build_desk_workflow(embedder=embedder, threshold=0)
    local_engine.run(workflow, "my card again")  # fits the classifier
    embedding_server.status, embedding_server.response_headers = 429, {"Retry-After": "100"}
    run = local_engine.run(workflow, TEXT)
    assert run.status == "waiting"

    embedding_server.status = 200
    skip_time(102)

    assert local_engine.resume(run.id).output == "delivery"
    assert get_last_decision(local_engine, run)["tier"] == "classifier"


def test_router_embeds_a_text_once_while_its_model_is_throttled(local_engine, embedding_server):
    model = ScriptedModel(ModelError("throttled", "slow down", retry_after=100), ANSWER)
    run = local_engine.run(build_desk_workflow(embedder="openai:small", threshold=1, model=model), TEXT)
    request_count = len(embedding_server.requests)
    assert run.status == "waiting"

    skip_time(102)

    assert local_engine.resume(run.id).output == "billing"
    assert len(embedding_server.requests) == request_count


def test_router_skips_a_throttled_model_at_its_throttle_timeout(local_engine):
    model = ScriptedModel(ModelError("throttled", "slow down"))
    assert local_engine.run(build_desk_workflow(model=model, throttle_timeout=0), TEXT).output == "other"


def test_router_waits_for_the_rate_limit_of_its_model(local_engine):
    model = ScriptedModel(ANSWER, ANSWER)
    workflow = build_desk_workflow(model=model, limits=[RateLimit("intents", 1, per=3600)])
    assert local_engine.run(workflow, TEXT).output == "billing"
    run = local_engine.run(workflow, "something else entirely")
    assert (run.status, len(model.requests)) == ("waiting", 1)

    skip_time(3602)

    assert local_engine.resume(run.id).output == "billing"
