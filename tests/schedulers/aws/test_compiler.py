import pytest

from handrail import (
    Agent,
    Approval,
    Chain,
    Loop,
    Router,
    Sleep,
    Violation,
    WaitFor,
    Workflow,
    WorkflowContext,
    workflow,
)
from handrail.errors import DefinitionError
from handrail.schedulers.aws.compiler.asl import compile_machines
from handrail.schedulers.aws.compiler.machine import get_machine
from infra.definitions import OUTPUT_DIRECTORY, render_definitions
from tests.support.order_steps import build_increment_step, parity


def compile_states(flow, kind=None):
    found = compile_machines(Workflow("w", flow, execution="standard").plan)["standard"]["States"]
    del found["Check start"], found["Queue start"]  # only a throttled start reaches these
    return {name: state for name, state in found.items() if kind in (None, state["Type"])}


def test_checked_in_definitions_are_current():
    checked_in = {file.name: file.read_text(encoding="utf-8") for file in OUTPUT_DIRECTORY.iterdir()}

    assert checked_in == render_definitions(), "run: make asl"


def test_chain_compiles_to_one_task_named_after_its_steps():
    [(name, task)] = compile_states(
        Chain(build_increment_step("a"), build_increment_step("b"), build_increment_step("c"))
    ).items()

    assert (name, task["Type"], task["End"]) == ("a, b, c", "Task", True)


def test_segment_ends_where_size_grants_or_time_require():
    flow = Chain(
        build_increment_step("a"),
        build_increment_step("big", memory=2048),
        build_increment_step("b", timeout=500),
        build_increment_step("c"),
        build_increment_step("d", timeout=500),
    )

    assert list(compile_states(flow, "Task")) == ["a", "big", "b, c", "d"]


def test_router_compiles_to_a_choice_state():
    found = compile_states(
        Chain(
            Router(parity, routes={"even": build_increment_step("e"), "odd": build_increment_step("o")}),
            build_increment_step("after"),
        )
    )

    rules = found[found["parity"]["Next"]]["Choices"]
    assert {rule["Comment"]: rule["Next"] for rule in rules if "Comment" in rule} == {
        "even": "parity/even/e",
        "odd": "parity/odd/o",
    }
    assert found["after"]["End"]


def test_loop_compiles_to_a_cycle():
    def check(n: int) -> list[Violation]: ...
    def fix_draft(request: object) -> int: ...

    machine = get_machine(Workflow("w", Loop(check, fix_draft)).plan)

    [checking], [fixing] = ([s for s in machine.states if s.name.endswith(n)] for n in ("check", "fix_draft"))
    assert fixing in checking.exits
    assert checking in fixing.exits


def build_approval(name):
    return Approval(name, roles=["manager"], timeout=60)


@pytest.mark.parametrize(
    ("flow", "options", "expected"),
    [
        (build_increment_step("a"), {}, None),
        (Chain(Sleep(10**6), WaitFor("go", timeout=10**6)), {}, None),
        (Agent("a", prompt="Go.", tools=[parity]), {}, None),
        (build_increment_step("a", timeout=280, retries=5), {}, None),
        (build_increment_step("a", timeout=600), {"timeout": 100}, None),
        (build_increment_step("a", timeout=281), {}, ["a"]),
        (Agent("a", prompt="Go.", timeout=400), {}, ["a/a"]),
        (Chain(build_approval("x"), build_approval("y")), {}, ["Wait for approval"]),
        (
            Chain(build_increment_step("a", timeout=600), build_approval("x")),
            {},
            ["Start at", "a", "Wait for approval"],
        ),
    ],
)
def test_standard_machine_has_only_what_express_cannot_run(flow, options, expected):
    machines = compile_machines(Workflow("w", flow, **options).plan)

    assert "waitForTaskToken" not in str(machines.pop("express"))
    assert (list(machines["standard"]["States"]) if machines else None) == expected


def test_execution_option_is_validated_and_keeps_the_plan_hash():
    @workflow(execution="standard")
    async def durable(ctx: WorkflowContext) -> None: ...

    flow = build_increment_step("a")

    assert list(compile_machines(durable.plan)) == ["standard"]
    assert Workflow("w", flow, execution="standard").plan.hash == Workflow("w", flow).plan.hash
    with pytest.raises(DefinitionError, match='execution= must be "express" or "standard", got \'fast\''):
        Workflow("w", flow, execution="fast")


def test_long_and_repeated_names_stay_distinct_and_within_the_limit():
    flow = Chain(
        build_increment_step("x" * 200),
        build_increment_step("Failed", memory=1024),
        build_increment_step("x" * 200),
        build_increment_step("Stopped", memory=1024),
    )

    assert len(compile_states(flow, "Task")) == 4
    assert max(map(len, compile_states(flow))) <= 80


def test_step_too_long_for_lambda_is_rejected():
    with pytest.raises(DefinitionError, match=r'order_steps.py:\d+: step "slow" has a timeout of 3600 s'):
        compile_states(build_increment_step("slow", timeout=3600))
