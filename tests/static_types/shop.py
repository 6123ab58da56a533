"""Typed steps and workflows that the checked programs share."""

from dataclasses import dataclass

from handrail import Chain, Context, Workflow, step


@dataclass
class Order:
    sku: str
    quantity: int


@dataclass
class Quote:
    total: int


@dataclass
class Receipt:
    number: str


def get_quote(order: Order) -> Quote:
    return Quote(order.quantity * 5)


async def pay(quote: Quote, ctx: Context[Order]) -> Receipt:
    return Receipt(f"{ctx.input.sku}-{quote.total}")


@step(retries=2)
def price_order(order: Order) -> Quote:
    return get_quote(order)


@step
async def pay_quote(quote: Quote) -> Receipt:
    return Receipt(str(quote.total))


checkout = Workflow("checkout", Chain(get_quote, pay))
