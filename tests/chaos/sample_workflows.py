"""One workflow per pattern, for the store samples and the cross-release test.

The released library imports this module too, so it uses only documented import paths. Samples record the
plan hashes: add workflows, but never change the graph, step names or type names of an existing one.
"""

import hashlib
import json
import threading
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any, Literal

from pydantic import BaseModel

from handrail import (
    Agent,
    Approval,
    Budget,
    Chain,
    Consensus,
    Context,
    Delegate,
    Escalation,
    Fail,
    Failure,
    File,
    Finish,
    FixAgent,
    FixRequest,
    Gathered,
    IntentRouter,
    Loop,
    Parallel,
    Pass,
    Refine,
    Router,
    Sensitive,
    Sleep,
    Source,
    StateMachine,
    Swarm,
    SwarmAgent,
    Violation,
    WaitFor,
    Workflow,
    step,
    tool,
)
from handrail.errors import NeedsHumanError
from handrail.patterns.delegate import Coordinator, Goal
from handrail.patterns.refine import Check, Draft, Refined, Round
from handrail.testing import ScriptedModel, tool_call

DECADE_SECONDS = 3650 * 86_400
IBAN = "GB29NWBK60161331926819"

writing_sample = threading.Event()  # set in the process that starts the runs
compensated_values: list[int] = []


class Counter(BaseModel):
    n: int


class Payment(BaseModel):
    iban: Sensitive[str]
    amount: Decimal
    due: date
    created: datetime
    tags: frozenset[str]
    memo: str | None = None


class Goals(BaseModel):
    left: Goal[int]
    right: Goal[int]


def increment_once(n: int) -> int:
    """Raises in the process that reads a sample, so a finished step that runs again fails the run."""
    if not writing_sample.is_set():
        raise AssertionError("increment_once ran again after it had finished")
    return n + 1


def call_unstable_service(n: int) -> int:
    """Raises for an odd `n` until the sample is written."""
    if n % 2 and writing_sample.is_set():
        raise ValueError("service unavailable")
    return n


def double_number(n: int) -> int:
    """Double a number."""
    return 2 * n


def wrap_number(n: int) -> Counter:
    return Counter(n=n)


def unwrap_number(counter: Counter) -> int:
    return counter.n


def count_push(counter: Counter) -> Counter:
    return Counter(n=counter.n + 1)


def split_number(n: int) -> list[int]:
    return [n, n + 1, n + 2]


def sum_results(gathered: Gathered[int]) -> int:
    return sum(gathered.results)


def create_approval(name="ok", **options):
    return Approval(name, **{"roles": ["manager"], "timeout": None, **options})


def build_chain():
    def generate_large_text(n: int) -> str:
        """Return a text that exceeds the limit for a payload inside a DynamoDB item."""
        return "".join(hashlib.sha256(f"{n} {index}".encode()).hexdigest() for index in range(300))

    def create_file(text: str) -> File:
        return File.create(text[:10].encode(), "prefix.txt")

    def sum_lengths(file: File, ctx: Context) -> int:
        return len(file.read()) + len(ctx.output_of(generate_large_text)) + ctx.input

    last_step = step(sum_lengths, once=True)
    return Chain(increment_once, generate_large_text, create_file, create_approval(), last_step)


def build_error_handlers():
    def recover(failure: Failure, ctx: Context) -> int:
        return ctx.input + 10

    def require_person(n: int) -> int:
        raise NeedsHumanError("a person must supply the result")

    return Chain(step(call_unstable_service).on_error(ValueError, recover), require_person, double_number)


def build_private_fields():
    def create_payment(n: int) -> Payment:
        created = datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC)
        return Payment(iban=IBAN, amount=Decimal("1.50"), due=date(2026, 2, 1), created=created, tags={"a"})

    def describe_payment(payment: Payment) -> str:
        return f"{payment.amount} to {payment.iban} by {payment.due:%d %b}, {payment.created:%H:%M%z}"

    escalation = Escalation(after=DECADE_SECONDS, roles=["director"])
    approval = create_approval(approvers=2, escalate=escalation)
    return Chain(create_payment, approval, describe_payment)


def build_compensation():
    def release_reservation(n: int) -> None:
        if n == 3 and writing_sample.is_set():
            raise ValueError("service unavailable")
        compensated_values.append(n)

    def reject_order(n: int) -> int:
        raise ValueError("order rejected")

    first, second = (step(increment_once, name=name, compensate=release_reservation) for name in "ab")
    return first, second, step(reject_order).on_error(ValueError, Fail)


def build_function_router():
    def select_parity(n: int) -> Literal["even", "odd"]:
        return "odd" if n % 2 else "even"

    routes = {"even": Finish, "odd": Chain(increment_once, create_approval(), Pass)}
    return Chain(Router(select_parity, routes=routes), double_number)


def build_table_router():
    routes = {"high": Chain(unwrap_number, double_number), "low": step(unwrap_number, name="keep")}
    return Chain(wrap_number, create_approval(), Router("stores/routes.csv", routes=routes))


def build_intent_router():
    def count_characters(text: str) -> int:
        return len(text)

    def classify(request):
        return {"label": "billing" if "money" in request.messages[-1].text else None, "confidence": 0.99}

    return IntentRouter(
        "topic",
        examples={"billing": ["Please send an invoice"], "delivery": ["Where is my parcel?"]},
        routes={
            "billing": Chain(count_characters, create_approval()),
            "delivery": step(count_characters, name="count_delivery"),
        },
        embedder="none",
        model=ScriptedModel(classify),
    ).with_canary(50, model_threshold=0.9)


def validate_minimum(counter: Counter) -> list[Violation]:
    violation = Violation(error_code="LOW", field_path="$.n", expected="3", actual=counter.n)
    return [] if counter.n >= 3 else [violation]


def build_loop():
    def read_current(request: FixRequest[Counter]) -> int:
        return request.current.n

    fix = Chain(read_current, create_approval(), wrap_number, count_push)
    return Chain(wrap_number, Loop(validate_minimum, fix), unwrap_number)


def build_fix_agent():
    fixer = FixAgent(model=ScriptedModel(lambda request: {"n": 2}))
    return Chain(wrap_number, Loop(validate_minimum, fixer, 1, on_exhausted="human"), unwrap_number)


def build_refine():
    def write_draft(round: Round[int]) -> Draft:
        return Draft(text=f"Draft {round.number} of {round.request}.")

    def check_draft(draft: Draft) -> Check:
        return Check(verified=False, objections=["too short"])

    def read_text(refined: Refined[Draft]) -> str:
        return refined.draft.text

    rounds = Refine(write_draft, check=check_draft, review=create_approval(), review_from=2)
    return Chain(rounds, read_text)


def build_agent(offered_tool):
    def respond_with_tool_call(request):
        n = 1 if len(request.messages) == 1 else int(request.messages[-1].text)
        return tool_call("double_number", n=n) if len(request.messages) < 5 else json.dumps({"n": n})

    model = ScriptedModel(respond_with_tool_call)
    agent = Agent(
        "agent", prompt="Double {input}", input=int, output=Counter, tools=[offered_tool], model=model
    )
    return Chain(agent, unwrap_number)


def build_budget(calls):
    """Each of the three agents makes one call. The approval comes after the second."""
    model = ScriptedModel(lambda request: "text")
    first, second, third = (Agent(name, prompt="Write.", model=model) for name in ("a", "b", "c"))
    return Budget(calls=calls).around(Chain(first, second, create_approval(), third), name="limit")


def build_parallel():
    def summarize(consensus: Consensus[Counter]) -> str:
        return f"{consensus.status} {consensus.value.n}"

    sources = {
        "slow": Source(Chain(increment_once, create_approval(), wrap_number), timeout=DECADE_SECONDS),
        "fast": Source(Chain(increment_once, wrap_number), timeout=DECADE_SECONDS),
    }
    return Chain(Parallel(sources), summarize)


def build_delegate():
    def plan_goals(n: int) -> Goals:
        return Goals(left=Goal(task=n), right=Goal(task=n))

    def add_results(results: Any) -> int:
        return results["left"] + results["right"]

    coordinators = {
        "left": Chain(increment_once, create_approval()),
        "right": Coordinator(double_number, after=["left"]),
    }
    return Chain(Delegate(plan_goals, coordinators), add_results)


def build_flows():
    first, second, reject_order = build_compensation()
    pool = [SwarmAgent("pool", max_concurrent=2)]
    waiting_branch = Chain(double_number, create_approval())  # the third branch is queued for a slot
    child = Workflow("child", Chain(increment_once, create_approval()))
    return {
        "chain": build_chain(),
        "failure": Chain(increment_once, call_unstable_service, double_number),
        "handover": build_error_handlers(),
        "private": build_private_fields(),
        "compensation": Chain(first, create_approval(), reject_order),
        "failed_compensation": Chain(first, second, reject_order),
        "function_router": build_function_router(),
        "table_router": build_table_router(),
        "intent_router": build_intent_router(),
        "loop": build_loop(),
        "fix_agent": build_fix_agent(),
        "refine": build_refine(),
        "agent": build_agent(tool(double_number, approval=create_approval())),
        "budget": build_budget(3),
        "exhausted_budget": build_budget(2),
        "events": Chain(create_approval(), WaitFor("go", payload=int, timeout=None), double_number),
        "sleep": Chain(increment_once, Sleep(30 * 86_400), double_number),
        "state_machine": StateMachine.load("stores/door.yaml", data=Counter, actions=[count_push]),
        "swarm": Swarm(split_number, waiting_branch, sum_results, agents=pool, timeout=None),
        "failed_swarm": Swarm(split_number, call_unstable_service, sum_results, minimum=3),
        "parallel": build_parallel(),
        "delegate": build_delegate(),
        "nested": Chain(child, double_number),
    }


WORKFLOWS = {name: Workflow(name, flow) for name, flow in build_flows().items()}
