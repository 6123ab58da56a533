"""The provider-independent interface of models: requests, replies and errors."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from io import BytesIO
from typing import Any, Literal, NamedTuple

from pydantic_core import to_json

from handrail.errors import HandrailError
from handrail.models.repair import parse_json, repair_text

IMAGE_MEDIA_TYPES = ("image/gif", "image/jpeg", "image/png", "image/webp")  # what providers accept

Stop = Literal["end", "cut_off", "filtered", "refused", "malformed", "context"]
Fault = Literal[
    "throttled", "unavailable", "timeout", "context", "credentials", "quota", "filtered", "schema", "rejected"
]

# The overhead that providers add to the text. Overestimated, since it is part of an upper bound.
_TOKENS_PER_REQUEST, _TOKENS_PER_BLOCK, _TOKENS_PER_TOOL, _TOOL_PREAMBLE_TOKENS = 100, 16, 64, 600
# The token counts of images and compressed documents depend on the provider, so these are estimates.
# models/attachments.py has the upper bound.
_TOKENS_PER_IMAGE, _TOKENS_PER_PAGE, _TOKENS_PER_COMPRESSED_DOCUMENT = 20_000, 6_000, 200_000
_PDF_PAGE = re.compile(rb"/Type\s*/Page\b")


@dataclass(frozen=True)
class Text:
    """A text block of a message."""

    text: str


@dataclass(frozen=True)
class Image:
    """An image block of a message: the encoded `data` and its `media_type`."""

    data: bytes = field(repr=False)
    media_type: str  # such as "image/png"


@dataclass(frozen=True)
class Document:
    """A document block of a message: the file's `data`, `media_type` and `name`."""

    data: bytes = field(repr=False)
    media_type: str  # such as "application/pdf"
    name: str = "document"


@dataclass(frozen=True)
class ToolCall:
    """A model's request to call the tool `name` with `arguments`. Its result refers to `id`."""

    id: str
    name: str
    arguments: str  # the model's raw text, which may be invalid JSON

    def __post_init__(self) -> None:
        for name, text in list(vars(self).items()):
            object.__setattr__(self, name, repair_text(text))

    def as_object(self) -> dict[str, Any]:
        """Return `arguments` as a dict, empty if they are invalid, since servers require a JSON object."""
        try:
            arguments, _ = parse_json(self.arguments)
        except ValueError:
            return {}
        return arguments if isinstance(arguments, dict) else {}


@dataclass(frozen=True)
class ToolResult:
    """The output of the tool call `call_id`. If `error` is True, `text` describes a failure."""

    call_id: str
    text: str
    error: bool = False

    @property
    def labelled(self) -> str:
        return f"Error: {self.text}" if self.error else self.text


Block = Text | Image | Document | ToolCall | ToolResult


@dataclass(frozen=True)
class ReasoningState:
    """What a provider needs back with the tool calls of a reply, such as signed or encrypted reasoning.

    Attributes:
        model: The name of the model that generated it. No other model gets it.
        data: The state, which only that model's provider reads.
        token_count: An upper bound of the input tokens that it adds to a later request.
        prefix_digest: Identifies the preceding conversation, if the state is valid only after that.
    """

    model: str
    data: str = field(repr=False)
    token_count: int
    prefix_digest: str = ""


class ReasoningTokens(NamedTuple):
    """The output tokens for reasoning: `allowance` is added to the cap, which must exceed `minimum`."""

    minimum: int = 0
    allowance: int = 0


class CacheUsage(NamedTuple):
    """The input tokens that were read from or written to the prompt cache."""

    read_tokens: int = 0
    write_tokens: int = 0
    long_write_tokens: int = 0  # those of `write_tokens` that are retained for an hour, at a higher price


NO_CACHE_USAGE = CacheUsage()


@dataclass(frozen=True)
class Message:
    """One message of a conversation: the sender's `role` and the blocks of its `content`."""

    role: Literal["user", "assistant"]
    content: tuple[Block, ...]
    reasoning: ReasoningState | None = None

    @classmethod
    def user(cls, *content: str | Block) -> Message:
        """Build a user message.

        Args:
            *content: The blocks. A string becomes a `Text` block.

        Returns:
            The message.
        """
        return cls("user", tuple(Text(block) if isinstance(block, str) else block for block in content))

    @property
    def text(self) -> str:
        return "\n".join(block.text for block in self.content if isinstance(block, Text | ToolResult))

    @property
    def has_tool_results(self) -> bool:
        """Whether this message answers tool calls, so that its files came from tools."""
        return any(isinstance(block, ToolResult) for block in self.content)

    @cached_property
    def binary_blocks(self) -> list[Image | Document]:
        """The attachments that are not plain text."""
        attachments = (block for block in self.content if isinstance(block, Image | Document))
        return [block for block in attachments if not block.media_type.startswith("text/")]

    @cached_property
    def max_token_count(self) -> int:
        reasoning_tokens = self.reasoning.token_count if self.reasoning else 0
        return reasoning_tokens + sum(
            _TOKENS_PER_BLOCK + _estimate_max_tokens(block) for block in self.content
        )


@dataclass(frozen=True)
class ToolSpec:
    """A tool as described to a model: its `name`, `description` and the JSON `schema` of its arguments."""

    name: str
    description: str
    schema: Mapping[str, Any]

    @cached_property
    def max_token_count(self) -> int:
        # Chat templates print schemas with spaces and line breaks.
        return _TOKENS_PER_TOOL + len(to_json([self.name, self.description, self.schema], indent=0))


class SendPermit(NamedTuple):
    """A request's turn in its rate limits. Times are those of `handrail.clock.now`.

    Args:
        not_before: When the request may be written to its connection. It is prepared in the meantime.
        on_sent: Takes the time at which it was written. It blocks, and must run on the thread of `complete`.
    """

    not_before: float
    on_sent: Callable[[float], None]


@dataclass(frozen=True)
class Request:
    """The input of one model call. `max_tokens` caps the output, and `timeout` is in seconds."""

    messages: Sequence[Message]
    system: str = ""
    tools: Sequence[ToolSpec] = ()
    schema: Mapping[str, Any] | None = None  # the answer's JSON schema; None while tools may be called
    may_call: bool = True  # False forces an answer; `tools` stays set, since messages refer to it
    max_tokens: int = 4096
    temperature: float | None = None
    timeout: float = 120
    settings: Mapping[str, Any] = field(default_factory=dict)  # the pattern's `model_settings`
    cache_system: bool = False  # whether another call can have the same tools and system prompt
    cache_message_count: int = 0  # how many leading messages another call can have too
    # If set, a model that can stream calls it with each fragment of the reply's text. It never blocks.
    on_text: Callable[[str], None] | None = field(default=None, repr=False, compare=False)
    permit: SendPermit | None = field(default=None, repr=False, compare=False)  # see `Model.reports_sending`

    @property
    def text(self) -> str:
        """All the text of the request, for tests and diagnoses."""
        return "\n".join([self.system, *(message.text for message in self.messages)]).strip()


@dataclass(frozen=True)
class Reply:
    """The output of one model call.

    Args:
        text: The generated text.
        calls: The requested tool calls.
        stop: Why generation stopped.
        input_tokens: The provider's count. If either count is None, the full reservation is charged.
        output_tokens: The provider's count, including reasoning.
        cache: The part of `input_tokens` that was read from or written to the prompt cache.
        reasoning: The state to send back with `calls`.
    """

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    stop: Stop = "end"
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache: CacheUsage = NO_CACHE_USAGE
    reasoning: ReasoningState | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", repair_text(self.text))

    @property
    def message(self) -> Message:
        content: tuple[Block, ...] = (Text(self.text), *self.calls) if self.text else self.calls
        return Message("assistant", content, self.reasoning)


class ModelError(HandrailError):
    """A model call returned no reply.

    Args:
        fault: The category of the failure, which selects the remedy.
        message: The provider's message.
        retry_after: The delay that the provider requests, in seconds.
        billed: Whether the provider may have charged for the call.
    """

    def __init__(
        self, fault: Fault, message: str, *, retry_after: float | None = None, billed: bool = False
    ) -> None:
        super().__init__(repair_text(message), fault=fault)
        self.fault, self.retry_after, self.billed = fault, retry_after, billed


class StreamRejectedError(ModelError):
    """The server refused to stream. The same request without `on_text` may succeed."""


class ModelNotConfiguredError(HandrailError):
    """No model is named, or the named one lacks a setting or a package."""


class Model(ABC):
    """The base class of providers. An implementation must be thread-safe and must not retry."""

    name: str
    context_window: int | None = None  # the maximum input tokens per call; by default from genai-prices
    max_tokens_per_page: int = 8_000  # for the image of a document's page, and the text recognized in it
    reports_sending: bool = False  # whether `complete` follows `Request.permit`

    @abstractmethod
    def complete(self, request: Request) -> Reply:
        """Make exactly one call to the provider.

        Args:
            request: The messages and generation settings.

        Returns:
            The reply.

        Raises:
            ModelError: The call returned no reply.
        """

    def estimate_max_input_tokens(self, request: Request) -> int:
        """Estimate the input size without calling the provider.

        Args:
            request: The request to measure.

        Returns:
            An upper bound for its text, at one token per byte, plus an estimate for its files.
        """
        tools = (
            _TOOL_PREAMBLE_TOKENS + sum(tool.max_token_count for tool in request.tools)
            if request.tools
            else 0
        )
        schema = len(to_json(request.schema)) if request.schema else 0
        messages = sum(message.max_token_count for message in request.messages)
        return _TOKENS_PER_REQUEST + len(request.system.encode()) + tools + schema + messages

    def count_input_tokens(self, request: Request) -> int | None:
        """Count input tokens with the provider. Called for files, or if the estimate exceeds a budget.

        Args:
            request: The request to measure.

        Returns:
            The exact count, or None if the provider offers no free count.
        """
        return None

    def estimate_reasoning_tokens(self, request: Request) -> ReasoningTokens:
        """Estimate the output tokens that the model spends before its answer.

        Args:
            request: The request, whose `max_tokens` is meant for the answer alone.

        Returns:
            The tokens to add to the output cap and to reserve; by default none.
        """
        return ReasoningTokens()

    def accepts_media_type(self, media_type: str) -> bool:
        """Check whether the provider accepts a type of image or document.

        Args:
            media_type: Such as "image/png".

        Returns:
            True if a block of this type may be sent.
        """
        return True


def count_images(block: Block) -> int:
    """Return the number of images in `block`. Providers render each page of a PDF as one."""
    return len(_PDF_PAGE.findall(block.data)) if isinstance(block, Document) else isinstance(block, Image)


def _estimate_max_tokens(block: Block) -> int:
    match block:
        case Text(text):
            return len(text.encode())
        case ToolResult(call_id, text):
            return _TOKENS_PER_TOOL + len(
                to_json([call_id, text])
            )  # some templates escape it as a JSON string
        case ToolCall(call_id, name, arguments):
            return _TOKENS_PER_TOOL + len(to_json([call_id, name, arguments]))
        case Document(data, media_type) if media_type.startswith("text/"):
            return len(data.decode(errors="replace").encode())
        case Document(data):
            estimate = _TOKENS_PER_PAGE * count_images(block) or min(
                _TOKENS_PER_PAGE + 10 * len(data), _TOKENS_PER_COMPRESSED_DOCUMENT
            )
            return max(estimate, _measure_archived_xml(data) // 4)
    return _TOKENS_PER_IMAGE


def _measure_archived_xml(data: bytes) -> int:
    """Return the uncompressed bytes of XML in a docx or xlsx file, and 0 for any other."""
    from zipfile import BadZipFile, ZipFile  # slow to import

    with suppress(BadZipFile, ValueError, NotImplementedError), ZipFile(BytesIO(data)) as archive:
        return sum(entry.file_size for entry in archive.infolist() if entry.filename.endswith(".xml"))
    return 0
