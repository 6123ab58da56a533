"""Answers the model requests and the tool calls of pure nodes from a recording."""

from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any, NamedTuple, NoReturn

from handrail.engines.evaluation.effect_order import EffectOrder
from handrail.engines.evaluation.interrupts import Aborted, Diverged, UseRecording
from handrail.engines.evaluation.matching import VisitMatcher
from handrail.engines.evaluation.recording import (
    FAILURE_KINDS,
    ForkTurn,
    Recording,
    Response,
    SkippedRunError,
    ToolUse,
    Visit,
    get_node_name,
    list_history_entries,
)
from handrail.engines.evaluation.spending import SpendingLimit
from handrail.engines.evaluation.values import Difference, format_text_change, format_value
from handrail.errors import BudgetExceededError, ContractError, Failure, LimitExceededError, NeedsHumanError
from handrail.journal.info import ModelCallInfo
from handrail.models.answers import UnusableError, get_answer_shape
from handrail.models.base import Model, Request, ToolCall
from handrail.patterns.agent.repeats import compute_call_key, normalize_arguments
from handrail.patterns.record_info import RoutingInfo
from handrail.runtime.budgets.ledger import ANOTHER_TURN
from handrail.runtime.frame import Frame
from handrail.runtime.model_records import (
    compute_request_digest,
    extract_prompts,
    has_sensitive_values,
    parse_recorded_reply,
)
from handrail.runtime.plan import Fork, Plan
from handrail.runtime.playback import Playback, RecordedResult, RecordedToolResult
from handrail.serialization.contracts import Contract, Payload
from handrail.serialization.masking import MASK

MASKED = "masked in the data set"


class RerunOptions(NamedTuple):
    spending: SpendingLimit
    model: str | Model | None = None
    uses_recorded_model: bool = False
    may_list_tools: bool = False  # whether an MCP server is asked for tools that the recording does not list
    digests_masked_requests: bool = False  # whether to set `Visit.masked_request`, instead of comparing it
    checks_order: bool = True  # whether effects in the reverse of their recorded order diverge


def describe_arguments(use: ToolUse, *, reveal: bool = False) -> Any:
    return MASK if use.private and not reveal else use.call.as_object()


class RecordingPlayback(Playback):
    def __init__(self, plan: Plan, recording: Recording, options: RerunOptions) -> None:
        self.matcher = VisitMatcher(plan, recording.visits)
        self.effect_order = EffectOrder(recording.visits if options.checks_order else ())
        self.model, self.uses_recorded_model = options.model, options.uses_recorded_model
        self.fork_turn: ForkTurn | None = None  # set by the scheduler while it updates a fork
        self._recording, self._options = recording, options
        self._used_responses: set[Response] = set()
        self._used_calls: set[ToolUse] = set()
        self._responses: dict[str, deque[Response]] | None = (
            None  # by request digest, or by prompt in format 1
        )
        self._tool_uses: dict[tuple[str, str], dict[str, deque[tuple[Visit, ToolUse]]]] = {}

    def find_visit(self, frame: Frame) -> Visit | None:
        """Return the last visit at the position of `frame`."""
        visits = self.matcher.list_at_position(frame)
        return visits[-1] if visits else None

    def find_result(self, frame: Frame) -> RecordedResult | None:
        if isinstance(frame.node, Fork) and frame.node.update:
            turn = self.fork_turn
            return (
                Visit(frame.lane.name, frame.node.path, frame.get_payload(), info=turn.info) if turn else None
            )
        visit = self.find_visit(frame)
        return visit if visit and visit.kind and visit.kind not in FAILURE_KINDS else None

    def get_info(self, frame: Frame) -> Mapping[str, Any]:
        return visit.info if (visit := self.find_visit(frame)) else {}

    def provides_model(self, frame: Frame) -> bool:
        visit = self.find_visit(frame) if self.uses_recorded_model else None
        return bool(
            self.model
            or (visit and (visit.responses or visit.masked_request is not None or _has_skipped_model(visit)))
        )

    def admit_call(
        self, frame: Frame, model: str, tokens: int, dollars: float | None
    ) -> AbstractContextManager[None]:
        if not self.uses_recorded_model:
            return self._options.spending.reserve_call(frame, model, tokens, dollars)
        if visit := self.matcher.take_visit(
            frame
        ):  # the journal has no embedding, and no direct call's reply
            raise UseRecording(visit)
        raise self._build_interrupt(
            Difference("model", frame.node.path, f'needs a call of "{model}" that was not recorded')
        )

    def take_response(
        self, frame: Frame, candidates: Mapping[int, tuple[str, Request]]
    ) -> tuple[dict[str, Any], Mapping[str, Any]]:
        visit = self.find_visit(frame)
        if visit and visit.masked_request is not None:
            self._use_masked_result(frame, visit, *next(iter(candidates.values())))
        local = [r for r in visit.responses if r not in self._used_responses] if visit else []
        # A node that moved has another position, so its responses are found by their requests.
        others = (self._find_unused_response(request) for _, request in candidates.values())
        for response in filter(None, chain(local[:1], others)):
            stored = response.payload.decode()
            candidate = candidates.get(stored.get("fallback", 0))
            if candidate and not _find_request_change(stored, *candidate):
                self._used_responses.add(response)
                return stored, response.info
        # The recorded run may have made no further call either, because of a budget, a timeout or a cache.
        # The input of a conversation's step is control state, whose record numbers differ in a rerun.
        is_same = (
            visit
            and not local
            and (frame.is_user_facing or self.matcher.has_input(frame.node, visit, frame.get_payload()))
        )
        if (
            visit
            and is_same
            and (visit.kind in FAILURE_KINDS or visit.is_escalated or _has_skipped_model(visit))
        ):
            raise UseRecording(visit)
        if not local:
            raise self._build_interrupt(
                Difference("model", frame.node.path, "makes a model request that was not recorded")
            )
        name, request = next(iter(candidates.values()))
        change = _find_request_change(local[0].payload.decode(), name, request) or ("model", None, None)
        part, *values = change
        if has_sensitive_values(local[0].payload) or has_sensitive_values(frame.get_payload()):
            values = [MASK, MASK]
        raise Diverged(Difference("model", frame.node.path, f"the request differs in its {part}", *values))

    def _use_masked_result(self, frame: Frame, visit: Visit, model: str, request: Request) -> NoReturn:
        """End the node with its recorded output, if its request is the one for which that stands."""
        digest = f"{model}:{compute_request_digest(request)}"
        if visit.is_folded:  # a tool that now has an approval, or another lane, has no recording
            digest += ":" + ",".join(_list_lane_tools(frame))
        if self._options.digests_masked_requests:
            visit.masked_request = digest
        if digest != visit.masked_request:
            raise Diverged(Difference("model", frame.node.path, "the request differs", MASK, MASK))
        if frame.is_user_facing or visit.label in (ANOTHER_TURN, "lanes"):  # what follows reads the reply
            raise Aborted(SkippedRunError(MASKED))
        raise UseRecording(visit)

    def take_tool_result(
        self, frame: Frame, name: str, arguments: Contract[Any], key: str
    ) -> RecordedToolResult | Exception:
        by_key = self._index_tool_uses(get_node_name(frame.node.path), name, arguments)
        visit, candidates = self.find_visit(frame), by_key.get(key, deque())
        while candidates and candidates[0][1] in self._used_calls:
            candidates.popleft()
        unused = (pair for pair in candidates if pair[1] not in self._used_calls)
        first = candidates[0] if candidates else None
        if match := next((pair for pair in unused if pair[0].lane == frame.lane.name), first):
            use = match[1]
            self._used_calls.add(use)
            self.effect_order.add_visit(frame, match[0])
            return RecordedToolResult(use.record["result"], use.record.get("error", False), use.private)
        uses = visit.tool_uses if visit else ()
        unfinished = (use.call for use in uses if "result" not in use.record or use.record.get("skipped"))
        if visit and any(
            call.name == name and _compute_call_key(call, arguments) == key for call in unfinished
        ):
            # The same call ended the step, as with NeedsHumanError.
            if visit.kind in FAILURE_KINDS or visit.is_escalated:
                raise UseRecording(visit)
            if error := _rebuild_turn_error(visit):
                return error
        remaining = [pair for pairs in by_key.values() for pair in pairs if pair[1] not in self._used_calls]
        nearest = next(
            (use for owner, use in remaining if owner is visit), remaining[0][1] if remaining else None
        )
        message = f'calls "{name}" with arguments for which no result was recorded'
        recorded = format_value(describe_arguments(nearest)) if nearest else None
        new = _format_new_arguments(frame, name, arguments, key)
        raise self._build_interrupt(Difference("tool", frame.node.path, message, recorded, new))

    def load_tool_list(self, frame: Frame, key: str) -> Payload | None:
        name = get_node_name(frame.node.path)
        for visit in self._recording.visits:
            if key in visit.tool_lists and get_node_name(visit.path) == name:
                return visit.tool_lists[key]
        if self._options.may_list_tools:
            return None
        message = "uses an MCP server whose tools were not recorded. To allow a connection, give it pure=[]"
        raise self._build_interrupt(Difference("tool", frame.node.path, message))

    def _build_interrupt(self, difference: Difference) -> BaseException:
        return Aborted(SkippedRunError(MASKED)) if self._recording.is_incomplete else Diverged(difference)

    def _find_unused_response(self, request: Request) -> Response | None:
        if self._responses is None:
            self._responses = defaultdict(deque)
            for response in (response for visit in self._recording.visits for response in visit.responses):
                stored = response.payload.decode()
                self._responses[stored.get("request") or stored.get("prompt", "")].append(response)
        for key in (compute_request_digest(request), extract_prompts(request).get("prompt", "")):
            responses = self._responses.get(key)
            while responses and responses[0] in self._used_responses:
                responses.popleft()
            if responses:
                return responses[0]
        return None

    def _index_tool_uses(
        self, agent: str, name: str, arguments: Contract[Any]
    ) -> dict[str, deque[tuple[Visit, ToolUse]]]:
        """Return the executed calls of an agent's tool, by their key under today's `arguments`."""
        if (agent, name) not in self._tool_uses:
            by_key = self._tool_uses[agent, name] = defaultdict(deque)
            for visit in self._recording.visits:
                for use in visit.tool_uses if get_node_name(visit.path) == agent else ():
                    if use.call.name == name and "result" in use.record and not use.record.get("skipped"):
                        by_key[_compute_call_key(use.call, arguments)].append((visit, use))
        return self._tool_uses[agent, name]


def _list_lane_tools(frame: Frame) -> list[str]:
    """Return the names of the tools of the agent at `frame` that run in lanes of their own."""
    fork = frame.plan.nodes.get(f"{frame.node.path.rpartition('/')[0]}/tools")
    return sorted(fork.entries) if isinstance(fork, Fork) else []


def _rebuild_turn_error(visit: Visit) -> Exception | None:
    """Return the error with which a conversation's step failed its turn, after some calls had finished."""
    for entry in list_history_entries(visit.output) if visit.output else ():
        if entry["kind"] == "error":
            failure = Failure(**entry["data"])
            base = BudgetExceededError if BudgetExceededError.__name__ in failure.kinds else NeedsHumanError
            error: Exception = type(failure.type, (base,), {})(failure.message, **failure.details)
            return error
    return None


def _has_skipped_model(visit: Visit) -> bool:
    """Return whether an intent router decided from its cache, or without a model that was unavailable."""
    routing = RoutingInfo.read(visit)
    return routing.tier == "cache" or "model" in routing.skipped_tiers


def _compute_call_key(call: ToolCall, arguments: Contract[Any]) -> str:
    try:
        payload = arguments.serialize(get_answer_shape(arguments).read_arguments(call.arguments))
    except UnusableError, ContractError, LimitExceededError:
        return ""
    return compute_call_key(call.name, normalize_arguments(payload.decode()))


def _format_new_arguments(frame: Frame, name: str, arguments: Contract[Any], key: str) -> str | None:
    """Find the call with `key` in the reply that the node checkpointed last."""
    lane = frame.lane
    for seq in sorted(lane.cursor.checkpoints.values(), reverse=True):
        if ModelCallInfo.read(lane.get_record(seq)).stop_reason == "tool_calls":
            payload = lane.get_payload(seq)
            for call in parse_recorded_reply(payload.decode()).calls:
                if call.name == name and _compute_call_key(call, arguments) == key:
                    return format_value(describe_arguments(ToolUse(call, has_sensitive_values(payload))))
    return None


def _find_request_change(
    stored: Mapping[str, Any], model: str, request: Request
) -> tuple[str, str | None, str | None] | None:
    """Return the part of `request` that differs from the one that `stored` answers, with both values."""
    if model and model != stored["model"]:
        return "model", stored["model"], model
    if stored.get("request") == compute_request_digest(request):
        return None
    texts = extract_prompts(request)
    for key, part in (("prompt", "prompt"), ("system", "instructions")):
        if stored.get(key, "") != texts.get(key, ""):
            return part, *format_text_change(stored.get(key, ""), texts.get(key, ""))
    # Format 1 has no digest, so only its texts can be compared.
    return ("tools, tool results, files, schema or settings", None, None) if "request" in stored else None
