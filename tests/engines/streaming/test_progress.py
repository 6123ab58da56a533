"""The events that a run's journal yields, and their cursors."""

import asyncio
from decimal import Decimal

import pytest

from handrail import (
    Actor,
    Agent,
    Approval,
    Chain,
    Context,
    LocalEngine,
    Workflow,
    WorkflowContext,
    step,
    workflow,
)
from handrail.errors import InvalidInputError, NotFoundError
from handrail.testing.models import tool_call
from tests.support.streams import (
    Gate,
    check_protocol,
    dump_events,
    list_final_texts,
    list_step_names,
    list_types,
)
from tests.support.swarms import Counting, build_census_workflow

MANAGER = Actor("mia", roles=["manager"])


def double(amount: int, ctx: Context) -> int:
    ctx.emit("progress", {"fee": Decimal("1.50")})
    return amount * 2


def increment(amount: int) -> int:
    return amount + 1


def track(parcel: str) -> str:
    return f"{parcel} is in Leeds"


@workflow
async def gather_all(amount: int, ctx: WorkflowContext) -> int:
    async def call_both(value):
        return await ctx.call(increment, await ctx.call(double, value))

    return sum(await asyncio.gather(*map(call_both, range(amount))))


APPROVED = Workflow("approved", Chain(double, Approval("sign", roles=["manager"]), increment))


def check_every_cursor(engine, run_id):
    """Assert that reading from the cursor of any event yields exactly the events after it."""
    events = check_protocol(list(engine.stream(run_id)))
    for index, event in enumerate(events, 1):
        assert dump_events(engine.stream(run_id, after=event.cursor)) == dump_events(events[index:])
    return events


def test_stream_reports_steps_emitted_events_and_waits(engine):
    handle = engine.start(APPROVED, 2)
    first = check_protocol(list(handle.stream()))
    assert list_types(first) == [
        "RUN_STARTED", "STEP_STARTED", "progress", "STEP_FINISHED", "handrail.waiting", "RUN_FINISHED"
    ]  # fmt: skip
    [task], [interrupt] = engine.tasks(), first[-1].outcome.interrupts
    assert (first[1].step_name, first[2].value, first[4].value["task"]) == (
        "double",
        {"fee": "1.50"},
        task.id,
    )
    assert (interrupt.id, interrupt.reason, first[-1].metadata) == (
        task.id,
        "approval",
        {"status": "waiting"},
    )
    assert list(handle.stream(first[-1].cursor)) == []

    engine.approve(task.id, actor=MANAGER)
    rest = check_protocol(list(engine.stream(handle.id, after=first[-1].cursor)))
    assert (list_step_names(rest), rest[-1].result, rest[-1].outcome) == (["increment"], 5, None)


def test_stream_reports_a_step_while_it_runs(engine):
    gate = Gate()

    def wait_at_gate(amount: int) -> int:
        gate.block()
        return amount

    events = engine.start(Workflow("gated", wait_at_gate), 1).stream()
    assert list_types([next(events), next(events)]) == ["RUN_STARTED", "STEP_STARTED"]
    gate.open()
    assert list_types(events) == ["STEP_FINISHED", "RUN_FINISHED"]


def test_stream_reports_tool_calls_and_resumes_at_any_event(engine, model):
    model.add([tool_call("track", parcel="P1"), tool_call("track", parcel="P2")], "Both are in Leeds.")
    run = engine.run(Workflow("asking", Agent("clerk", prompt="Where?", tools=[track])), None)
    events = check_every_cursor(engine, run.id)
    calls = {event.tool_call_id: event.delta for event in events if event.type == "TOOL_CALL_ARGS"}
    results = {
        calls[event.tool_call_id]: event.content for event in events if event.type == "TOOL_CALL_RESULT"
    }
    assert results == {'{"parcel":"P1"}': "P1 is in Leeds", '{"parcel":"P2"}': "P2 is in Leeds"}
    assert list_final_texts(events) == [run.output]


def test_stream_follows_branches_and_resumes_at_any_event(local_engine):
    run = local_engine.run(gather_all, 6)
    names = list_step_names(check_every_cursor(local_engine, run.id))
    assert sorted(name.split()[0].rpartition("/")[2] for name in names) == ["double"] * 6 + ["increment"] * 6


def test_stream_repeats_nothing_of_a_resumed_fan_out(engine):
    work = Counting(broken=["f"])
    handle = engine.start(build_census_workflow(work, minimum=6), list("abcdef"))
    first = check_protocol(list(handle.stream()))
    assert first[-1].type == "RUN_ERROR"
    work.broken.clear()
    engine.resume(handle.id)
    rest = check_protocol(list(handle.stream(first[-1].cursor)))
    completed = [e.step_name for e in first + rest if e.type == "STEP_FINISHED" and "error" not in e.metadata]
    assert (len(completed), len(set(completed)), rest[-1].metadata["status"]) == (8, 8, "completed")


def test_stream_cursor_stays_short_in_a_large_fan_out(local_engine):
    run = local_engine.run(build_census_workflow(Counting()), [f"region-{index}" for index in range(500)])
    events = check_protocol(list(local_engine.stream(run.id)))
    assert (len(list_step_names(events)), max(len(event.cursor) for event in events) < 150) == (502, True)


def test_stream_continues_while_one_branch_waits_and_another_runs(engine):
    gate, sign = Gate(), Approval("sign", roles=["manager"])

    def wait_at_gate(amount: int) -> int:
        gate.block()
        return amount

    @workflow
    async def run_mixed_calls(amount: int, ctx: WorkflowContext) -> int:
        return sum(await asyncio.gather(ctx.call(sign, amount), ctx.call(wait_at_gate, amount)))

    events = []
    for event in engine.start(run_mixed_calls, 1).stream():
        events.append(event)
        if {"handrail.waiting", "STEP_STARTED"} <= set(list_types(events)):
            gate.open()
    assert list_types(check_protocol(events))[-2:] == ["STEP_FINISHED", "RUN_FINISHED"]
    assert events[-1].metadata == {"status": "waiting"}


def test_stream_ends_with_the_error_of_a_failed_run(local_engine):
    @step(retries=1, backoff=0)
    def raise_connection_error(amount: int) -> int:
        raise ConnectionError("no route")

    events = check_every_cursor(
        local_engine, local_engine.run(Workflow("failing", raise_connection_error), 1).id
    )
    assert list_types(events) == ["RUN_STARTED", "STEP_STARTED", "STEP_FINISHED", "RUN_ERROR"]
    assert (events[-1].code, events[-1].message) == ("ConnectionError", "no route")


def test_stream_from_now_waits_for_a_stopped_run(local_engine):
    run = local_engine.run(APPROVED, 2)
    *_, stop = check_protocol(list(local_engine.stream(run.id, after="now")))
    events = local_engine.stream(run.id, after=stop.cursor, wait=60)
    with LocalEngine(local_engine.store.path, [APPROVED]) as other:
        other.cancel(run.id)
    assert check_protocol(list(events))[-1].outcome.type == "cancelled"


def test_async_stream_yields_the_same_events(local_engine):
    async def collect_events():
        handle = await local_engine.aio.start(APPROVED, 2, run_id="a")
        return [event async for event in handle.stream()]

    assert dump_events(asyncio.run(collect_events())) == dump_events(local_engine.stream("a"))


def test_stream_rejects_an_unknown_run_and_a_foreign_cursor(local_engine):
    first, second = (local_engine.run(APPROVED, 2) for _ in range(2))
    with pytest.raises(NotFoundError):
        local_engine.stream("missing")
    for cursor in (next(local_engine.stream(first.id)).cursor, "", "é", "AAAA", 7):
        with pytest.raises(InvalidInputError, match="the cursor of an event"):
            local_engine.stream(second.id, after=cursor)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [("handrail.waiting", 1, "must have"), ({"a": 1}, 1, "takes a name"), ("big", "x" * 300_000, "256 KB")],
    ids=["reserved", "unnamed", "large"],
)
def test_emit_rejects_an_invalid_event(local_engine, name, value, expected):
    def emit_event(_: None, ctx: Context) -> None:
        ctx.emit(name, value)

    assert expected in local_engine.run(Workflow("emitting", emit_event), None).error.message
