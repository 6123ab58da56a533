"""The request rate that all workers keep to after a provider has throttled one of them.

A throttled call starts an *epoch*: a pause, then a schedule of evenly spaced slots whose rate rises until the
next throttled call. Only the first such call of an epoch changes the rate. On DynamoDB the pace is replicated
and the schedule is sharded, so that neither is a hot key.
"""

import math
import random
import time
from hashlib import sha256
from typing import NamedTuple

from pydantic_core import from_json, to_json

from handrail import clock
from handrail.retry_delays import add_jitter, compute_backoff
from handrail.stores.base import Store

MAX_PAUSE_SECONDS = 300.0
MAX_SLOT_AGE_SECONDS = 5.0  # lanes that continue later than this, such as after a restart, are spaced anew
_EXPIRY_SECONDS = 600.0  # pacing ends this long after the last pause
_UNPACED_CACHE_SECONDS = 1.0
_INITIAL_RATE, _MIN_RATE, _MAX_RATE = 4.0, 1 / 60, 10_000.0  # in calls per second
_MIN_DECREASE_FACTOR, _MAX_DECREASE_FACTOR = 0.3, 0.85
# The terms of the logarithm of the rate's growth within an epoch.
_SLOW_START_GROWTH_PER_CALL, _GROWTH_PER_CALL = 0.05, 0.0005
_CUBIC_GROWTH_CALLS = 800  # past about this many calls the limit has evidently risen, so growth accelerates
_GROWTH_PER_SECOND = math.log(2) / 180
_MIN_PAUSE_SLOTS = 4
_REPLICA_COUNT = 4
_RATE_PER_SHARD, _MAX_SHARD_COUNT = 20, 64

_unpaced_until: dict[tuple[str, str], float] = {}  # by store address and namespace, in monotonic time


class Pace(NamedTuple):
    """One epoch. Stored by field order."""

    epoch: float  # the time of the throttled call that started it
    paused_until: float
    rate: float  # of its first slot
    is_slow_start: bool = True  # no limit has been measured yet
    outage_count: int = 0  # consecutive epochs whose first call was throttled
    outage_since: float | None = None

    def compute_rate(self, index: int, slot_time: float) -> float:
        """Return the calls per second at slot number `index`."""
        growth = (
            index * (_SLOW_START_GROWTH_PER_CALL if self.is_slow_start else _GROWTH_PER_CALL)
            + (index / _CUBIC_GROWTH_CALLS) ** 3
            + (slot_time - self.paused_until) * _GROWTH_PER_SECOND
        )
        return self.rate * math.exp(min(growth, math.log(_MAX_RATE / self.rate)))


class Slot(NamedTuple):
    """The time at which one call may start. Stored by field order."""

    epoch: float
    time: float
    number: int  # about how many calls precede it in its epoch
    is_first: bool = True  # in its shard, since the pause or since the schedule was last idle


class Pacer:
    """The pace of the model or embedder `name`, shared through `store`."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._namespace = store, f"pace/{sha256(name.encode()).hexdigest()[:16]}"
        self._replica_count = 1 if store.has_process_locks else _REPLICA_COUNT

    def load_pace(self) -> Pace | None:
        """Return the current epoch, or None if calls are not paced. A process rechecks None once a second."""
        cache_key = self._store.address, self._namespace
        if time.monotonic() < _unpaced_until.get(cache_key, 0):
            return None
        document = self._store.get_document(
            f"{self._namespace}/{random.randrange(self._replica_count)}", "pace"
        )
        if not (pace := _parse_pace(document.data if document else None)):
            _unpaced_until[cache_key] = time.monotonic() + _UNPACED_CACHE_SECONDS
        return pace

    def reserve_slot(self, pace: Pace, *, only_if_due: bool = False) -> Slot:
        """Return the next slot. With `only_if_due`, one in the future is not reserved."""
        shard_count = (
            1
            if self._store.has_process_locks
            else min(math.ceil(pace.rate / _RATE_PER_SHARD), _MAX_SHARD_COUNT)
        )
        slot = Slot(pace.epoch, 0, 0)

        def take_slot(data: bytes | None) -> bytes | None:
            nonlocal slot
            following = Slot(*from_json(data)) if data else None
            if not following or following.epoch < pace.epoch:
                following = Slot(pace.epoch, pace.paused_until, 0)
            now = clock.now()
            is_first = following.is_first or following.time + MAX_SLOT_AGE_SECONDS < now
            slot = following._replace(time=max(following.time, now), is_first=is_first)
            if only_if_due and slot.time > now:
                return data
            interval = shard_count / pace.compute_rate(slot.number, slot.time)
            return to_json(Slot(slot.epoch, slot.time + interval, slot.number + shard_count, is_first=False))

        self._store.update_document(f"{self._namespace}/{random.randrange(shard_count)}", "slot", take_slot)
        return slot

    def slow_down(self, slot: Slot | None, retry_after: float | None, backoff: float) -> None:
        """Start a new epoch after a call in `slot` was throttled, unless another call already has."""
        started: Pace | None = None

        def start_epoch(data: bytes | None) -> bytes | None:
            nonlocal started
            pace, started = _parse_pace(data), None
            if pace and not (slot and slot.epoch == pace.epoch):
                return data
            started = _compute_next_pace(pace, slot, retry_after, backoff)
            return to_json(started)

        data = self._store.update_document(f"{self._namespace}/0", "pace", start_epoch)
        _unpaced_until.pop((self._store.address, self._namespace), None)
        assert data
        # One more replica is repaired in any case, since the writer of this epoch may have died.
        replicas = range(1, self._replica_count)
        for replica in replicas if started or not replicas else [random.choice(replicas)]:
            self._store.update_document(
                f"{self._namespace}/{replica}",
                "pace",
                lambda stored: stored if stored and from_json(stored)[0] >= from_json(data)[0] else data,
            )


def _parse_pace(data: bytes | None) -> Pace | None:
    pace = Pace(*from_json(data)) if data else None
    return pace if pace and clock.now() < pace.paused_until + _EXPIRY_SECONDS else None


def _compute_next_pace(
    pace: Pace | None, slot: Slot | None, retry_after: float | None, backoff: float
) -> Pace:
    now = clock.now()
    if not pace or not slot:
        following = Pace(now, now, _INITIAL_RATE)
    elif slot.is_first:  # a refusal straight after a pause says nothing about the rate
        following = pace._replace(
            epoch=now, outage_count=pace.outage_count + 1, outage_since=pace.outage_since or pace.epoch
        )
    else:
        # The quota was exhausted at both ends of the epoch, so the calls between them measure it.
        throttled_rate = pace.compute_rate(slot.number, slot.time)
        measured_rate = slot.number / max(now - pace.epoch, 0.001)
        factor = min(max(measured_rate / throttled_rate, _MIN_DECREASE_FACTOR), _MAX_DECREASE_FACTOR)
        following = Pace(now, now, max(throttled_rate * factor, _MIN_RATE), is_slow_start=False)
    if not following.is_slow_start:  # at a low rate, a short pause would free no quota
        backoff = max(backoff, _MIN_PAUSE_SLOTS / following.rate)
    pause = add_jitter(compute_backoff(backoff, following.outage_count, MAX_PAUSE_SECONDS))
    return following._replace(paused_until=now + min(max(pause, retry_after or 0), MAX_PAUSE_SECONDS))
