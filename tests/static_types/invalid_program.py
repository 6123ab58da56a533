"""Type checkers must report each line marked `rejected`, and no other."""

from shop import Order, Quote, Receipt, checkout, get_quote, pay_quote, price_order

from handrail import Agent, Chain, Context, LocalEngine, Run, Workflow, WorkflowContext, workflow


def use_invalid_workflows(engine: LocalEngine) -> Workflow[Order, Quote]:
    engine.run(checkout, Quote(5))  # rejected
    engine.run(Workflow("w", Chain(price_order, pay_quote)), "tea")  # rejected
    engine.run(get_quote, Order("tea", 2))  # rejected
    Workflow("w", get_quote, timeuot=5)  # rejected
    price_order("tea")  # rejected
    return checkout  # rejected


def use_invalid_runs(engine: LocalEngine, ctx: Context[Order], run: Run[Receipt]) -> Run[Quote]:
    print(ctx.input.total)  # rejected
    print(engine.run(checkout, Order("tea", 2)).output.total)  # rejected
    return run  # rejected


@workflow
async def use_invalid_calls(order: Order, ctx: WorkflowContext) -> Quote:
    print((await ctx.call(get_quote, order)).number)  # rejected
    print((await ctx.call(pay_quote, Quote(5))).total)  # rejected
    print((await ctx.wait_for("quote", payload=Quote)).number)  # rejected
    await ctx.call(checkout, order, order)  # rejected
    await ctx.call(checkout, Quote(5))  # rejected
    await ctx.call("get_quote", order)  # rejected
    await ctx.start(checkout, Quote(5))  # rejected
    await ctx.call(Agent("pricer", prompt="Price", input=Order), Quote(5))  # rejected
    Agent("pricer", prompt="Price", max_turn=3)  # rejected
    await ctx.sleep("1 day")  # rejected
    return await ctx.call(checkout, order)  # rejected


def use_invalid_durable_function(engine: LocalEngine) -> None:
    engine.run(use_invalid_calls, Quote(5))  # rejected


async def use_invalid_handles(engine: LocalEngine) -> Quote:
    engine.start(checkout, "tea")  # rejected
    await engine.aio.run(checkout, Quote(5))  # rejected
    await engine.aio.cancel("id", why="late")  # rejected
    print(engine.aio.get("id").status)  # rejected
    return engine.start(checkout, Order("tea", 2)).result()  # rejected
