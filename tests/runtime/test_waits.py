from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from pydantic import BaseModel

from handrail import Approval, Chain, Sleep, Swarm, WaitFor, Workflow, clock
from handrail.errors import ConflictError, DefinitionError, InvalidInputError, NotAllowedError, RefusedError
from handrail.patterns.swarm.models import Gathered
from handrail.testing import skip_time
from tests.support.actors import CLERK, MANAGER, MANAGER_2, get_only_task, run_concurrently


class Payment(BaseModel):
    amount: int


def format_receipt(payment: Payment) -> str:
    return f"paid {payment.amount}"


def return_zero_payment(order: str) -> Payment:
    return Payment(amount=0)


def build_payment_workflow(*before, **options):
    return Workflow(
        "paying", Chain(*before, WaitFor("paid", payload=Payment, timeout=600, **options), format_receipt)
    )


GATE = Approval("first", roles=["manager"])


def test_typed_event_becomes_the_value(engine):
    run = engine.run(build_payment_workflow(roles=["manager"]), "o-1")
    assert (run.status, engine.legal_events(run.id), engine.tasks()) == ("waiting", ["paid"], [])
    with pytest.raises(InvalidInputError, match="amount"):
        engine.send(run.id, "paid", {"amount": "much"}, actor=MANAGER)
    with pytest.raises(NotAllowedError):
        engine.send(run.id, "paid", {"amount": 5}, actor=CLERK)
    with pytest.raises(ConflictError, match="Legal now: paid"):
        engine.send(run.id, "payed", {"amount": 5}, actor=MANAGER)

    assert engine.send(run.id, "paid", {"amount": 5}, key="k", actor=MANAGER).output == "paid 5"

    assert engine.send(run.id, "paid", {"amount": 5}, key="k", actor=MANAGER).output == "paid 5"
    with pytest.raises(ConflictError, match="completed"):
        engine.send(run.id, "paid", {"amount": 6}, actor=MANAGER)


def test_early_events_are_kept_in_order_and_a_repeat_counts_once(engine):
    twice = Chain(GATE, WaitFor("paid", payload=Payment), WaitFor("paid", payload=Payment), format_receipt)
    run = engine.run(Workflow("twice", twice), "o-1", actor=CLERK)
    for amount, key in ((1, "a"), (1, "a"), (2, "b")):
        assert engine.send(run.id, "paid", {"amount": amount}, key=key).status == "waiting"

    assert engine.approve(get_only_task(engine, run).id, actor=MANAGER).output == "paid 2"


def test_event_that_races_the_wait_is_never_lost(local_engine):
    workflow = build_payment_workflow(GATE)
    for _ in range(25):
        run = local_engine.run(workflow, "o-1", actor=CLERK)
        approve = partial(local_engine.approve, get_only_task(local_engine, run).id, actor=MANAGER)
        results = run_concurrently([approve, partial(local_engine.send, run.id, "paid", {"amount": 3})])
        assert [result for result in results if isinstance(result, RefusedError)] == []
        assert local_engine.get(run.id).output == "paid 3"


def test_wait_accepts_only_one_of_concurrent_events(local_engine):
    for _ in range(10):
        run = local_engine.run(build_payment_workflow(), "o-1")
        results = run_concurrently(
            [partial(local_engine.send, run.id, "paid", {"amount": n}) for n in range(4)]
        )
        [winner] = [n for n, result in enumerate(results) if not isinstance(result, ConflictError)]
        assert local_engine.get(run.id).output == f"paid {winner}"


def test_wait_timeout_fails_the_run_or_follows_its_branch(engine):
    run = engine.run(build_payment_workflow(), "o-1")
    skip_time(601)
    with pytest.raises(ConflictError):
        engine.send(run.id, "paid", {"amount": 1})
    assert engine.get(run.id).error.type == "EventTimeoutError"

    run = engine.run(build_payment_workflow(on_timeout=return_zero_payment), "o-1")
    skip_time(601)
    engine.sweep()
    assert engine.get(run.id).output == "paid 0"


def test_wait_without_a_payload_type_forwards_the_value(local_engine):
    run = local_engine.run(Workflow("plain", Chain(WaitFor("go"), format_receipt)), {"amount": 4})
    with pytest.raises(InvalidInputError, match="takes no payload"):
        local_engine.send(run.id, "go", {"amount": 9})
    assert local_engine.send(run.id, "go").output == "paid 4"


def split(count: int) -> list[int]:
    return list(range(count))


def merge(gathered: Gathered[int]) -> list[int]:
    return gathered.results


def test_approvals_in_parallel_branches_are_isolated(engine):
    run = engine.run(Workflow("gates", Swarm(split, GATE, merge)), 2, actor=CLERK)
    zero, one = sorted(engine.tasks(run_id=run.id), key=lambda task: task.data)

    assert engine.approve(one.id, edits=11, actor=MANAGER).status == "waiting"
    assert [task.id for task in engine.tasks()] == [zero.id]
    with pytest.raises(ConflictError):
        engine.approve(one.id, actor=MANAGER_2)

    assert engine.approve(zero.id, actor=MANAGER_2).output == [0, 11]


def test_event_goes_to_the_branch_that_it_names(engine):
    run = engine.run(Workflow("ears", Swarm(split, WaitFor("go", payload=int), merge)), 2)
    with pytest.raises(ConflictError, match="several receivers") as raised:
        engine.send(run.id, "go", 5)
    engine.send(run.id, "go", 5, at=raised.value.details["places"][1])
    assert engine.send(run.id, "go", 7).output == [7, 5]


def test_long_sleep_suspends_the_run(engine):
    run = engine.run(Workflow("dozing", Chain(Sleep(timedelta(days=400)), format_receipt)), {"amount": 1})
    skip_time(timedelta(days=399))
    engine.sweep()
    assert engine.get(run.id).status == "waiting"
    skip_time(timedelta(days=1))
    engine.sweep()
    assert engine.get(run.id).output == "paid 1"


def test_sleep_duration_can_be_a_function_of_the_value(local_engine):
    def compute_due_time(payment: Payment) -> datetime:
        return clock.to_datetime(clock.now() + payment.amount / 10)

    workflow = Workflow("dozing", Chain(Sleep(compute_due_time), format_receipt))
    outcomes = [local_engine.run(workflow, {"amount": amount}).status for amount in (-5, 1, 9000)]
    assert outcomes == ["completed", "completed", "waiting"]


@pytest.mark.parametrize(
    "duration", [-1, float("nan"), "soon", datetime(2030, 1, 1, tzinfo=UTC).replace(tzinfo=None)]
)
def test_invalid_duration_fails_at_definition(duration):
    with pytest.raises(DefinitionError, match='Sleep "sleep"'):
        Workflow("dozing", Sleep(duration))


def test_waits_of_one_name_keep_their_own_roles_and_types(engine):
    first, second = WaitFor("ok", roles=["clerk"]), WaitFor("ok", roles=["manager"], payload=Payment)
    run = engine.run(Workflow("twice", Chain(WaitFor("go"), first, second, format_receipt)), "order")
    for _ in range(2):
        engine.send(run.id, "ok", actor=CLERK)
    assert engine.send(run.id, "go").step == "ok#2"
    with pytest.raises(NotAllowedError):
        engine.send(run.id, "ok", {"amount": 1}, actor=CLERK)
    assert engine.send(run.id, "ok", {"amount": 5}, actor=MANAGER).output == "paid 5"


@pytest.mark.parametrize("wait", [WaitFor, partial(Approval, roles=["manager"])])
def test_invalid_deadline_is_a_definition_error(wait):
    with pytest.raises(DefinitionError, match="under 95 years"):
        Workflow("forever", wait("ok", timeout=float("inf")))
