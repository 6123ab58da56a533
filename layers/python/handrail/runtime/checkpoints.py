"""Named results that a step records while it runs, and that its later attempts read instead of computing."""

import inspect
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, get_origin, get_type_hints

from pydantic import PydanticUserError

from handrail.errors import ContractError
from handrail.journal.kinds import RecordKind
from handrail.runtime.frame import Frame
from handrail.runtime.lane import load_payload
from handrail.runtime.plan import StepNode
from handrail.runtime.timeouts import Abandoned
from handrail.serialization import codec
from handrail.serialization.contracts import Contract, Payload, get_contract

# The name of the checkpoint whose function is running. A later attempt may skip everything inside it.
ENCLOSING_CHECKPOINT: ContextVar[str] = ContextVar("enclosing_checkpoint", default="")
_VALUE_SEPARATOR = b',"value":'


class Checkpoint(NamedTuple):
    payload: Payload
    is_async: bool


class CheckpointLog:
    """The named checkpoints of one step, as one attempt sees them. Thread-safe.

    Names are stored in payloads, because they may contain business data. The cursor refers only to the first
    and the latest record, so a record's size does not grow with their number.
    """

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        # The tool calls of an agent share a lane, and differ in their idempotency keys.
        self._first_key, self._latest_key = (f"!{end}:{frame.idempotency_key}" for end in ("first", "latest"))
        self._lock = threading.Lock()
        self._claimed_names: set[str] = set()
        self._occurrences: Counter[str] = Counter()
        self.recovered: Mapping[str, Checkpoint] = dict(self._read_checkpoints())  # from earlier attempts

    def _read_checkpoints(self) -> Iterator[tuple[str, Checkpoint]]:
        lane, keys = self.frame.lane, (self._first_key, self._latest_key)
        if (first_seq := lane.cursor.checkpoints.get(self._first_key)) is None:
            return
        for record in lane.store.read(lane.run_id, lane.name, first_seq):
            if record.kind == RecordKind.CHECKPOINT and record.fields.checkpoint_key in keys:
                stored = load_payload(lane.store, record)
                envelope, _, value = stored.data.partition(_VALUE_SEPARATOR)
                fields = codec.decode(envelope + b"}")
                yield fields["name"], Checkpoint(Payload(value[:-1], stored.type), "async" in fields)

    def save(
        self, name: str, payload: Payload, info: Mapping[str, Any] | None = None, *, is_async: bool = False
    ) -> None:
        """Durably record `payload` under `name`. `info` goes into the header, which is never erased."""
        envelope = codec.encode({"name": name, "async": True} if is_async else {"name": name})
        stored = Payload(envelope[:-1] + _VALUE_SEPARATOR + payload.data + b"}", payload.type)
        lane = self.frame.lane
        with lane.lock:
            key = self._latest_key if self._first_key in lane.cursor.checkpoints else self._first_key
            self.frame.save_checkpoint(key, stored, info)

    def try_claim(self, name: str) -> bool:
        """Reserve `name` for one call in this attempt. Returns False if another call has it."""
        with self._lock:
            is_free = name not in self._claimed_names
            self._claimed_names.add(name)
            return is_free

    def claim_next(self, prefix: str) -> str:
        """Claim and return the first free name of the form `prefix#N`."""
        with self._lock:
            while (name := f"{prefix}#{self._occurrences[prefix]}") in self._claimed_names:
                self._occurrences[prefix] += 1
            self._claimed_names.add(name)
            return name

    @contextmanager
    def enter(self, name: str) -> Iterator[None]:
        """Enclose the computation of the claimed `name`. An exception frees the name for another call."""
        if self.frame.closed:
            raise Abandoned
        token = ENCLOSING_CHECKPOINT.set(name)
        try:
            yield
        except BaseException:
            with self._lock:
                self._claimed_names.discard(name)
                self._occurrences.pop(name.rpartition("#")[0], None)
            raise
        finally:
            ENCLOSING_CHECKPOINT.reset(token)


def get_checkpoint_log(frame: Frame) -> CheckpointLog:
    """Return the log of the attempt `frame`, reading the journal on first use."""
    if not isinstance(frame.node, StepNode):
        raise ContractError("a guard cannot record checkpoints. Move the call into a step.")
    with frame.lane.lock:
        if frame.checkpoint_log is None:
            frame.checkpoint_log = CheckpointLog(frame)
        return frame.checkpoint_log


def run_checkpoint(frame: Frame, name: str, function: Callable[[], Any]) -> Any:
    """Implement `Context.checkpoint`."""
    if not isinstance(name, str) or not name:
        raise TypeError(f"the name of a checkpoint must be a non-empty str, not {name!r:.80}")
    description = codec.redact_text(f'checkpoint "{name}"')
    if not callable(function):
        raise TypeError(
            f"{description} needs a function without parameters, such as `lambda: pay(order)`, "
            f"but got an instance of {type(function).__name__}"
        )
    log, contract = get_checkpoint_log(frame), _find_result_contract(function, description)
    if not log.try_claim(name):
        raise ContractError(
            f"{description} was already used in this attempt. "
            'Give each call a name of its own, such as f"refund:{order.id}".'
        )
    description = f"result of {description}"
    if recorded := log.recovered.get(name):
        contract.check_stored(recorded.payload, description)
        value = contract.deserialize(recorded.payload, description)
        return _make_awaitable(value) if recorded.is_async else value

    def save_result(result: Any, *, is_async: bool) -> Any:
        payload = contract.serialize(result, description)
        log.save(name, payload, is_async=is_async)
        return contract.deserialize(payload, description)

    async def await_and_save(awaitable: Awaitable[Any]) -> Any:
        with log.enter(name):
            result = await awaitable
        return save_result(result, is_async=True)

    with log.enter(name):
        result = function()
    return await_and_save(result) if inspect.isawaitable(result) else save_result(result, is_async=False)


async def _make_awaitable[T](value: T) -> T:
    return value


def _find_result_contract(function: Callable[[], Any], description: str) -> Contract[Any]:
    """Return the contract of the return annotation of `function`, or of Any if it has no usable one."""
    while isinstance(function, partial):
        function = function.func
    try:
        hints = get_type_hints(function, include_extras=True) if inspect.isroutine(function) else {}
    except NameError:  # a name that is imported only for type checking
        hints = {}
    annotation = hints.get("return", Any)
    if isinstance(origin := get_origin(annotation), type) and issubclass(origin, Awaitable):
        annotation = annotation.__args__[-1]
    try:
        return get_contract(annotation)
    except PydanticUserError:
        raise ContractError(f"{description} returns {annotation!r}, which cannot be stored") from None
