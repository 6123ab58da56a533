"""A budget's reported usage equals the usage that its enforcement counts."""

import time

from handrail import Agent, Budget, Chain, Context, Gathered, Swarm, Workflow, WorkflowContext, workflow
from handrail.engines.budget_usage import measure_budgets
from handrail.engines.descriptions import describe_workflow
from handrail.models.base import ModelError, Reply
from handrail.testing import ScriptedModel, tool_call
from tests.support.actors import MANAGER
from tests.support.conversations import ALICE, APPROVED_REFUND, build_chat

SLEEP_SECONDS = 0.02


def split_sizes(count: int) -> list[int]:
    return [100 * (index + 1) for index in range(count)]


def spend_tokens(size: int, ctx: Context) -> int:
    ctx.report_usage("custom", size, 0)
    return size


def sum_sizes(sizes: Gathered[int]) -> int:
    return sum(sizes.results)


def measure_run(engine, definition, run_id):
    budgets = measure_budgets(engine, run_id, describe_workflow(definition)["budgets"])
    return [
        (budget.instance_count, {usage.measure: usage.used for usage in budget.measures})
        for budget in budgets
    ]


def test_measure_budgets_separates_branches_and_sums_an_enclosing_budget(engine):
    swarm = Swarm(split_sizes, Budget(tokens=500, calls=1).around(spend_tokens), sum_sizes)
    definition = Workflow("sizes", Budget(tokens=5000).around(swarm), budget=Budget(calls=9))
    run = engine.run(definition, 3)
    assert measure_run(engine, definition, run.id) == [
        (1, {"calls": 3}),
        (1, {"tokens": 600}),
        (3, {"tokens": 300, "calls": 1}),
    ]


def test_measure_budgets_separates_the_calls_of_a_durable_function(local_engine):
    limited = Budget(tokens=500).around(spend_tokens)

    @workflow
    async def spend_twice(ctx: WorkflowContext) -> int:
        return await ctx.call(limited, 400) + await ctx.call(limited, 300)

    run = local_engine.run(spend_twice)
    assert run.output == 700
    assert measure_run(local_engine, spend_twice, run.id) == [(2, {"tokens": 400})]


def test_measure_budgets_omits_a_throttled_request(local_engine):
    model = ScriptedModel(ModelError("throttled", "slow down", retry_after=0), "fine", name="throttled-once")
    definition = Workflow("writing", Agent("writer", model=model, backoff=0), budget=Budget(calls=1))
    run = local_engine.run(definition, "Hi")
    assert measure_run(local_engine, definition, run.id) == [(1, {"calls": 1})]


def build_reply(text, tokens):
    return Reply(text, input_tokens=tokens, output_tokens=0)


def test_measure_budgets_reports_the_default_beside_a_time_budget(local_engine):
    agent = Agent("writer", model=ScriptedModel(build_reply("fine", 70)), budget=Budget(seconds=60))
    run = local_engine.run(definition := Workflow("writing", agent), "Hi")
    declared, default = measure_budgets(local_engine, run.id, describe_workflow(definition)["budgets"])
    assert (declared.is_default, declared.measures[0].measure) == (False, "seconds")
    assert (default.is_default, default.measures[0].used, default.measures[0].limit) == (True, 70, 500_000)


def test_measure_budgets_charges_a_late_result_to_its_own_turn(local_engine):
    model = ScriptedModel(tool_call("refund", amount=500), "Not yet.", "Refunded.", "Bye.")
    clerk = Agent("clerk", tools=[APPROVED_REFUND], model=model)
    chat = build_chat(clerk, turn_budget=Budget(calls=5), budget=Budget(calls=9))
    run = local_engine.run(chat, "Refund 500", actor=ALICE)
    local_engine.send(run.id, "message", "Is it done?", actor=ALICE)
    local_engine.approve(local_engine.tasks()[0].id, actor=MANAGER)
    local_engine.send(run.id, "message", "Thanks", actor=ALICE)
    assert measure_run(local_engine, chat, run.id) == [(1, {"calls": 4}), (3, {"calls": 2})]

    local_engine.cancel(run.id)
    local_engine.erase(run.id)
    assert measure_run(local_engine, chat, run.id) == [(1, {"calls": 4}), (0, {"calls": 0})]


def test_measure_budgets_counts_a_failed_attempt_and_renews_seconds_on_resume(local_engine):
    errors = [ConnectionError("down")]

    def prepare_value(value: int) -> int:
        time.sleep(SLEEP_SECONDS)
        return value

    def send_value(value: int) -> int:
        if errors:
            time.sleep(SLEEP_SECONDS)
            raise errors.pop()
        return value

    flow = Chain(prepare_value, Budget(seconds=60).around(send_value))
    definition = Workflow("timed", flow, budget=Budget(seconds=60))
    run = local_engine.run(definition, 1)
    (_, outer), (_, inner) = measure_run(local_engine, definition, run.id)
    assert min(inner["seconds"], outer["seconds"] - inner["seconds"]) > SLEEP_SECONDS - 0.002

    local_engine.resume(run.id)
    working_seconds = list(local_engine.store.read(run.id, ""))[-1].cursor.elapsed
    assert measure_run(local_engine, definition, run.id) == [(1, {"seconds": working_seconds})] * 2
