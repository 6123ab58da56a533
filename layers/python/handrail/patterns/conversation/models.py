"""The public types of a `Conversation`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import datetime, timedelta
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from handrail.clock import Duration
from handrail.definition.documents import File
from handrail.errors import Failure

MAX_MESSAGE_BYTES = 1024 * 1024
MAX_QUEUED_MESSAGES = 100
MAX_FILES_PER_MESSAGE = 20
DEFAULT_REPLY_TIMEOUT = timedelta(days=1)

type CloseReason = Literal["closed", "idle"]


def _check_size(text: str) -> str:
    if (size := len(text.encode())) > MAX_MESSAGE_BYTES:
        raise ValueError(f"the message has {size:,} bytes; the limit is 1 MB")
    return text


def _check_not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("the message is blank")
    return text


MessageText = Annotated[str, AfterValidator(_check_size), AfterValidator(_check_not_blank)]


class UserMessage(BaseModel):
    """A message to a `Conversation`. A `str` stands for one that has only `text`.

    Attributes:
        text: At most 1 MB. It may be empty if there are files.
        files: Uploaded files, or their ids.
        interrupt: Whether to stop the turn in progress, rather than wait for its reply.
    """

    model_config = ConfigDict(extra="forbid")

    text: Annotated[str, AfterValidator(_check_size)] = ""
    files: list[File] = Field(default=[], max_length=MAX_FILES_PER_MESSAGE)
    interrupt: bool = False

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if not self.files:
            _check_not_blank(self.text)
        return self


class HumanReply(BaseModel):
    """A person's reply to the user. A `str` stands for one that has only `text`.

    Attributes:
        text: At most 1 MB. It may be empty with `release`, and the agent then answers.
        release: Whether to return the conversation to its agent.
    """

    model_config = ConfigDict(extra="forbid")

    text: Annotated[str, AfterValidator(_check_size)] = ""
    release: bool = False

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if not self.release:
            _check_not_blank(self.text)
        return self


@dataclass(frozen=True)
class HumanAgent:
    """People to whom an agent can hand a conversation. Each unanswered message is a task in their inbox.

    Args:
        name: The name that agents and the inbox see.
        roles: The roles whose members may reply.
        assignees: The users who may reply.
        description: Tells the agents when to hand over.
        timeout: How long a message waits for a reply before the agent takes the conversation back, or None
            for no deadline.
    """

    name: str
    _: KW_ONLY
    roles: Sequence[str] = ()
    assignees: Sequence[str] = ()
    description: str = ""
    timeout: Duration | None = DEFAULT_REPLY_TIMEOUT


@dataclass(frozen=True)
class ChatMessage:
    """One item of `Run.messages`.

    Attributes:
        id: Unique within the run.
        role: "user", or "assistant" for an agent or a person who replies.
        text: The text.
        author: The id of the user or person, or the name of the agent.
        turn: The number of the turn that it belongs to, from 1.
        at: When it joined the history.
        files: The user's files.
        is_human: Whether a person wrote this reply.
        error: Why the turn failed, if this reply reports that.
    """

    id: str
    role: Literal["user", "assistant"]
    text: str
    author: str | None
    turn: int
    at: datetime
    files: tuple[File, ...] = ()
    is_human: bool = False
    error: Failure | None = None


@dataclass(frozen=True)
class ConversationStatus:
    """The value of `Run.conversation`.

    Attributes:
        agent: The name of the agent or `HumanAgent` that has the conversation, or the id of the operator who
            took it over. None until a router has chosen.
        is_human: Whether a person has the conversation.
        pending_tools: The names of the tools whose calls are unfinished, such as those that await approval.
        turn_count: The number of turns that have started.
        is_closed: Whether the conversation has ended.
    """

    agent: str | None
    is_human: bool
    pending_tools: tuple[str, ...]
    turn_count: int
    is_closed: bool


class ConversationResult(BaseModel):
    """The output of a `Conversation`.

    Attributes:
        reason: "closed", or "idle" if it reached its `idle_timeout`.
        turn_count: The number of turns.
    """

    reason: CloseReason
    turn_count: int
