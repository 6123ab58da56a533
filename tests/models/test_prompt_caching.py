"""Prompt caching, on a server that simulates Claude's cache."""

import json

import pytest

from handrail import Agent, Budget, Workflow
from handrail.engines.timeline import build_timeline, compute_totals
from tests.support.cli import invoke
from tests.support.model_server import list_usages
from tests.support.providers.caching_agent import BEDROCK, POLICY, compute_bill, run_agent

MODELS = [BEDROCK, "anthropic:claude-sonnet-4-6"]


@pytest.mark.parametrize("model", MODELS)
def test_caching_cuts_the_cost_of_twenty_turns_to_under_a_third(local_engine, providers, model):
    _, uncached = run_agent(local_engine, providers, model, model_settings={"cache": False})
    _, cached = run_agent(local_engine, providers, model)
    assert not any(read or written for _, read, written, _ in uncached)
    assert compute_bill(cached) <= compute_bill(uncached) / 3


def test_cache_usage_is_priced_in_the_journal_and_the_totals(engine, providers):
    run, usages = run_agent(engine, providers, turn_count=3)
    assert compute_totals(build_timeline(engine, run.id))["cost"] == pytest.approx(compute_bill(usages))
    recorded = list_usages(engine, run)
    assert [usage["cost"] for usage in recorded] == pytest.approx([compute_bill([usage]) for usage in usages])
    assert [(u["cache_read_tokens"], u["cache_write_tokens"]) for u in recorded] == [u[1:3] for u in usages]


def test_cache_tokens_are_counted_in_show_and_stats(local_engine, providers):
    run, usages = run_agent(local_engine, providers, turn_count=3)
    read_count, write_count = (sum(usage[index] for usage in usages) for index in (1, 2))
    assert min(read_count, write_count) > 0

    for arguments in (("show", run.id), ("stats",)):
        output = invoke(*arguments, "--store", str(local_engine.store.path)).out
        assert f"tokens (cache: {read_count:,} read, {write_count:,} written), $" in output


@pytest.mark.parametrize(
    ("declared", "expected"), [((1, 5), (1, 0.1, 1.25, 5)), ((1, 5, 0.5, 2), (1, 0.5, 2, 5))]
)
def test_declared_prices_apply_to_the_cache(local_engine, providers, declared, expected):
    budget = Budget(dollars=1, prices={BEDROCK: declared})
    run, usages = run_agent(local_engine, providers, turn_count=3, budget=budget)
    cost = sum(usage["cost"] for usage in list_usages(local_engine, run))
    assert cost == pytest.approx(compute_bill(usages, expected))


def test_dollar_budget_reserves_the_price_of_a_cache_write(local_engine, providers):
    # The prompt costs $0.012 as plain input, and $0.015 as a cache write.
    agent = Agent(
        "auditor", prompt="Audit.", instructions=POLICY, model=BEDROCK, budget=Budget(dollars=0.014)
    )
    assert local_engine.run(Workflow("audit", agent)).error.type == "BudgetExceededError"
    assert providers.usages == []


@pytest.mark.parametrize("model", MODELS)
def test_last_turn_reads_the_cache_and_writes_nothing(local_engine, providers, model):
    _, usages = run_agent(local_engine, providers, model, turn_count=3, max_turns=3)
    assert usages[2][1:3] == (sum(usages[1][:3]), 0)


def test_turn_with_many_calls_reads_the_previous_turn(local_engine, providers):
    """Bedrock looks back 20 blocks from a cache point. Anthropic counts a run of tool blocks as one."""
    _, usages = run_agent(local_engine, providers, turn_count=3, calls_per_turn=15)
    assert usages[2][1] == sum(usages[1][:3])


@pytest.mark.parametrize("model", MODELS)
def test_single_call_caches_only_constant_instructions(local_engine, providers, model):
    _, [first] = run_agent(local_engine, providers, model, turn_count=1, tools=[])
    _, [second] = run_agent(local_engine, providers, model, turn_count=1, tools=[])
    assert first[0] > 0  # the prompt, which varies with the input
    assert second[:3] == (first[0], first[2], 0)
    run_agent(local_engine, providers, model, turn_count=1, tools=[], instructions="{input} " + POLICY)
    assert "cache" not in json.dumps(providers.bodies[-1])
