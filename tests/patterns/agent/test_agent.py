import threading
from decimal import Decimal
from itertools import count
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from handrail import (
    Actor,
    Agent,
    Approval,
    Budget,
    Chain,
    Context,
    Loop,
    Sensitive,
    Violation,
    Workflow,
    step,
    tool,
)
from handrail.engines.views import serialize_record
from handrail.errors import DefinitionError, NeedsHumanError
from handrail.models.base import ModelError, Reply, ToolCall, ToolResult
from handrail.runtime.plan import Signal
from handrail.testing import ScriptedModel, tool_call

MANAGER = Actor("manager-1", ("manager",))


class Question(BaseModel):
    sku: str


class Quote(BaseModel):
    total: Decimal


def price(sku: str, quantity: Annotated[int, Field(gt=0)] = 1) -> Decimal:
    """What some items cost."""
    return Decimal("2.50") * quantity


def build_quote_workflow(model, *tools, **options):
    options = {"prompt": "Quote {sku}.", "input": Question, "output": Quote, **options}
    return Workflow("quoting", Agent("clerk", tools=tools, model=model, **options))


def list_tool_results(request):
    return [block for block in request.messages[-1].content if isinstance(block, ToolResult)]


def test_agent_calls_a_tool_and_returns_a_typed_answer(engine):
    model = ScriptedModel(tool_call("price", sku="A", quantity=2), {"total": "5.00"})
    run = engine.run(build_quote_workflow(model, price), {"sku": "A"})
    assert run.output == Quote(total=Decimal("5.00"))
    [spec] = model.requests[0].tools
    assert (spec.description, spec.schema["required"]) == ("What some items cost.", ["sku"])
    assert [result.text for result in list_tool_results(model.requests[1])] == ["5.00"]


def test_agent_returns_invalid_calls_and_tool_errors_to_the_model(engine):
    def get_stock(sku: str) -> int:
        raise LookupError(f"no {sku}")

    calls = [
        tool_call("price", sku="A", quantity=0),
        tool_call("price", sku="A", colour="red"),
        ToolCall("", "price", '{"sku": '),
        tool_call("prize"),
        tool_call("get_stock", sku="A"),
    ]
    model = ScriptedModel(calls, {"total": 0})
    assert engine.run(build_quote_workflow(model, price, get_stock), {"sku": "A"}).status == "completed"
    expected = [
        "greater than 0",
        "colour",
        "not valid JSON",
        "The tools are: price, get_stock",
        "LookupError: no A",
    ]
    for result, words in zip(list_tool_results(model.requests[1]), expected, strict=True):
        assert result.error
        assert words in result.text


def test_agent_runs_tool_calls_concurrently_with_distinct_keys(engine):
    together = threading.Barrier(3, timeout=10)

    def wait_at_barrier(number: int, ctx: Context) -> str:
        together.wait()
        return ctx.idempotency_key

    async def run_async() -> str:
        return "async"

    model = ScriptedModel(
        [*(tool_call("wait_at_barrier", number=n) for n in range(3)), tool_call("run_async")], {"total": 0}
    )
    engine.run(build_quote_workflow(model, wait_at_barrier, run_async), {"sku": "A"})
    assert not any(result.error for result in list_tool_results(model.requests[1]))
    assert len({result.text for result in list_tool_results(model.requests[1])}) == 4


def test_agent_reports_a_tool_timeout_to_the_model(local_engine):
    release = threading.Event()

    @step(timeout=0.05)
    def block_until_released() -> bool:
        return release.wait(10)

    model = ScriptedModel(tool_call("block_until_released"), {"total": 0})
    assert (
        local_engine.run(build_quote_workflow(model, block_until_released), {"sku": "A"}).status
        == "completed"
    )
    release.set()
    assert "no result within 0.05 s" in list_tool_results(model.requests[1])[0].text


def test_agent_deduplicates_calls_and_stops_on_repetition(engine):
    charged = []

    def charge(amount: int, currency: str = "EUR") -> str:
        charged.append(amount)
        return "receipt 7"

    same = [tool_call("charge", amount=5), tool_call("charge", currency="EUR", amount="5")]
    model = ScriptedModel(lambda request: same)
    run = engine.run(build_quote_workflow(model, charge), {"sku": "A"})
    assert (run.error.type, run.error.details) == ("AgentStoppedError", {"reason": "repeating"})
    assert charged == [5]
    assert [request.may_call for request in model.requests] == [True, True, True, False]
    assert "receipt 7" in list_tool_results(model.requests[2])[0].text


def test_agent_max_turns_stops_a_repeatable_tool(engine):
    polls = count()

    @tool(repeatable=True)
    def poll() -> int:
        return next(polls)

    model = ScriptedModel(lambda request: tool_call("poll"))
    run = engine.run(build_quote_workflow(model, poll, max_turns=5), {"sku": "A"})
    assert run.error.details == {"reason": "max_turns"}
    assert (len(model.requests), next(polls)) == (5, 4)


def test_agent_resumes_a_turn_without_repeating_calls(engine):
    ran = []

    def first() -> str:
        ran.append("first")
        return "done"

    def second() -> str:
        ran.append("second")
        if ran.count("second") == 1:
            raise NeedsHumanError("the line is down")
        return "done too"

    model = ScriptedModel([tool_call("first"), tool_call("second")], {"total": 1})
    run = engine.run(build_quote_workflow(model, first, second), {"sku": "A"})
    assert run.status == "needs_human"
    [task] = engine.tasks(run_id=run.id)
    assert engine.answer(task.id, Signal("retry", MANAGER)).status == "completed"
    assert (sorted(ran), len(model.requests)) == (["first", "second", "second"], 2)


def test_agent_never_runs_a_truncated_tool_call(local_engine):
    paid = []

    def pay(amount: int) -> None:
        paid.append(amount)

    model = ScriptedModel(
        Reply(calls=(tool_call("pay", amount=1),), stop="cut_off"), tool_call("pay", amount=100), {"total": 0}
    )
    local_engine.run(build_quote_workflow(model, pay), {"sku": "A"})
    assert paid == [100]


def test_agent_accepts_any_flow_as_a_tool(engine):
    def look_up(question: Question) -> int:
        return len(question.sku)

    def compute_double(number: int) -> int:
        return number * 2

    helper = Agent("helper", prompt="Describe {input}", input=str, model=ScriptedModel("a bolt"))
    calls = [tool_call("measure", sku="ABC"), tool_call("price", sku="A"), tool_call("helper", value="A")]
    model = ScriptedModel(calls, {"total": 6})
    workflow = build_quote_workflow(
        model, tool(Chain(look_up, compute_double), name="measure"), price, helper
    )
    assert engine.run(workflow, {"sku": "A"}).status == "completed"
    assert [result.text for result in list_tool_results(model.requests[1])] == ["6", "2.50", "a bolt"]


def test_tool_approval_shows_the_arguments_and_reports_a_rejection(engine):
    refunded = []

    @tool(approval=Approval("sign_off", roles=["manager"]))
    def refund(amount: Decimal, note: str = "none") -> str:
        refunded.append(amount)
        return "sent"

    model = ScriptedModel(
        tool_call("refund", amount="900.10"), tool_call("refund", amount="9.10"), {"total": 0}
    )
    run = engine.run(build_quote_workflow(model, refund), {"sku": "A"})
    [task] = engine.tasks(run_id=run.id)
    assert (run.status, task.data, refunded) == ("waiting", {"amount": "900.10", "note": "none"}, [])
    engine.answer(task.id, Signal("reject", MANAGER, {"comment": "too much"}))
    assert "too much" in list_tool_results(model.requests[1])[0].text
    [task] = engine.tasks(run_id=run.id)
    assert engine.answer(task.id, Signal("approve", MANAGER)).status == "completed"
    assert refunded == [Decimal("9.10")]


def test_tool_keeps_its_retry_policy(local_engine):
    @step(retries=1, backoff=0)
    def fail_first_attempt(a: int, b: int, ctx: Context) -> int:
        if ctx.attempt == 1:
            raise ConnectionError
        return a + b

    model = ScriptedModel(tool_call("fail_first_attempt", a=1, b=2), {"total": 0})
    local_engine.run(build_quote_workflow(model, fail_first_attempt), {"sku": "A"})
    assert list_tool_results(model.requests[1])[0].text == "3"


def test_agent_never_renders_user_or_tool_text_as_a_template(local_engine):
    text = "{sku} {input.__class__} {{sku}} ${x} %s"

    def echo() -> str:
        return text

    model = ScriptedModel(tool_call("echo"), {"total": 0})
    local_engine.run(
        build_quote_workflow(model, echo, prompt='Like {"a": {"b": 1}}, {{sku}} is {sku}'), {"sku": text}
    )
    assert model.requests[1].messages[0].text == 'Like {"a": {"b": 1}}, {sku} is ' + text
    assert list_tool_results(model.requests[1])[0].text == text


def test_agent_compacts_old_results_once(local_engine):
    def read(page: int) -> str:
        return "x" * 5000

    too_long = ModelError("context", "too long")
    model = ScriptedModel(
        tool_call("read", page=1),
        tool_call("read", page=2),
        too_long,
        tool_call("read", page=3),
        {"total": 0},
    )
    assert local_engine.run(build_quote_workflow(model, read), {"sku": "A"}).status == "completed"
    oldest = [len(request.messages[2].text) for request in model.requests[2:]]
    assert oldest[0] == 5000
    assert oldest[1] == oldest[2] < 300


def test_agent_masks_a_private_result_in_the_journal(local_engine):
    class Customer(BaseModel):
        card: Sensitive[str]

    def get_customer() -> Customer:
        return Customer(card="4111-2222")

    model = ScriptedModel(tool_call("get_customer"), tool_call("price", sku="ends in 2222"), {"total": 0})
    run = local_engine.run(build_quote_workflow(model, get_customer, price), {"sku": "A"})
    assert "4111-2222" in list_tool_results(model.requests[1])[0].text
    displayed = [
        serialize_record(local_engine.store, record, data=True) for record in local_engine.journal(run.id)
    ]
    assert "2222" not in str([entry.get("output") for entry in displayed])


@pytest.mark.parametrize(("said", "fetched"), [(0, 1000), (1000, 0)])
def test_agent_journal_size_is_linear_in_turns(local_engine, said, fetched):
    def fetch(page: int) -> str:
        return "x" * fetched

    model = ScriptedModel(
        *(Reply("y" * said, (tool_call("fetch", page=page),)) for page in range(1000)), {"total": 0}
    )
    run = local_engine.run(
        build_quote_workflow(model, fetch, max_turns=1001, budget=Budget(calls=1001)), {"sku": "A"}
    )
    assert run.status == "completed"
    assert len(model.requests[-1].messages) == 2001
    local_engine.store.close()
    assert local_engine.store.path.stat().st_size <= 4_000_000


def test_agent_reports_all_definition_errors():
    def accept_untyped(thing):
        return thing

    with pytest.raises(DefinitionError) as caught:
        build_quote_workflow("gpt", price, price, accept_untyped, Chain(price), prompt="{skus}", max_turns=0)
    for words in (
        'Did you mean "sku"',
        "two tools named",
        'no annotation on "thing"',
        "no name",
        "max_turns",
        'model "gpt"',
    ):
        assert words in str(caught.value)


HOSTILE = {
    "empty": "",
    "not JSON": "{{{ <think> \x00",
    "10 MB": '["\\' * 3_500_000,
    "wrongly typed": '{"total": [true]}',
    "SQL": "'); DROP TABLE journal; --",
}


@pytest.mark.parametrize("kind", HOSTILE)
def test_agent_isolates_malformed_text(local_engine, kind):
    text, model = HOSTILE[kind], ScriptedModel({"total": 1})
    workflow = build_quote_workflow(model, price)
    other = local_engine.run(workflow, {"sku": "A"})
    before = list(local_engine.journal(other.id))

    odd_input = local_engine.run(build_quote_workflow(ScriptedModel({"total": 1})), {"sku": text})
    assert (odd_input.error and odd_input.error.type) == ("BudgetExceededError" if kind == "10 MB" else None)

    model.add(
        Reply(calls=(ToolCall("", "price", text),), output_tokens=1), *[Reply(text, output_tokens=1)] * 3
    )
    odd_replies = local_engine.run(workflow, {"sku": "A"})
    assert odd_replies.error.type == ("BudgetExceededError" if kind == "10 MB" else "RemediesExhaustedError")

    odd_answers = local_engine.run(
        build_quote_workflow(ScriptedModel(Reply(text, output_tokens=1)), attempts=1), {"sku": "A"}
    )
    assert odd_answers.status == "needs_human"
    assert list(local_engine.journal(other.id)) == before


def test_tool_approval_can_depend_on_the_arguments(local_engine):
    def is_large(arguments: dict) -> bool:
        return arguments["quantity"] > 10

    gated = tool(price, approval=Approval("sign_off", roles=["manager"], when=is_large))
    model = ScriptedModel(tool_call("price", sku="A"), tool_call("price", sku="A", quantity=11))
    assert local_engine.run(build_quote_workflow(model, gated), {"sku": "A"}).status == "waiting"
    assert list_tool_results(model.requests[1])[0].text == "2.50"


def test_agent_in_a_loop_gets_a_new_conversation_and_budget_each_round(engine):
    def check_minimum(quote: Quote) -> list[Violation]:
        wrong = Violation(error_code="LOW", field_path="$.total", expected=">= 2", actual=quote.total)
        return [wrong] if quote.total < 2 else []

    model = ScriptedModel(
        tool_call("price", sku="A"), {"total": 1}, tool_call("price", sku="A"), {"total": 2}
    )
    fixer = Agent("fixer", prompt="Fix.", output=Quote, tools=[price], model=model, budget=Budget(calls=2))
    assert engine.run(Workflow("fixing", Loop(check_minimum, fixer)), {"total": 0}).output == Quote(total=2)
    assert [len(request.messages) for request in model.requests] == [1, 3, 1, 3]
    assert list_tool_results(model.requests[3])[0].text == "2.50"
