"""Type checkers must report nothing here."""

from typing import Any, Literal, assert_type

from shop import Order, Quote, Receipt, checkout, get_quote, pay, pay_quote, price_order

from handrail import (
    Agent,
    Approval,
    Chain,
    Context,
    Finish,
    LocalEngine,
    Router,
    Run,
    Workflow,
    WorkflowContext,
    workflow,
)
from handrail.definition.flow import FlowLike


def read_input(ctx: Context[Order]) -> Quote:
    assert_type(ctx.input, Order)
    assert_type(ctx.output_of(pay), Receipt)
    return Quote(1)


def make_quote() -> Quote:
    return Quote(1)


def infer_workflows() -> None:
    assert_type(checkout, Workflow[Order, Receipt])
    assert_type(Workflow("w", get_quote), Workflow[Order, Quote])
    assert_type(Workflow("w", pay, timeout=5), Workflow[Quote, Receipt])
    assert_type(Workflow("w", price_order), Workflow[Order, Quote])
    assert_type(Workflow("w", pay_quote), Workflow[Quote, Receipt])
    assert_type(Workflow("w", read_input), Workflow[Any, Quote])
    assert_type(Workflow("w", make_quote), Workflow[Any, Quote])
    assert_type(Workflow("w", checkout), Workflow[Order, Receipt])
    assert_type(Workflow("w", make_quote, input=Order), Workflow[Order, Quote])


def infer_chains() -> None:
    approval = Approval("review", roles=["buyer"])
    assert_type(Chain(price_order, approval, pay_quote), Chain[Order, Receipt])
    assert_type(Chain(Workflow("w", get_quote), Workflow("w", pay)), Chain[Order, Receipt])
    assert_type(Chain(read_input, pay), Chain[Any, Receipt])
    assert_type(Chain(make_quote, pay), Chain[Any, Receipt])
    assert_type(Chain(get_quote, approval), Chain[Order, Any])
    assert_type(Workflow("w", price_order.then(approval).then(pay)), Workflow[Order, Receipt])
    assert_type(Workflow("w", Chain(approval, pay), input=Quote), Workflow[Quote, Receipt])
    Chain(*[price_order, approval], pay)


def infer_runs(engine: LocalEngine) -> None:
    assert_type(engine.run(checkout, Order("tea", 2)), Run[Receipt])
    assert_type(engine.run(checkout, {"sku": "tea", "quantity": 2}).output, Receipt)
    assert_type(engine.run(Workflow("w", make_quote)).output, Quote)


async def infer_handles(engine: LocalEngine) -> None:
    order = Order("tea", 2)
    assert_type(engine.start(checkout, order).result(timeout=5), Receipt)
    assert_type(engine.start("checkout", order).result(), Any)
    assert_type(engine.get_handle("id", checkout).wait(), Run[Receipt])
    assert_type(await engine.aio.run(checkout, order), Run[Receipt])
    assert_type(await (await engine.aio.start(checkout, order)).result(), Receipt)
    assert_type(await engine.aio.legal_events("id", at="a"), list[str])


@workflow
async def buy(order: Order, ctx: WorkflowContext) -> Receipt:
    quote = assert_type(await ctx.call(get_quote, order), Quote)
    assert_type(await ctx.call(price_order, order=order), Quote)
    assert_type(await ctx.call(pay, quote), Receipt)
    assert_type(await ctx.call(pay_quote, quote), Receipt)
    assert_type(await ctx.call(Chain(get_quote, pay), order), Receipt)
    assert_type(await ctx.call(Approval("review", roles=["buyer"]), quote), Any)
    assert_type(await ctx.wait_for("quote", payload=Quote, key=order.sku), Quote)
    assert_type(await ctx.start(checkout, order), str)
    return await ctx.call(checkout, order)


@workflow(max_calls=10)
async def buy_tea(ctx: WorkflowContext) -> Receipt:
    return assert_type(await ctx.call(buy, Order("tea", 2)), Receipt)


def infer_durable_functions(engine: LocalEngine) -> None:
    assert_type(buy, Workflow[Order, Receipt])
    assert_type(engine.run(buy_tea).output, Receipt)


async def infer_agents(ctx: WorkflowContext) -> None:
    pricer = Agent("pricer", prompt="Price {sku}", input=Order, output=Quote, tools=[get_quote], max_turns=3)
    assert_type(Workflow("w", pricer), Workflow[Order, Quote])
    assert_type(await ctx.call(pricer, Order("tea", 2)), Quote)
    assert_type(await ctx.call(Agent("clerk", prompt="Greet", model="openai:gpt"), "Ada"), str)
    assert_type(Agent("clerk", prompt="List", output=list[Quote]), Agent[Any, list[Quote]])
    Agent("clerk", prompt="Choose", input=Order | None, output=Quote | Receipt)
    Agent("clerk", prompt="Choose", output=Literal["yes", "no"])


def is_large(order: Order) -> bool:
    return order.quantity > 10


def infer_routers() -> None:
    assert_type(Router(is_large, {True: buy, False: checkout}), Router[Receipt])
    assert_type(Router("routes.csv", {"a": get_quote, "b": get_quote}, name="tier"), Router[Quote])
    assert_type(Router("routes.csv", {"a": pay, "b": pay}), Router[Receipt])
    Router(is_large, {True: checkout, False: get_quote, None: Finish})


def use_bare_annotations(engine: LocalEngine, ctx: Context) -> Run:
    workflows: list[Workflow] = [checkout, Workflow("w", get_quote)]
    assert_type(ctx.input, Any)
    assert_type(engine.get("id").output, Any)
    return engine.run(workflows[0], 1)


async def ship(quote: Quote, ctx: Context) -> Receipt:
    return Receipt(ctx.run_id)


def count_fields(row: dict[str, Any], ctx: Context) -> int:
    return len(row)


def infer_despite_any() -> None:
    assert_type(Workflow("w", ship), Workflow[Quote, Receipt])
    assert_type(Workflow("w", count_fields), Workflow[dict[str, Any], int])
    assert_type(Workflow("w", Chain(get_quote, ship)), Workflow[Order, Receipt])
    assert_type(Workflow("w", Chain(count_fields, ship)), Workflow[dict[str, Any], Receipt])


def chain_lists(flows: list[FlowLike], flow: FlowLike) -> None:
    Chain(*flows)
    Chain(flow, get_quote, flow)
    Workflow("w", Chain(flow))
    Workflow("w", flow)
    Workflow("w", flow, input=Order | None)
    price_order.then(flow)
    Chain(get_quote, Finish)
