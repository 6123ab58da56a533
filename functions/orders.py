"""Steps of the `orders` workflow."""

from decimal import Decimal
from typing import Literal

from pydantic import BaseModel, Field

from handrail import Context, step

CENT = Decimal("0.01")
VOLUME_DISCOUNT = Decimal("0.06")
COURIER_FEE = Decimal("24.00")
HANDLING_FEE = Decimal("60.00")


class Order(BaseModel):
    sku: str = Field(min_length=1)
    value: Decimal = Field(gt=0, description="The list price of the whole order")
    urgent: bool = False
    category: str = "general"


class Quote(BaseModel):
    sku: str
    goods: Decimal = Field(gt=0)
    fees: Decimal = Field(default=Decimal("0.00"), ge=0)
    carrier: Literal["post", "courier", "freight", "licensed"] = "post"


class Booking(BaseModel):
    reference: str
    sku: str
    total: Decimal
    carrier: str
    approved_by: str | None = None


class Declined(BaseModel):
    sku: str
    reason: str


@step
def price(order: Order) -> Quote:
    return Quote(sku=order.sku, goods=order.value.quantize(CENT))


@step
def send_by_courier(quote: Quote) -> Quote:
    return quote.model_copy(update={"carrier": "courier", "fees": quote.fees + COURIER_FEE})


@step
def send_by_licensed_carrier(quote: Quote) -> Quote:
    return quote.model_copy(update={"carrier": "licensed", "fees": quote.fees + HANDLING_FEE})


@step
def discount(quote: Quote, ctx: Context) -> Quote:
    """Large orders go by freight, unless the goods need a licensed carrier."""
    goods = (quote.goods * (1 - VOLUME_DISCOUNT)).quantize(CENT)
    restricted = ctx.input.category in ("batteries", "chemicals")
    quote = quote.model_copy(update={"goods": goods, "carrier": "freight"})
    return send_by_licensed_carrier(quote) if restricted else quote


def check_edit(quote: Quote, ctx: Context) -> str | None:
    """A manager may change the discount and the fees, but charges no more than the list price and fees."""
    if quote.goods > ctx.input.value:
        return f"goods must not exceed the list price of {ctx.input.value}"
    return f"fees must not exceed {HANDLING_FEE}" if quote.fees > HANDLING_FEE else None


@step
def book(quote: Quote, ctx: Context) -> Booking:
    # The idempotency key is the same on every attempt, so the warehouse can deduplicate retries.
    reference = f"B-{ctx.idempotency_key[:10].upper()}"
    return Booking(reference=reference, sku=quote.sku, total=quote.goods + quote.fees, carrier=quote.carrier)


@step
def note_approver(booking: Booking, ctx: Context) -> Booking:
    return booking.model_copy(update={"approved_by": ctx.approval("sign_off").by})


@step
def decline(quote: Quote, ctx: Context) -> Declined:
    decision = ctx.approval("sign_off")
    return Declined(sku=quote.sku, reason=decision.comment or f"the sign-off was {decision.status}")
