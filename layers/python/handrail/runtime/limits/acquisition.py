"""Acquires all the limits of a step or a model call, or defers its lane until it is its turn."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from handrail import clock
from handrail.errors import StoreError
from handrail.journal.records import SHORT_WAIT_SECONDS
from handrail.runtime import deferral
from handrail.runtime.backoff import BACKOFF_HANDLER, sleep_in_step
from handrail.runtime.frame import STEP_LOGGER, Frame
from handrail.runtime.limits.concurrency_limiter import ConcurrencyLimiter
from handrail.runtime.limits.holders import LEASE_SCOPE, block_until_ready, format_step_holder, watch_holder
from handrail.runtime.limits.keys import compute_run_key_digest
from handrail.runtime.limits.rate_limiter import RateLimiter, Turn
from handrail.runtime.limits.specs import KeyedLimit, LimitSpec, describe_limit
from handrail.serialization.contracts import Payload

# A waiter is woken when its turn comes. It also checks after these delays, in case the waker has died.
_LOCAL_RECHECK_SECONDS = (1.0, SHORT_WAIT_SECONDS / 2)  # the minimum and the maximum
_AWS_RECHECK_SECONDS = (30.0, 900.0)
_MAX_BLOCKING_SECONDS = 5.0
_MIN_CHECK_SECONDS = 0.25  # behind the front of a queue, where a waiter's start is only a lower bound
_EARLY_WAKE_FRACTION = 0.9  # of the lookahead, so that the turn is within it
_MAX_POSTPONEMENTS, _MAX_LEAD_SECONDS = 3, 1.0


class Acquisition:
    """One caller's claim on `limits`.

    Args:
        frame: The frame of the step.
        limits: The limits to acquire.
        call_key: Identifies the call within the step. A call that is deferred keeps its ticket.
        tokens: The upper bound of the tokens that the call uses.
        reports_sending: Whether the caller waits for `start_time` itself, and calls `report_sent`. If so,
            it is counted from its admission until one window after that. Otherwise its window begins at once.
    """

    def __init__(
        self,
        frame: Frame,
        limits: Sequence[LimitSpec],
        call_key: str,
        tokens: int = 0,
        *,
        reports_sending: bool = False,
    ) -> None:
        self._frame, self._store = frame, frame.lane.store
        self._reports_sending = reports_sending
        self._sent_at: float | None = None
        self._holder, self._checkpoint_key = format_step_holder(frame.lane), f"!ticket:{call_key}"
        checkpoint = frame.load_checkpoint(self._checkpoint_key)
        self._arrived_at: float = checkpoint.decode() if checkpoint else clock.now()
        self._has_waited, self._has_lease = checkpoint is not None, False
        self._is_in_rate_queues = self._has_waited
        ticket, store = f"{self._arrived_at:.6f}", self._store
        self._rates: list[RateLimiter] = []
        self._permits: list[ConcurrencyLimiter] = []
        for limit in _resolve_limits(frame, limits) if store.enforces_limits else ():
            limit.register(store)
            if limit.kind == "concurrency":
                self._permits.append(ConcurrencyLimiter(store, limit, ticket, self._holder))
            else:
                amount = tokens if limit.kind == "tokens" else 1
                self._rates.append(RateLimiter(store, limit, ticket, self._holder, amount))

    def acquire(self) -> None:
        """Return once the caller may start, or raise Deferred. After a return, `release` must follow."""
        if self._permits and self._store.has_process_locks:
            self._has_lease = self._store.acquire_lease(LEASE_SCOPE, self._holder, float("inf"))
        try:
            while not self._try_acquire():
                pass
        except BaseException:
            self._release_lease()
            raise

    @property
    def start_time(self) -> float:
        """The time for which the call is charged."""
        return max((rate.charge.time for rate in self._rates if rate.charge), default=0)

    def report_sent(self, sent_at: float) -> None:
        """Record that the request was written to its connection at `sent_at`."""
        self._sent_at = sent_at
        with suppress(StoreError):  # `release` tries again
            for rate in self._rates:
                rate.confirm_charge(sent_at)

    def release(self, tokens_used: int = 0) -> None:
        """Release the permits, and replace the bound on the call's tokens with `tokens_used`."""
        try:
            for permit in self._permits:
                permit.release()
            for rate in self._rates:
                if self._reports_sending:  # a request that failed may have been sent in part
                    rate.confirm_charge(self._sent_at or clock.now())
                if rate.limit.kind == "tokens":
                    rate.settle(tokens_used)
        except StoreError as error:  # the call's result must still be recorded; a waiter reclaims the permit
            STEP_LOGGER.warning('run "%s" could not release its limits: %s', self._frame.lane.run_id, error)
        finally:
            self._release_lease()

    def _try_acquire(self) -> bool:
        now = clock.now()
        turns = {rate: rate.find_turn(now) for rate in self._rates}
        start = max((turn.start for turn in turns.values()), default=now)
        if start > now + self._get_lookahead_seconds() or not all(
            turn.is_at_front for turn in turns.values()
        ):
            self._wait_for_rates(turns)
            return False
        self._acquire_permits()
        if self._has_waited:
            self._check_lane_unchanged()
        if not all(
            rate.try_charge(turn, start, reports_sending=self._reports_sending)
            for rate, turn in turns.items()
        ):
            for rate in self._rates:
                rate.settle(0)
            self._has_waited = True
            return False
        self._leave_rate_queues()
        if self._rates and not self._reports_sending:
            self._wait_for_charged_time()
        return True

    def _get_lookahead_seconds(self) -> float:
        return min((rate.window.lookahead_seconds for rate in self._rates), default=0)

    def _wait_for_charged_time(self) -> None:
        """Return at the time for which the call is charged, with no store request after it.

        A call that starts later than its charge would reach its server together with the next window's. So a
        charge that its own commits have overrun is moved ahead, by twice the time that they took.
        """
        for remaining_count in reversed(range(_MAX_POSTPONEMENTS + 1)):
            if (seconds := self.start_time - clock.now()) > 0:
                sleep_in_step(seconds)
            now = clock.now()
            late = [rate for rate in self._rates if rate.is_late(now)]
            if not late or not remaining_count:
                return
            charged_at = min(rate.charge.time for rate in late if rate.charge)
            lead_seconds = min(2 * (now - charged_at), _MAX_LEAD_SECONDS)
            for rate in late:
                rate.postpone_charge(now + lead_seconds)

    def _wait_for_rates(self, turns: dict[RateLimiter, Turn]) -> None:
        self._release_permits(self._permits)
        slowest = max(turns, key=lambda rate: (not turns[rate].is_at_front, turns[rate].start))
        turn = turns[slowest]
        until = start = max(turn.start for turn in turns.values())
        if not turn.is_at_front:
            until = max(until, self._get_recheck_time(is_monitor=False))
        for rate, own_turn in turns.items():
            # Keep the turn in another limit only if that does not hold up its queue for long.
            if rate is slowest or until - own_turn.start <= (rate.limit.per or 0):
                rate.enqueue(until if own_turn.is_at_front else None)
            elif self._is_in_rate_queues:
                rate.dequeue()
        self._has_waited = self._is_in_rate_queues = True
        lead_seconds = self._get_lookahead_seconds() * _EARLY_WAKE_FRACTION
        check_time = max(start - lead_seconds, clock.now() + (0 if turn.is_at_front else _MIN_CHECK_SECONDS))
        if check_time < self._get_blocking_deadline():
            with watch_holder(self._store, self._holder) as woken:
                woken.wait(min(max(check_time - clock.now(), 0), _LOCAL_RECHECK_SECONDS[0]))
        else:
            until = check_time if turn.is_at_front else until
            self._defer(until, slowest.limit, partial(slowest.has_earlier_turn, turn))

    def _acquire_permits(self) -> None:
        for index, permit in enumerate(self._permits):
            while not permit.try_acquire():
                self._release_permits(self._permits[index + 1 :])
                self._leave_rate_queues()
                self._has_waited = True
                seconds = min(self._get_blocking_deadline() - clock.now(), _LOCAL_RECHECK_SECONDS[0])
                if seconds <= 0 or not self._has_lease:
                    until = self._get_recheck_time(is_monitor=permit.is_monitor)
                    self._defer(until, permit.limit, permit.has_permit)
                elif block_until_ready(self._store, self._holder, permit.has_permit, seconds):
                    break

    def _get_blocking_deadline(self) -> float:
        """Return until when to wait without journal records: only if a deferral would block too."""
        if not self._store.has_process_locks or BACKOFF_HANDLER.get():
            return 0
        return self._arrived_at + min(
            _MAX_BLOCKING_SECONDS, (self._frame.deadline - self._frame.started) / 10
        )

    def _check_lane_unchanged(self) -> None:
        """Defer if the lane was paused or cancelled meanwhile. Committing the deferral applies that."""
        lane = self._frame.lane
        head = self._store.get_head(lane.run_id, lane.name)
        if head and head.seq > lane.seq:
            self._release_permits(self._permits)
            raise deferral.Deferred(clock.now(), "limits", checkpoint=self._build_checkpoint())

    def _release_permits(self, permits: Sequence[ConcurrencyLimiter]) -> None:
        for permit in permits if self._has_waited else ():
            permit.dequeue()
            permit.release()

    def _leave_rate_queues(self) -> None:
        for rate in self._rates if self._is_in_rate_queues else ():
            rate.dequeue()
        self._is_in_rate_queues = False

    def _defer(self, until: float, limit: KeyedLimit, is_ready: Callable[[], bool]) -> None:
        try:
            deferral.defer_until(self._frame, until, limit.description, checkpoint=self._build_checkpoint())
        except deferral.Deferred as deferred:
            deferred.is_ready = is_ready
            raise

    def _build_checkpoint(self) -> tuple[str, Payload]:
        return self._checkpoint_key, Payload.from_value(self._arrived_at)

    def _get_recheck_time(self, *, is_monitor: bool) -> float:
        """Return a time that doubles the wait so far, so that a long wait writes few records."""
        minimum, maximum = _LOCAL_RECHECK_SECONDS if self._store.has_process_locks else _AWS_RECHECK_SECONDS
        if not is_monitor:
            minimum = min(minimum * 10, maximum)
        now = clock.now()
        return now + min(max(now - self._arrived_at, minimum), maximum)

    def _release_lease(self) -> None:
        if self._has_lease:
            self._has_lease = False
            self._store.release_lease(LEASE_SCOPE, self._holder)


def _resolve_limits(frame: Frame, specs: Sequence[LimitSpec]) -> list[KeyedLimit]:
    """Return the limits in the one order in which every caller acquires them, which rules out deadlock.

    Keyed limits come first, so that a caller does not hold a shared permit while it waits for its own key.
    """
    limits: dict[str, KeyedLimit] = {}
    for spec in sorted(specs, key=lambda spec: spec.limit):
        key = compute_run_key_digest(frame, spec.key, describe_limit(spec.kind, spec.name))
        limit = KeyedLimit(spec.name, spec.kind, key, spec.limit, spec.per)
        limits.setdefault(limit.id, limit)
    return sorted(limits.values(), key=lambda limit: (not limit.key, limit.id))
