"""Steps of the `procurement` workflow."""

from decimal import Decimal

from pydantic import BaseModel, Field

from handrail import Context, RateLimit, step

supplier_requests = RateLimit("suppliers", 5, per=1)


class Line(BaseModel):
    sku: str = Field(min_length=1)
    quantity: int = Field(gt=0)
    target_price: Decimal = Field(gt=0)


class Requisition(BaseModel):
    lines: list[Line] = Field(min_length=1)
    suppliers: list[str] = ["acme", "globex", "initech"]
    rounds: int = Field(default=2, ge=1)


class Reply(BaseModel):
    unit_price: Decimal = Field(gt=0)


class Offer(BaseModel):
    sku: str
    supplier: str
    total: Decimal


class Receipt(BaseModel):
    offers: list[Offer]
    total: Decimal
    reference: str


class NoOfferError(Exception):
    """No supplier replied in time."""


@step(retries=2, limits=[supplier_requests])
def request_quote(supplier: str, line: Line, price_to_beat: Decimal | None, ctx: Context) -> str:
    """Log the request in place of sending it. Returns the correlation key that the reply must carry."""
    key = f"{supplier}-{line.sku}"
    ctx.logger.info("Quote %s: %d units, to beat %s", key, line.quantity, price_to_beat)
    return key


@step(once=True)
def pay(offers: list[Offer], ctx: Context) -> Receipt:
    total = sum((offer.total for offer in offers), Decimal())
    return Receipt(offers=offers, total=total, reference=ctx.idempotency_key)
