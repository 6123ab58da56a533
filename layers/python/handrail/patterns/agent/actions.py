"""The run-time actions of an `Agent`: one model call and its tool calls per turn."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from handrail.definition.documents import find_files
from handrail.errors import ContractError, LimitExceededError
from handrail.journal.info import LoopInfo
from handrail.models.answers import UnusableError, get_answer_shape
from handrail.models.base import Message, ToolCall
from handrail.models.prompts import Prompt, as_text
from handrail.patterns.agent.files import build_attachment
from handrail.patterns.agent.lanes import read_lane_result
from handrail.patterns.agent.models import AgentStoppedError
from handrail.patterns.agent.repeats import CallHistory, ToolCallRecord, compute_call_key, normalize_arguments
from handrail.patterns.agent.tool_calls import InlineCall, ToolOutput, run_calls
from handrail.patterns.agent.tools import ToolDefinition, Toolset
from handrail.patterns.agent.transcript import Transcript, Turn, open_transcript, serialize_turn
from handrail.patterns.metrics import measure_iterations
from handrail.patterns.record_info import AgentTurnInfo
from handrail.runtime.budgets.ledger import ANOTHER_TURN
from handrail.runtime.frame import Frame
from handrail.runtime.model_calls import ModelAnswer, call_model
from handrail.runtime.model_records import has_sensitive_values
from handrail.runtime.model_settings import ModelSettings
from handrail.runtime.plan import BranchResult, BranchSpec, Outcome, StepNode
from handrail.serialization import codec
from handrail.serialization.contracts import Contract, Payload

MAX_CALLS_PER_TURN = 64
_REPEATED_MESSAGE = "You made this call before, so it was not run again. It gave: "
_DUPLICATE_MESSAGE = (
    "This call is the same as another in this turn; see the result of that one. The calls of a turn run at "
    "the same time, so make it in a later turn to see the effects of the others."
)


class AgentSettings(Protocol):
    """The options of an `Agent` that its actions read."""

    prompt: Prompt
    instructions: Prompt
    settings: ModelSettings
    max_turns: int
    max_repeats: int


class AgentActions:
    """The actions of one `Agent` at one path of a plan."""

    def __init__(
        self,
        agent: AgentSettings,
        path: str,
        input_contract: Contract[Any],
        output_contract: Contract[Any],
        toolsets: Sequence[Toolset],
    ) -> None:
        self.agent, self.path, self.input_contract, self.output_contract, self.toolsets = (
            agent,
            path,
            input_contract,
            output_contract,
            toolsets,
        )
        self.turns_slot, self.pending_slot = f"{path}:turns", f"{path}:pending"
        self.once_tools: set[str] = set()  # the names of the tools that contain a once=True step

    def run_turn(self, frame: Frame) -> Outcome:
        agent, definitions = self.agent, self.load_definitions(frame)
        with open_transcript(frame, self.turns_slot, partial(self._start_transcript, frame)) as transcript:
            transcript.share_sensitive_texts()
            # Only the next turn can read what this one caches; the last turn still reads its predecessor's.
            has_next_turn = bool(definitions) and frame.get_iteration(self.path) + 1 < agent.max_turns
            answer = self.request_reply(frame, transcript, definitions, has_next_call=has_next_turn)
            if not answer.reply.calls:
                transcript.messages.clear()
                return self.finish(frame, answer.value)
            self.check_turn_count(frame, frame.get_iteration(self.path) + 1)
            uses = self.execute_calls(frame, transcript, definitions, answer)
            return self._end_turn(_build_turn(answer, uses), transcript.private, answer.reply.calls)

    def request_reply(
        self,
        frame: Frame,
        transcript: Transcript,
        definitions: dict[str, ToolDefinition],
        *,
        has_next_call: bool,
    ) -> ModelAnswer[Any]:
        """Call the model. `has_next_call` is whether a later request can start with this one's messages."""
        agent, counted = self.agent, transcript.counted
        transcript.private |= any(definition.arguments.private for definition in definitions.values())
        if counted and callable(agent.instructions.source):  # its text may differ after a resume
            counted = replace(counted, tokens=counted.tokens + len(transcript.system.encode()))
        return call_model(
            frame,
            agent.settings,
            transcript.messages.copy(),
            self.output_contract,
            system=transcript.system,
            tools=[definition.spec for definition in definitions.values()],
            # A model that keeps repeating calls is asked for a final answer before it is stopped.
            may_call=transcript.history.idle_turns < max(agent.max_repeats, 1),
            counted=counted,
            private=transcript.private,
            cache_system=not agent.instructions.paths,
            cache_message_count=max(len(transcript.messages) - (0 if has_next_call else 2), 0),
        )

    def check_turn_count(self, frame: Frame, turn_count: int) -> None:
        """Raise AgentStoppedError if no turn may follow the `turn_count` turns that called tools."""
        if turn_count >= (limit := self.agent.max_turns):
            raise self._record_stop(frame, "max_turns", f"no answer within max_turns={limit}")

    def finish(self, frame: Frame, value: Any) -> Outcome:
        label = "answered" if self.toolsets else None
        info = self._build_stop_info(frame, "answered")
        return Outcome(
            self.output_contract.serialize(value, "output"),
            leave=self.path,
            label=label,
            info=info.stored,
            metrics=measure_iterations(info),
        )

    def split(self, frame: Frame) -> list[BranchSpec]:
        turn: Turn = frame.get_payload(self.pending_slot).decode()
        return [
            BranchSpec(str(index), lane[0], Payload(lane[1].encode(), lane[2]))
            for index, call_record in enumerate(turn["uses"])
            if (lane := call_record.get("lane"))
        ]

    def join(self, frame: Frame, branches: Sequence[BranchResult]) -> Outcome:
        pending = frame.get_payload(self.pending_slot)
        turn: Turn = pending.decode()
        is_private = has_sensitive_values(pending)
        for branch in branches:
            call_record = turn["uses"][int(branch.key)]
            is_private |= set_output(call_record, self.read_lane_output(frame, branch, call_record))
        return self._end_turn(turn, is_private)

    def read_lane_output(self, frame: Frame, branch: BranchResult, call_record: ToolCallRecord) -> ToolOutput:
        """Return the output of the call that ran in `branch`; see `read_lane_result`."""
        # A failure message may quote a lane's sensitive values without being marked as sensitive.
        is_private = not branch.output and self._has_sensitive_lane_output(frame)
        once = call_record["lane"][0] in self.once_tools
        return read_lane_result(frame, branch, call_record, once=once, private=is_private)

    def _has_sensitive_lane_output(self, frame: Frame) -> bool:
        lane_nodes = (node for path, node in frame.plan.nodes.items() if path.startswith(f"{self.path}/"))
        return any(isinstance(node, StepNode) and node.output and node.output.private for node in lane_nodes)

    def load_definitions(
        self, frame: Frame, extra: Sequence[ToolDefinition] = ()
    ) -> dict[str, ToolDefinition]:
        """Return the agent's tools and the `extra` ones, by name."""
        definitions = {definition.spec.name: definition for definition in extra}
        for toolset in self.toolsets:
            for definition in toolset.list_definitions(frame):
                if definitions.setdefault(definition.spec.name, definition) is not definition:
                    raise ContractError(f'two tools are named "{definition.spec.name}"; choose with only=')
        return definitions

    def _start_transcript(self, frame: Frame) -> Transcript:
        value, prompt = frame.read(self.input_contract), self.agent.prompt
        text = prompt.render(value)
        if isinstance(prompt.source, str) and not prompt.paths and value is not None:
            text = f"{text}\n\n{as_text(value)}" if text else as_text(value)
        first_message = Message.user(
            *(build_attachment(file, file.read()) for file in find_files(value)), text
        )
        system = self.agent.instructions.render_body(value)
        transcript = Transcript([first_message], system, has_sensitive_values(payload := frame.get_payload()))
        if transcript.private:
            codec.register_sensitive_values(payload.data, transcript.sensitive_texts)
        return transcript

    def execute_calls(
        self,
        frame: Frame,
        transcript: Transcript,
        definitions: dict[str, ToolDefinition],
        answer: ModelAnswer[Any],
    ) -> list[ToolCallRecord]:
        """Run the inline calls of `answer`. A record that is returned has a result, or else a "lane"."""
        uses, history = list[ToolCallRecord](), transcript.history
        results: dict[int, ToolOutput] = {}
        inline: dict[int, InlineCall] = {}
        keys: set[str] = set()
        has_executed = False
        for index, call in enumerate(answer.reply.calls):
            call_record, definition, arguments = (
                ToolCallRecord(),
                definitions.get(call.name),
                _parse_arguments(call, index, definitions),
            )
            uses.append(call_record)
            once = call.name in self.once_tools
            if once or not (definition and definition.repeatable) or isinstance(arguments, ToolOutput):
                key = call_record["key"] = _compute_key(call, arguments)
                self._check_repeats(frame, history, key)
                if isinstance(arguments, Payload):
                    earlier = None if has_executed else history.current_records.get(key)
                    if once:
                        earlier = _find_once_record(history, call, key, arguments)
                    if earlier:
                        arguments = ToolOutput(
                            _REPEATED_MESSAGE + earlier["result"], earlier.get("error", False)
                        )
                    elif key in keys:
                        arguments = ToolOutput(_DUPLICATE_MESSAGE)
                keys.add(key)
            if isinstance(arguments, ToolOutput):
                results[index], call_record["skipped"] = arguments, True
                continue
            has_executed = True
            if definition and definition.run:
                key = call_record.get("key") or _compute_key(call, arguments)
                inline[index] = InlineCall(definition, definition.arguments.deserialize(arguments), key)
            else:
                call_record["lane"] = call.name, arguments.data.decode(), arguments.type
        if inline:
            tool_names = [call.definition.spec.name for call in inline.values()]
            frame.info |= AgentTurnInfo(tool_names=tool_names).stored
        results |= run_calls(frame, inline, private=transcript.private)
        for index, output in results.items():
            transcript.private |= set_output(uses[index], output)
        return uses

    def _check_repeats(self, frame: Frame, history: CallHistory, key: str) -> None:
        if history.call_counts[key] > self.agent.max_repeats:
            raise self._record_stop(frame, "repeating", "the model keeps making the same tool call")

    def _end_turn(self, turn: Turn, private: bool, calls: Sequence[ToolCall] = ()) -> Outcome:
        payload = serialize_turn(turn, calls, is_private=private)
        if any("lane" in call_record for call_record in turn["uses"]):
            return Outcome(payload, into=(self.pending_slot,), label="lanes")
        return Outcome(payload, into=(), append=self.turns_slot, iterate=self.path, label=ANOTHER_TURN)

    def _build_stop_info(self, frame: Frame, reason: str) -> LoopInfo:
        turns = frame.get_iteration(self.path) + 1
        return LoopInfo(stop_reason=reason, iteration_count=turns, prompt_version=self.agent.prompt.version)

    def _record_stop(self, frame: Frame, reason: str, message: str) -> AgentStoppedError:
        info = self._build_stop_info(frame, reason)
        frame.info |= info.stored
        frame.metrics = measure_iterations(info)
        return AgentStoppedError(message, reason=reason)


def set_output(call_record: ToolCallRecord, output: ToolOutput) -> bool:
    """Complete `call_record` with `output`, and return whether that is private."""
    call_record.pop("lane", None)
    call_record["result"] = output.text
    if output.error:
        call_record["error"] = True
    return output.private


def _parse_arguments(
    call: ToolCall, index: int, definitions: dict[str, ToolDefinition]
) -> Payload | ToolOutput:
    """Return the validated arguments of `call`, or the error output for the model."""
    if index >= MAX_CALLS_PER_TURN:
        return ToolOutput.from_error(f"a turn may make at most {MAX_CALLS_PER_TURN} calls")
    if call.name not in definitions:
        return ToolOutput.from_error(
            f'there is no tool "{call.name[:64]}". The tools are: {", ".join(definitions)}'
        )
    contract = definitions[call.name].arguments
    try:
        return contract.serialize(get_answer_shape(contract).read_arguments(call.arguments), "call")
    except (UnusableError, ContractError, LimitExceededError) as error:
        return ToolOutput.from_error(f"the arguments cannot be used: {error}")


def _compute_key(call: ToolCall, arguments: Payload | ToolOutput) -> str:
    """Return a key of `call` that ignores the formatting and order of its arguments."""
    if isinstance(arguments, ToolOutput):
        return compute_call_key(call.name, call.arguments, invalid=True)
    return compute_call_key(call.name, normalize_arguments(arguments.decode()))


def _find_once_record(
    history: CallHistory, call: ToolCall, key: str, arguments: Payload
) -> ToolCallRecord | None:
    format_1_key = compute_call_key(call.name, codec.to_masked_json(arguments.data, reveal=True))
    return history.once_records.get(key) or history.once_records.get(format_1_key)


def _build_turn(answer: ModelAnswer[Any], uses: list[ToolCallRecord]) -> Turn:
    turn = Turn(reply=answer.record, uses=uses)
    if answer.shortened:
        turn["shortened"] = answer.shortened
    return turn
