"""The interface through which a node reads a recorded run while that run is being evaluated.

The evaluation's scheduler starts only pure nodes. These methods cover what such a node may do besides
computing: read the clock, call a model, or call a tool. Each may raise a BaseException to end the attempt.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

from handrail.models.base import Model, Request
from handrail.runtime.frame import Frame
from handrail.serialization.contracts import Contract, Payload

TOOL_LIST_PREFIX = "tools:"  # of the key of a checkpoint that lists a server's tools


class RecordedResult(Protocol):
    """The payload and the header's `info` with which a node ended in the recording."""

    output: Payload | None
    info: Mapping[str, Any]


class RecordedToolResult(NamedTuple):
    text: str
    error: bool
    private: bool


class Playback(ABC):
    model: str | Model | None = None  # overrides every model of the definition
    uses_recorded_model = False
    on_step_end: Callable[[Frame], None] | None = None  # called when a conversation's agent returns

    @abstractmethod
    def find_result(self, frame: Frame) -> RecordedResult | None:
        """Return the recorded result at the position of `frame`, to reuse its time and random values."""

    @abstractmethod
    def get_info(self, frame: Frame) -> Mapping[str, Any]:
        """Return the `info` with which the node at the position of `frame` ended or failed; {} if none."""

    @abstractmethod
    def provides_model(self, frame: Frame) -> bool:
        """Return whether a model call at `frame` can be answered although HANDRAIL_MODEL is unset."""

    @abstractmethod
    def take_response(
        self, frame: Frame, candidates: Mapping[int, tuple[str, Request]]
    ) -> tuple[dict[str, Any], Mapping[str, Any]]:
        """Return the stored response to one of `candidates`, and its record's `info`.

        `candidates` has the declared name and the request of each model that may be called, by its index.
        """

    @abstractmethod
    def admit_call(
        self, frame: Frame, model: str, tokens: int, dollars: float | None
    ) -> AbstractContextManager[None]:
        """Reserve the evaluation's budget for a call whose usage is checkpointed inside the block."""

    @abstractmethod
    def take_tool_result(
        self, frame: Frame, name: str, arguments: Contract[Any], key: str
    ) -> RecordedToolResult | Exception:
        """Return the recorded result of the call of tool `name` whose validated arguments have `key`.

        An exception is returned if that call ended its turn by raising it.
        """

    @abstractmethod
    def load_tool_list(self, frame: Frame, key: str) -> Payload | None:
        """Return the checkpoint `key`, which lists a server's tools; None if the server may be asked."""


def get_playback(frame: Frame) -> Playback | None:
    """Return the playback that `frame` runs under, or None in a real run."""
    return getattr(frame.lane.store, "playback", None)


def find_recorded_result(frame: Frame) -> RecordedResult | None:
    """Return `Playback.find_result`, or None in a real run."""
    playback = get_playback(frame)
    return playback.find_result(frame) if playback else None


def admit_paid_call(
    frame: Frame, model: str, tokens: int, dollars: float | None
) -> AbstractContextManager[None]:
    """Return `Playback.admit_call`, or a context manager that does nothing in a real run."""
    playback = get_playback(frame)
    return playback.admit_call(frame, model, tokens, dollars) if playback else nullcontext()
