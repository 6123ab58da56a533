"""Generated programs give the same result durably as under plain asyncio."""

import asyncio
from collections import Counter

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from handrail import Context, WorkflowContext, step, workflow
from tests.chaos.sampling import select_size

effects = []
KINDS = ["sequence", "branch", "repeat", "catch", "finally", "gather", "group", "wait"]


def generate_instructions(kinds):
    return st.recursive(
        st.tuples(st.sampled_from(["add", "add", "check", "raise"]), st.integers(0, 3)),
        lambda inner: st.tuples(st.sampled_from(kinds), st.lists(inner, min_size=2, max_size=3)),
        max_leaves=8,
    )


def add(value: int, amount: int) -> int:
    effects.append(("add", value, amount))
    return value + amount


def check(value: int, divisor: int) -> int:
    effects.append(("check", value, divisor))
    if value % (divisor + 1) == 0:
        raise LookupError(f"{value} is divisible")
    return value


async def capture_error(awaitable):
    """Which of several errors comes first is a race under any engine, so each task returns its own."""
    try:
        return await awaitable
    except (LookupError, ValueError) as error:
        return len(f"{type(error).__name__}: {error}")


async def execute_instruction(instruction, value, call):
    match instruction:
        case "add", amount:
            return await call(add, value, amount)
        case "check", divisor:
            return await call(check, value, divisor)
        case "raise", code:
            raise ValueError(f"code {code}")
        case "sequence" | "repeat" as kind, parts:
            for part in parts if kind == "sequence" else parts[:1] * 3:
                value = await execute_instruction(part, value, call)
            return value
        case "branch", parts:
            return await execute_instruction(parts[value % len(parts)], value, call)
        case "catch", [body, handler, *_]:
            try:
                return await execute_instruction(body, value, call)
            except LookupError as error:
                return await execute_instruction(handler, len(str(error)), call)
        case "finally", [body, cleanup, *_]:
            try:
                return await execute_instruction(body, value, call)
            finally:
                await execute_instruction(cleanup, value, call)
        case "race", parts:  # the first error leaves the other calls in flight
            return sum(await asyncio.gather(*(execute_instruction(part, value, call) for part in parts)))
    kind, parts = instruction
    coroutines = [capture_error(execute_instruction(part, value, call)) for part in parts]
    if kind == "gather":
        results = await asyncio.gather(*coroutines)
    elif kind == "group":
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
        results = [task.result() for task in tasks]
    else:
        pending = tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
        while pending:
            _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        results = [task.result() for task in tasks]
    return sum(result * index for index, result in enumerate(results, 1))


@workflow
async def run_instruction(instruction: list, ctx: WorkflowContext) -> int:
    return await execute_instruction(instruction, 1, ctx.call)


async def call_directly(function, *args):
    await asyncio.sleep(0)
    return function(*args)


def test_generated_program_matches_plain_asyncio(engine, replay_always, request):
    is_local = "local" in request.node.name

    @settings(
        max_examples=select_size(40, 1000) if is_local else select_size(2, 40),
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(generate_instructions(KINDS), min_size=1, max_size=2))
    def compare(parts):
        instruction = ["gather", parts] if len(parts) > 1 else list(parts[0])
        effects.clear()
        try:
            expected = asyncio.run(execute_instruction(instruction, 1, call_directly))
        except (LookupError, ValueError) as error:
            expected = type(error).__name__, str(error)
        expected_effects = Counter(effects)
        effects.clear()
        run = engine.run(run_instruction, instruction)
        assert ((run.error.type, run.error.message) if run.error else run.output) == expected
        assert Counter(effects) == expected_effects

    compare()


def test_generated_program_that_fails_compensates_each_effect_once(local_engine):
    reserved, released = [], []

    def release(reservation: tuple[int, str]) -> None:
        released.append(reservation[1])

    @step(compensate=release)
    def reserve(value: int, amount: int, ctx: Context) -> tuple[int, str]:
        reserved.append(ctx.idempotency_key)
        return value + amount, ctx.idempotency_key

    @workflow
    async def run_then_fail(instruction: list, ctx: WorkflowContext) -> None:
        async def call(function, *args):
            return (await ctx.call(reserve, *args))[0] if function is add else await ctx.call(check, *args)

        await execute_instruction(instruction, 1, call)
        raise ValueError("sold out")

    @settings(
        max_examples=select_size(25, 1000),
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(generate_instructions([*KINDS, "race", "race"]), min_size=1, max_size=3))
    def check_compensation(parts):
        reserved.clear()
        released.clear()
        run = local_engine.run(run_then_fail, ["race", parts])
        assert run.status == "failed"
        assert sorted(released) == sorted(set(reserved)) == sorted(reserved)

    check_compensation()
