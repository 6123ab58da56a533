"""Sends one request to a model, within its budget reservation and its limits, and records the response."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from handrail import clock
from handrail.errors import BudgetExceededError
from handrail.journal.header import RecordedUsage
from handrail.journal.info import ModelCallInfo
from handrail.models.attachments import bound_input_tokens, list_binary_blocks, replace_unsupported_files
from handrail.models.base import (
    NO_CACHE_USAGE,
    CacheUsage,
    Model,
    ModelError,
    Request,
    SendPermit,
    StreamRejectedError,
)
from handrail.models.circuit_breaker import get_breaker
from handrail.models.prices import Pricing
from handrail.models.registry import find_model, resolve_model_name
from handrail.models.remedies import TRANSIENT_FAULTS
from handrail.runtime.budgets import accounting, accounts, pricing, reservations, time_limits
from handrail.runtime.budgets.ledger import Amount
from handrail.runtime.frame import Frame
from handrail.runtime.limits.acquisition import Acquisition
from handrail.runtime.model_records import (
    STREAM_REJECTED,
    AttemptCheckpoints,
    compute_request_digest,
    extract_prompts,
    is_throttled_response,
    serialize_reply,
)
from handrail.runtime.model_settings import ModelSettings
from handrail.runtime.playback import admit_paid_call
from handrail.runtime.streams.live_text import LiveText
from handrail.runtime.timeouts import Abandoned

MIN_OUTPUT_TOKENS = 16  # a smaller cap could only produce a truncated reply
_TURN_OVERHEAD_TOKENS = 64  # what a chat template may put around a tool call and its result


@dataclass(frozen=True)
class TokenCount:
    """A model's token count for the first `messages` of a conversation. It tightens the next bound."""

    model: str
    messages: int
    tokens: int


def _has_declared_limit(frame: Frame) -> bool:
    """Whether the workflow declares a limit on tokens or dollars around this node."""
    declared = (limits for _, limits in frame.node.budgets if limits is not accounts.DEFAULT)
    return any(limits.tokens is not None or limits.dollars is not None for limits in declared)


@dataclass
class RequestSender:
    """Sends the requests of one model call. `counted` describes a prefix of `first_request`."""

    frame: Frame
    settings: ModelSettings
    checkpoints: AttemptCheckpoints
    first_request: Request
    counted: TokenCount | None
    streams_text: bool

    def send_request(self, index: int, request: Request, min_output_tokens: int) -> dict[str, Any]:
        """Make one call and checkpoint it. If the server refuses to stream it, make a buffered one too."""
        if self.streams_text and not self.checkpoints.has_stream_rejection:
            recorded = self._send_once(index, request, min_output_tokens, is_streamed=True)
            if STREAM_REJECTED not in recorded:
                return recorded
        return self._send_once(index, request, min_output_tokens, is_streamed=False)

    def _send_once(
        self, index: int, request: Request, min_output_tokens: int, *, is_streamed: bool
    ) -> dict[str, Any]:
        frame, model_or_name = self.frame, self.settings.models[index]
        if frame.ends_with_answer:
            frame.commit_checkpoints()  # that of an answer which was then rejected
        model, digest = find_model(model_or_name), compute_request_digest(request)
        name, breaker = resolve_model_name(model_or_name) or model.name, get_breaker(model)
        time_limits.check_time(frame)
        price, timeout = pricing.get_pricing(frame, name), clock.to_seconds(self.settings.timeout)
        # Any option for the cache may select a longer retention, whose writes cost more.
        long_retention = any(
            "cache" in key and not isinstance(value, bool) for key, value in request.settings.items()
        )
        max_price = price and partial(price.compute_max_cost, long_retention=long_retention)
        reasoning = model.estimate_reasoning_tokens(request)
        min_output_tokens = max(min_output_tokens, reasoning.minimum + MIN_OUTPUT_TOKENS)
        request, bound, reservation = self._reserve(
            model, name, request, min_output_tokens, request.max_tokens + reasoning.allowance, max_price
        )
        admission = ExitStack()
        try:
            if frame.closed:
                raise Abandoned
            max_cost = max_price(bound, reservation.output_tokens) if max_price else None
            admission.enter_context(admit_paid_call(frame, name, bound + reservation.output_tokens, max_cost))
            limits = self._acquire_limits(model, bound + reservation.output_tokens)
        except BaseException:
            admission.close()
            reservation.settle()
            raise
        permit, delay = None, 0.0
        if limits and model.reports_sending:
            permit = SendPermit(limits.start_time, lambda sent_at: limits.report_sent(sent_at))
            delay = max(permit.not_before - clock.now(), 0)
        timeout = max(
            min(timeout + delay, frame.seconds_left, time_limits.get_remaining_seconds(frame)), 0.01
        )
        live_text = LiveText(frame) if self.streams_text else None
        # A function, unlike a bound method, survives `copy.deepcopy` and `dataclasses.asdict` of the request.
        on_text = (
            (lambda fragment: live_text.append_fragment(fragment)) if live_text and is_streamed else None
        )
        request = replace(
            request, max_tokens=reservation.output_tokens, timeout=timeout, on_text=on_text, permit=permit
        )
        used, started, settle_now = (bound, reservation.output_tokens), time.monotonic() + delay, True
        cache: CacheUsage | None = None  # known only from a reply's counts
        is_attempt, usage = True, None

        def build_usage() -> RecordedUsage:
            cost = (
                (max_price(*used) if cache is None else price(*used, cache)) if price and max_price else None
            )
            return accounting.build_usage(
                name, *used, cost, cache or NO_CACHE_USAGE, is_call=is_attempt or any(used)
            )

        try:
            try:
                reply = model.complete(request)
            except ModelError as error:
                used, info = used if error.billed else (0, 0), ModelCallInfo(fault=str(error.fault))
                recorded: dict[str, Any] = {"error": [error.fault, str(error), error.retry_after]}
                if is_streamed and isinstance(error, StreamRejectedError):
                    recorded[STREAM_REJECTED] = True
            else:
                if reply.input_tokens is not None and reply.output_tokens is not None:
                    used, cache = (reply.input_tokens, reply.output_tokens), reply.cache
                stop_reason = "tool_calls" if reply.calls and reply.stop == "end" else reply.stop
                info = ModelCallInfo(stop_reason=stop_reason)
                recorded = serialize_reply(reply, request)
                if live_text:
                    recorded |= live_text.build_checkpoint_fields(reply, is_private=self.checkpoints.private)
            if live_text:
                info = info.merge(live_text.build_checkpoint_info())
            if is_attempt := not (is_throttled_response(recorded) or STREAM_REJECTED in recorded):
                breaker.record_call(failed=info.fault in TRANSIENT_FAULTS)
            recorded.update({"model": name, "fallback": index} if index else {"model": name})
            recorded.update(extract_prompts(request), request=digest)
            duration_ms = round(max(time.monotonic() - started, 0) * 1000)
            timing = ModelCallInfo(duration_ms=duration_ms, reservation_key=reservation.key)
            is_last = frame.ends_with_answer and info.stop_reason == "end"
            usage = build_usage()
            self.checkpoints.save(
                recorded,
                info.stored | usage.to_info() | timing.stored,
                is_attempt=is_attempt,
                is_last=is_last,
            )
            settle_now = info.stop_reason != "tool_calls" and not is_last
        finally:
            if live_text:
                live_text.close()
            admission.close()
            if limits:
                limits.release(sum(used))
            reservation.used = reservation.used.add(Amount.from_usage(usage or build_usage()))
            if settle_now:
                reservation.settle()
            else:  # the next reservation settles it, from the journal if need be
                reservation.extend_to_next_turn(frame)
        if "error" in recorded:
            if live_text and live_text.is_aborted:  # so that no remedy or fallback follows
                raise ModelError(*recorded["error"][:2])
            time_limits.check_time(frame)
        return recorded

    def _acquire_limits(self, model: Model, max_tokens: int) -> Acquisition | None:
        if not self.settings.limits:
            return None
        call_key = f"{self.checkpoints.key}:{self.checkpoints.count}"
        limits = Acquisition(
            self.frame, self.settings.limits, call_key, max_tokens, reports_sending=model.reports_sending
        )
        limits.acquire()
        if self.frame.closed:  # the step timed out while it waited
            limits.release()
            raise Abandoned
        return limits

    def _reserve(
        self,
        model: Model,
        name: str,
        request: Request,
        min_output_tokens: int,
        max_output_tokens: int,
        price: Pricing | None,
    ) -> tuple[Request, int, reservations.Reservation]:
        """Return the request as it is sent, the input tokens that are reserved, and the reservation."""
        counted = self.counted
        if not (counted and counted.model == name and request is self.first_request and request.may_call):
            counted = None
        request = replace_unsupported_files(model, request)
        new_messages = request.messages[counted.messages if counted else 0 :]
        has_files = bool(list_binary_blocks(new_messages))
        exact = model.count_input_tokens(request) if has_files else None
        needs_file_bound = has_files and exact is None
        if exact is not None:
            bound = exact
        elif needs_file_bound:
            # Many context windows exceed the default budget, which would then refuse every document.
            content_limit = None if _has_declared_limit(self.frame) else accounts.DEFAULT_TOKENS
            bound = bound_input_tokens(
                model, request, self.settings.context_window, content_limit=content_limit
            )
        elif counted:
            bound = (
                counted.tokens
                + _TURN_OVERHEAD_TOKENS
                + sum(message.max_token_count for message in new_messages)
            )
        else:
            bound = model.estimate_max_input_tokens(request)

        def reserve_tokens(input_tokens: int) -> tuple[Request, int, reservations.Reservation]:
            timeout = clock.to_seconds(self.settings.timeout)
            reservation = reservations.reserve(
                self.frame,
                input_tokens,
                min(min_output_tokens, max_output_tokens),
                max_output_tokens,
                price,
                timeout,
            )
            return request, input_tokens, reservation

        try:
            return reserve_tokens(bound)
        except BudgetExceededError as error:
            if needs_file_bound and error.details.get("measure") != "calls":
                suggestion = (
                    f'"{name}" does not count the tokens of files, so their upper bound of {bound:,} must '
                    "fit. If its context window is smaller, pass context_window=."
                )
                raise BudgetExceededError(f"{error} {suggestion}", **error.details) from None
            if has_files or (exact := model.count_input_tokens(request)) is None:
                raise
            return reserve_tokens(exact)
