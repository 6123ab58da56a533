import pytest

from handrail import Budget, Refine, Workflow
from handrail.errors import DefinitionError
from handrail.patterns.refine import Draft, Round
from tests.support.intents import build_intent_router, get_last_decision
from tests.support.model_server import list_usages


def build_budgeted_workflow(budget):
    return Workflow(
        "desk", build_intent_router(embedder="openai:small", model="none"), input=str, budget=budget
    )


def test_paid_embedding_is_charged_and_needs_remaining_budget(engine, embedding_server):
    [usage] = list_usages(
        engine, engine.run(build_budgeted_workflow(Budget(tokens=100)), "where is my order")
    )
    assert usage["model"] == "openai:small"
    assert 0 < usage["input_tokens"] <= 100

    run = engine.run(build_budgeted_workflow(Budget(tokens=5)), "where is my invoice")
    assert get_last_decision(engine, run)["skipped"] == {"classifier": "BudgetExceededError"}
    assert not any("where is my invoice" in body["input"] for _, body in embedding_server.requests)


def test_embedding_budget_counts_every_attempt(local_engine, embedding_server):
    desk = build_budgeted_workflow(Budget(calls=2))
    local_engine.run(desk, "where is my order")
    embedding_server.status, embedding_server.requests = 503, []
    assert local_engine.run(desk, "where is my invoice").output == "other"
    assert len(embedding_server.requests) == 2


def test_dollar_limit_needs_the_embedders_price():
    with pytest.raises(DefinitionError, match='price of "openai:small"'):
        build_budgeted_workflow(Budget(dollars=1))


@pytest.mark.parametrize(("tokens", "calls"), [(1000, 1), (5, 0)])
def test_refine_compares_by_text_when_the_budget_is_exhausted(local_engine, embedding_server, tokens, calls):
    def write(round: Round[str]) -> Draft:
        return Draft(text="Tides follow the moon.")

    paper = Workflow("paper", Refine(write, embedder="openai:small", budget=Budget(tokens=tokens)))
    run = local_engine.run(paper, "tides")
    assert run.output.stopped == "converged"
    assert len(embedding_server.requests) == len(list_usages(local_engine, run)) == calls
