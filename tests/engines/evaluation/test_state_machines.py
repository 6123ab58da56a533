"""A state machine gets its recorded events, and its pure guards run anew."""

from typing import Annotated

import pytest

from handrail import (
    StateMachine,
    Workflow,
    evaluate,
    resource,
    step,
)
from tests.support.actors import MANAGER
from tests.support.evaluation import Refund, get_only_case

ORDER_MACHINE = """
name: order
states: [{name: open, initial: true}, {name: shipped, final: true}]
transitions: [{source: open, event: confirm, target: shipped, guard: data.amount < LIMIT, action: ship}]
"""


def test_state_machine_sends_recorded_events_through_todays_guards(engine, tmp_path):
    effects = []

    def ship(data: Refund) -> None:
        effects.append("ship")

    def build_machine(limit):
        (path := tmp_path / f"order_{limit}.yaml").write_text(ORDER_MACHINE.replace("LIMIT", str(limit)))
        return Workflow("order", StateMachine.load(path, data=Refund, actions=[ship]))

    run = engine.run(build_machine(100), {"amount": 50})
    engine.send(run.id, "confirm", actor=MANAGER)

    assert get_only_case(evaluate(build_machine(100), engine)) == ("same", [])
    verdict, [difference] = get_only_case(evaluate(build_machine(10), engine))
    assert (verdict, "refuses the recorded event" in difference, effects) == ("diverged", True, ["ship"])


@pytest.mark.parametrize("has_resource", [False, True])
def test_guard_that_may_have_effects_repeats_its_recorded_transition(sampled_engine, tmp_path, has_resource):
    calls = []

    def ship(data: Refund) -> None:
        return None

    def take_stock(data: Refund) -> bool:
        calls.append(data.amount)
        return len(calls) == 1

    def query_stock(data: Refund, database: Annotated[int, resource(lambda: 1)]) -> bool:
        return take_stock(data)

    (path := tmp_path / "order.yaml").write_text(ORDER_MACHINE.replace("data.amount < LIMIT", "in_stock()"))
    guards = {"in_stock": query_stock if has_resource else step(take_stock, pure=False)}
    flow = Workflow(
        "order", StateMachine.load(path, data=Refund, guards=guards, actions=[ship], guard_timeout=30)
    )
    sampled_engine.send(sampled_engine.run(flow, {"amount": 50}).id, "confirm", actor=MANAGER)

    assert (get_only_case(evaluate(flow, sampled_engine)), calls) == (("same", []), [50])
