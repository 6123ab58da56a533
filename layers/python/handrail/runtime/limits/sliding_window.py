"""The usage log of one rate limit and key, and the times at which further requests fit."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from pydantic_core import from_json, to_json

from handrail import clock
from handrail.stores.base import DocumentStore

# A request reaches its server some time after it is sent, so it is counted for a little longer.
_MARGIN_FRACTION, _MAX_MARGIN_SECONDS = 0.06, 1.0
_LOOKAHEAD_FRACTION, _MAX_LOOKAHEAD_SECONDS = 0.4, 0.4
MAX_PENDING_SECONDS = 30.0  # after this, the worker of a pending charge is presumed dead
_BUCKETS_PER_WINDOW = 40  # keeps the log at about 1 KB
_LOG_KEY = "log"


class Charge(NamedTuple):
    """Units that count from `time`. A pending charge is for a request that has not been sent yet."""

    time: float
    amount: int
    is_pending: bool = False

    def get_window_start(self, now: float) -> float:
        """Return the earliest time at which this charge's window can begin."""
        return min(max(self.time, now), self.time + MAX_PENDING_SECONDS) if self.is_pending else self.time


_Log = list[Charge]  # for each bucket: the time of its last charge, and its total


class SlidingWindow(NamedTuple):
    """Allows at most `limit` units in any `per` seconds."""

    store: DocumentStore
    namespace: str
    limit: int
    per: float

    def get_usage(self) -> int:
        return sum(charge.amount for charge in self._load_log(clock.now()))

    def iter_start_times(self, amounts: Iterable[int], now: float) -> Iterator[float]:
        """Yield the time at which each of `amounts` fits, if those before it start as soon as they fit."""
        return self._iter_start_times(self._load_log(now), amounts, now)

    def try_charge(self, charge: Charge, reserved: int) -> Charge | None:
        """Add `charge` at its time or later, and return it as added.

        Returns None instead if its amount, and `reserved` more, do not fit within `lookahead_seconds`.
        """
        added: Charge | None = None

        def add_charge(log: _Log, now: float) -> None:
            nonlocal added
            start = next(self._iter_start_times(log, [reserved + charge.amount], now))
            fits = reserved + charge.amount <= self.limit and start <= now + self.lookahead_seconds
            added = self._append_charge(log, charge, start) if fits else None

        self._update_log(add_charge)
        return added

    def postpone_charge(self, charge: Charge, not_before: float) -> Charge:
        """Move `charge` to the first time from `not_before` on at which it fits."""
        moved = charge

        def move_charge(log: _Log, now: float) -> None:
            nonlocal moved
            self._add_to_bucket(log, charge._replace(amount=-charge.amount))
            start = next(self._iter_start_times(log, [charge.amount], max(now, not_before)))
            moved = self._append_charge(log, charge, start)

        self._update_log(move_charge)
        return moved

    def replace_charge(self, old: Charge, new: Charge) -> None:
        """Count `new` instead of `old`, whether or not it fits."""

        def swap_charges(log: _Log, _now: float) -> None:
            self._add_to_bucket(log, old._replace(amount=-old.amount))
            self._add_to_bucket(log, new)

        self._update_log(swap_charges)

    def delete_if_empty(self) -> bool:
        """Delete the log if all its charges have expired, and return whether it is gone."""

        def drop_if_empty(data: bytes | None) -> bytes | None:
            return data if self._parse_log(data, clock.now()) else None

        return self.store.update_document(self.namespace, _LOG_KEY, drop_if_empty) is None

    @property
    def lookahead_seconds(self) -> float:
        """How long before its start a request may be charged, so that its commits do not delay it."""
        return min(self.per * _LOOKAHEAD_FRACTION, _MAX_LOOKAHEAD_SECONDS)

    @property
    def margin_seconds(self) -> float:
        return min(self.per * _MARGIN_FRACTION, _MAX_MARGIN_SECONDS)

    @property
    def _retention_seconds(self) -> float:
        return self.per + self.margin_seconds

    def _iter_start_times(self, stored: _Log, amounts: Iterable[int], now: float) -> Iterator[float]:
        log, start = deque(sorted((charge.get_window_start(now), charge.amount) for charge in stored)), now
        used = sum(amount for _, amount in log)
        for amount in amounts:
            while log and used + amount > self.limit:
                window_start, expired = log.popleft()
                start, used = max(start, window_start + self._retention_seconds), used - expired
            log.append((start, amount))
            used += amount
            yield start

    def _append_charge(self, log: _Log, charge: Charge, not_before: float) -> Charge:
        """Add `charge` at `not_before` or later, and after every other charge, which keeps the FIFO order."""
        start = max([round(max(charge.time, not_before), 4), *(other.time for other in log)])
        self._add_to_bucket(log, added := charge._replace(time=start))
        return added

    def _add_to_bucket(self, log: _Log, charge: Charge) -> None:
        """Add the amount of `charge`, which may be negative, to its bucket."""
        bucket = self._get_bucket(charge)
        if entry := next((entry for entry in log if self._get_bucket(entry) == bucket), None):
            log.remove(entry)
            charge = charge._replace(time=max(entry.time, charge.time), amount=entry.amount + charge.amount)
        if charge.amount > 0:
            log.append(charge)

    def _get_bucket(self, charge: Charge) -> tuple[float, bool]:
        # Merging delays a charge, and the log of a small limit is short without it.
        is_merged = self.limit > _BUCKETS_PER_WINDOW
        return charge.time * _BUCKETS_PER_WINDOW // self.per if is_merged else charge.time, charge.is_pending

    def _load_log(self, now: float) -> _Log:
        document = self.store.get_document(self.namespace, _LOG_KEY)
        return self._parse_log(document.data if document else None, now)

    def _parse_log(self, data: bytes | None, now: float) -> _Log:
        charges = (Charge(*fields) for fields in from_json(data or b"[]"))
        oldest = now - self._retention_seconds
        return [charge for charge in charges if charge.get_window_start(now) > oldest]

    def _update_log(self, change: Callable[[_Log, float], None]) -> None:
        def apply_change(data: bytes | None) -> bytes | None:
            now = clock.now()
            before = self._parse_log(data, now)
            change(log := before.copy(), now)
            return data if log == before else to_json([each if each.is_pending else each[:2] for each in log])

        self.store.run_batch(
            lambda documents: documents.update_document(self.namespace, _LOG_KEY, apply_change)
        )
