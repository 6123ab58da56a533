"""Embeds text for patterns at run time. Paid calls are paced, charged to the budget and journaled."""

from collections.abc import Callable, Sequence

from handrail.models.embedders import (
    TIMEOUT_SECONDS,
    Batch,
    Embedder,
    EmbedderError,
    EmbedderThrottledError,
    Vector,
)
from handrail.runtime.budgets import accounting, pricing, reservations
from handrail.runtime.budgets.ledger import Amount
from handrail.runtime.frame import Frame
from handrail.runtime.playback import admit_paid_call
from handrail.runtime.throttling import Throttle
from handrail.serialization.contracts import Payload

_BACKOFF_SECONDS = 0.5


def embed(frame: Frame, embedder: Embedder, texts: Sequence[str], throttle_timeout: float) -> list[Vector]:
    """Return a unit vector for each of `texts`. Raises BudgetExceededError, EmbedderError or Deferred."""
    throttle = Throttle(frame, "embedding:throttle", _BACKOFF_SECONDS, throttle_timeout)

    def call_when_admitted(bound: int, call: Callable[[], Batch]) -> Batch:
        while True:
            if throttle.try_admit(embedder.name):
                try:
                    price = pricing.get_pricing(frame, embedder.name)
                    with admit_paid_call(frame, embedder.name, bound, price(bound, 0) if price else None):
                        return _meter_call(frame, embedder, bound, call)
                except EmbedderThrottledError as error:
                    throttle.record_throttled(embedder.name, error.retry_after, str(error))
            if not throttle.wait():
                raise EmbedderError(throttle.timeout_message)

    return embedder.embed(texts, call_when_admitted if embedder.paid else None)


def _meter_call(frame: Frame, embedder: Embedder, bound: int, call: Callable[[], Batch]) -> Batch:
    price, tokens, is_throttled = pricing.get_pricing(frame, embedder.name), bound, False
    reservation = (
        reservations.reserve(frame, bound, 0, 0, price, TIMEOUT_SECONDS) if frame.node.budgets else None
    )
    try:
        batch = call()
        tokens = batch.tokens or bound
        return batch
    except EmbedderThrottledError:
        tokens, is_throttled = 0, True
        raise
    finally:
        usage = accounting.build_usage(
            embedder.name, tokens, 0, price(tokens, 0) if price else None, is_call=not is_throttled
        )
        if reservation:
            reservation.used = Amount.from_usage(usage)
            reservation.settle()
        frame.save_checkpoint("embedding", Payload.from_value(None), usage.to_info())
