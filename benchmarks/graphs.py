"""A chain, an approval, a fix loop and a delegation over values of several shapes, against LangGraph.

Both contenders write to SQLite with synchronous=FULL, and give each step the same validated pydantic model.
LangGraph's nodes return only what they changed. Handrail also confines each fix to the named field, and
checks the approver's role. The two ratios are LangGraph's time divided by Handrail's: with its default
channels, which store the bulk at each step, and with a `DeltaChannel`, which stores it once.
"""

import argparse
import gc
import sqlite3
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from uuid import uuid4

from harness import format_duration, measure_medians
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, interrupt
from pydantic import create_model
from shapes import SHAPES, State

from handrail import (
    Actor,
    Approval,
    Chain,
    Delegate,
    FixRequest,
    LocalEngine,
    Loop,
    Violation,
    Workflow,
    step,
)
from handrail.patterns.delegate import Goal
from handrail.runtime.fragment_cache import clear_fragments

FIX_COUNT = 5
DOMAINS = ("transport", "lodging", "activities")
MANAGER = Actor("manager-1", ("manager",))


class Contenders(NamedTuple):
    workflow: Workflow
    graph: StateGraph
    is_resumed_cold: bool = False  # as by another process, which has not decoded the value yet


def decrement(state: Any) -> Any:
    return state.model_copy(update={"error_count": state.error_count - 1})


def decrement_in_graph(state: Any) -> dict[str, Any]:
    return {"error_count": state.error_count - 1}


def count_rows(state: Any) -> int:
    return len(state.bulk)


def check(state: Any) -> list[Violation]:
    violation = Violation(error_code="HAS_ERRORS", field_path="$.error_count", actual=state.error_count)
    return [violation] if state.error_count else []


def check_in_graph(state: Any) -> Command:
    """Route with a Command, since a conditional edge would validate the state once more."""
    violations = [violation.model_dump() for violation in check(state)]
    return Command(update={"violations": violations}, goto="fix" if violations else END)


def build_sequence(model: type[State], *nodes: Callable[[Any], Any]) -> StateGraph:
    named = [(f"node{number}", node) for number, node in enumerate(nodes)]
    return StateGraph(model).add_sequence(named).add_edge(START, "node0")


def build_chain(model: type[State]) -> Contenders:
    steps = (step(decrement, name=f"step{number}", input=model, output=model) for number in range(5))
    return Contenders(Workflow("chain", Chain(*steps)), build_sequence(model, *[decrement_in_graph] * 5))


def build_approval(model: type[State]) -> Contenders:
    before, after = (step(decrement, name=name, input=model, output=model) for name in ("before", "after"))
    gate = Approval("ok", roles=["manager"], requester_may_approve=True)
    graph = build_sequence(
        model, decrement_in_graph, lambda state: {"error_count": int(interrupt("ok"))}, decrement_in_graph
    )
    return Contenders(Workflow("approval", Chain(before, gate, after)), graph)


def build_loop(model: type[State]) -> Contenders:
    fix = step(lambda request: decrement(request.current), name="fix", input=FixRequest[model], output=model)
    graph = StateGraph(create_model("Reviewed", __base__=model, violations=(list[dict[str, Any]], [])))
    graph.add_node("check", check_in_graph, destinations=("fix", END))
    graph.add_node("fix", decrement_in_graph).add_edge(START, "check").add_edge("fix", "check")
    return Contenders(Workflow("loop", Loop(step(check, input=model), fix, FIX_COUNT)), graph)


def build_delegation(model: type[State]) -> Contenders:
    plan = step(
        lambda state: {domain: Goal[model](task=state) for domain in DOMAINS},
        name="plan",
        input=model,
        output=dict[str, Goal[model]],
    )
    workflow = Workflow("team", Delegate(plan, dict.fromkeys(DOMAINS, step(count_rows, input=model))))
    results = dict.fromkeys(DOMAINS, (int, 0))
    graph = StateGraph(create_model("Team", __base__=model, goals=(list[str], []), **results))
    graph.add_node("plan", lambda state: {"goals": list(DOMAINS)}).add_edge(START, "plan")
    for domain in DOMAINS:
        graph.add_node(f"count_{domain}", lambda state, domain=domain: {domain: count_rows(state)})
        graph.add_edge("plan", f"count_{domain}")
    return Contenders(workflow, graph)


WORKLOADS = {
    "chain": build_chain,
    "approval": build_approval,
    "cold": lambda model: build_approval(model)._replace(is_resumed_cold=True),
    "loop": build_loop,
    "delegation": build_delegation,
}


def add_delta_channel(model: type[State]) -> type[State]:
    channel = DeltaChannel(lambda bulk, writes: writes[-1] if writes else bulk)
    bulk_type = model.model_fields["bulk"].annotation
    return create_model(model.__name__, __base__=model, bulk=(Annotated[bulk_type, channel], ...))


def run_handrail(engine: LocalEngine, contenders: Contenders, value: Any) -> None:
    run = engine.run(contenders.workflow, value)
    if run.status == "waiting":
        if contenders.is_resumed_cold:
            clear_fragments()
        run = engine.approve(engine.tasks(run_id=run.id)[0].id, actor=MANAGER)
    assert run.output, run.error


def run_langgraph(app: Any, value: Any) -> None:
    """`value` is untyped data, which LangGraph stores faster than instances of models."""
    config = {"configurable": {"thread_id": uuid4().hex}}
    output = app.invoke(value, config, durability="sync")
    if "__interrupt__" in output:
        app.get_state(config)  # the approver sees the value, as in Handrail's task
        output = app.invoke(Command(resume=True), config, durability="sync")
    assert len(output["bulk"]) == len(value["bulk"])


def compare(
    workload: str, model: type[State], value: Any, rounds: int, clock: Callable[[], float]
) -> dict[str, float]:
    """Return each contender's median seconds for one run."""
    build = WORKLOADS[workload]
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        engine = stack.enter_context(LocalEngine(Path(directory, "handrail.db")))
        calls = {"Handrail": partial(run_handrail, engine, build(model), value)}
        for name, state_model in {"default": model, "delta": add_delta_channel(model)}.items():
            connection = sqlite3.connect(Path(directory, f"{name}.db"), check_same_thread=False)
            stack.enter_context(closing(connection)).execute("PRAGMA synchronous=FULL")
            app = build(state_model).graph.compile(checkpointer=SqliteSaver(connection))
            calls[name] = partial(run_langgraph, app, value)
        return measure_medians(calls, rounds=rounds, clock=clock)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kilobytes", type=int, nargs="+", default=[1, 100])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu", action="store_true", help="measure processor time, on a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu else time.perf_counter
    gc.freeze()  # so that no contender's collections traverse the imported modules
    for kilobytes in options.kilobytes:
        print(f"\n{f'{kilobytes:,} KB':<10}" + "".join(f"{name:>25}" for name in options.workloads))
        for name in options.shapes:
            shape = SHAPES[name]
            value = {"error_count": FIX_COUNT, "bulk": shape.make_bulk(kilobytes)}
            print(f"{name:<10}", end="")
            for workload in options.workloads:
                seconds = compare(workload, shape.model, value, options.rounds, clock)
                duration = seconds.pop("Handrail")
                ratios = "".join(f"{elapsed / duration:>5.1f}x" for elapsed in seconds.values())
                print(f"{ratios} {f'({format_duration(duration)})':>12}", end="", flush=True)
            print()


if __name__ == "__main__":
    main()
