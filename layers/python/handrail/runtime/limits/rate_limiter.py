"""Admits one caller to one rate limit, in FIFO order.

A caller may start when its own amount, and that of every waiter ahead of it, fit the window. Waiters at the
front of the queue compute that time and sleep until then. The others are woken when they reach the front.
"""

from typing import NamedTuple

from handrail import clock
from handrail.runtime.limits.holders import peek_live_waiters, wake_holder
from handrail.runtime.limits.sliding_window import MAX_PENDING_SECONDS, Charge
from handrail.runtime.limits.specs import KeyedLimit
from handrail.runtime.limits.wait_queue import Waiter
from handrail.stores.base import Store

_FRONT_SIZE = 64
_MIN_GAIN_SECONDS = 0.25  # a waiter is not woken to start earlier by less
_MIN_TOLERANCE_SECONDS = 0.005


class Turn(NamedTuple):
    start: float  # only a lower bound, unless `is_at_front`
    amount_ahead: int
    is_at_front: bool


class RateLimiter:
    def __init__(self, store: Store, limit: KeyedLimit, ticket: str, holder: str, amount: int) -> None:
        self.store, self.limit = store, limit
        self.window, self._queue = limit.get_window(store), limit.get_queue(store)
        # A request above the limit could never start, so it takes a whole window instead.
        self._waiter = Waiter(ticket, holder, min(amount, limit.limit))
        self.charge: Charge | None = None

    def find_turn(self, now: float) -> Turn:
        """Return when this caller may start. It need not be in the queue."""
        own = self._waiter
        front = peek_live_waiters(self.store, self._queue, _FRONT_SIZE, own.holder)
        amounts = [waiter.amount for waiter in front if waiter.key < own.key and waiter.holder != own.holder]
        *_, start = self.window.iter_start_times([*amounts, own.amount], now)
        return Turn(start, sum(amounts), len(amounts) < _FRONT_SIZE)

    def enqueue(self, due: float | None) -> None:
        self._queue.put(self._waiter._replace(due=due))

    def dequeue(self) -> None:
        self._queue.remove(self._waiter)
        self._wake_waiters()

    def has_earlier_turn(self, expected: Turn) -> bool:
        turn = self.find_turn(clock.now())
        return turn.is_at_front and (
            not expected.is_at_front or turn.start + _MIN_GAIN_SECONDS < expected.start
        )

    def try_charge(self, turn: Turn, not_before: float, *, reports_sending: bool) -> bool:
        # A long window outlasts any delay in sending, so its charge needs a second write only if it was late.
        is_pending = reports_sending and self.window.per < 2 * MAX_PENDING_SECONDS
        self.charge = self.window.try_charge(
            Charge(not_before, self._waiter.amount, is_pending), turn.amount_ahead
        )
        return self.charge is not None

    def is_late(self, start: float) -> bool:
        """Return whether `start` leaves too little of the window's margin for the way to the server."""
        assert self.charge
        return start - self.charge.time > max(self.window.margin_seconds / 3, _MIN_TOLERANCE_SECONDS)

    def postpone_charge(self, not_before: float) -> None:
        assert self.charge
        self.charge = self.window.postpone_charge(self.charge, not_before)

    def confirm_charge(self, sent_at: float) -> None:
        """Start the charge's window at `sent_at`."""
        if self.charge and (self.charge.is_pending or self.is_late(sent_at)):
            confirmed = Charge(round(sent_at, 4), self.charge.amount)
            self.window.replace_charge(self.charge, confirmed)
            self.charge = confirmed

    def settle(self, used: int) -> None:
        """Replace the charge, if there is one, with `used`."""
        charge, self.charge = self.charge, None
        if charge and used != charge.amount:
            self.window.replace_charge(charge, charge._replace(amount=used))
            self._wake_waiters()

    def _wake_waiters(self) -> None:
        """Wake the waiters that have reached the front, and those whose turn has come earlier."""
        now, is_next = clock.now(), True
        if not (front := peek_live_waiters(self.store, self._queue, _FRONT_SIZE, self._waiter.holder)):
            return
        starts = self.window.iter_start_times((waiter.amount for waiter in front), now)
        for waiter, start in zip(front, starts, strict=True):
            must_wake = waiter.due is None or (is_next and start + _MIN_GAIN_SECONDS < waiter.due)
            if must_wake and self._queue.try_put(waiter._replace(due=start)):
                wake_holder(self.store, waiter.holder)
            # Those behind the first that must still wait are left to it: it wakes them when it starts.
            is_next = start <= now
