"""Reserves budget for a model call that a step makes with its own client."""

from collections.abc import Iterator
from contextlib import contextmanager

from handrail.models.prices import ModelPrice
from handrail.runtime.budgets import accounting, pricing, reservations
from handrail.runtime.budgets.ledger import Amount
from handrail.runtime.budgets.step_views import ReservedCall, validate_usage
from handrail.runtime.frame import USAGE_CHECKPOINT, Frame
from handrail.runtime.playback import admit_paid_call
from handrail.runtime.timeouts import Abandoned
from handrail.serialization.contracts import Payload


@contextmanager
def reserve_usage(frame: Frame, model: str, input_tokens: int, output_tokens: int) -> Iterator[ReservedCall]:
    validate_usage(input_tokens, output_tokens, None)
    price = pricing.get_pricing(frame, model)
    max_cost = price(input_tokens, output_tokens) if price else None
    with (
        admit_paid_call(frame, model, input_tokens + output_tokens, max_cost),
        _reserve_call(frame, model, input_tokens, output_tokens, price) as call,
    ):
        yield call


@contextmanager
def _reserve_call(
    frame: Frame, model: str, input_tokens: int, output_tokens: int, price: ModelPrice | None
) -> Iterator[ReservedCall]:
    call = ReservedCall(input_tokens, output_tokens)
    reservation = reservations.reserve(
        frame, input_tokens, output_tokens, output_tokens, price, frame.seconds_left, is_in_user_code=True
    )
    if frame.closed:
        reservation.settle()
        raise Abandoned
    try:
        yield call
    finally:
        tokens = call.input_tokens, call.output_tokens
        usage = accounting.build_usage(
            model, *tokens, price(*tokens) if price and call.cost is None else call.cost
        )
        reservation.used = Amount.from_usage(usage)
        reservation.settle()
        frame.save_checkpoint(USAGE_CHECKPOINT, Payload.from_value(None), usage.to_info())
