import asyncio
from datetime import timedelta
from decimal import Decimal

from functions.procurement import Line, NoOfferError, Offer, Receipt, Reply, Requisition, pay, request_quote
from handrail import Approval, WorkflowContext, workflow
from handrail.patterns.wait_for.models import EventTimeoutError

sign_off = Approval("sign_off", roles=["buyer"])


@workflow
async def procurement(requisition: Requisition, ctx: WorkflowContext) -> Receipt:
    async def ask_supplier(supplier: str, line: Line, price_to_beat: Decimal | None) -> Offer | None:
        key = await ctx.call(request_quote, supplier, line, price_to_beat)
        try:
            reply = await ctx.wait_for("reply", payload=Reply, key=key, timeout=timedelta(days=2))
        except EventTimeoutError:
            return None
        return Offer(sku=line.sku, supplier=supplier, total=reply.unit_price * line.quantity)

    async def negotiate(line: Line) -> Offer:
        best = None
        for _ in range(requisition.rounds):
            price = best.total / line.quantity if best else None
            offers = await asyncio.gather(
                *(ask_supplier(name, line, price) for name in requisition.suppliers)
            )
            best = min(filter(None, [best, *offers]), key=lambda offer: offer.total, default=None)
            if best and best.total <= line.target_price * line.quantity:
                break
        if not best:
            raise NoOfferError(f"no supplier quoted for {line.sku}")
        return best

    offers = await asyncio.gather(*map(negotiate, requisition.lines))
    return await ctx.call(pay, await ctx.call(sign_off, offers))
