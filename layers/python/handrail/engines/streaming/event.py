"""The type of a stream's items. It does not import `ag_ui`, which only a reader needs."""

from typing import Any, Protocol


class StreamEvent(Protocol):
    """An event of `ag_ui.core`, such as `TextMessageContentEvent`, with the `cursor` that follows it."""

    type: str
    cursor: str

    def __getattr__(self, name: str) -> Any: ...
