"""Images and documents in a request: which of them a model gets, and the most tokens that they can take."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from io import BytesIO

from handrail.models.base import Block, Document, Image, Message, Model, Request, Text
from handrail.models.prices import find_context_window

UNKNOWN_CONTEXT_WINDOW = 10_000_000  # the largest that genai-prices lists
_PATCH_PIXELS = 14  # the side of the smallest square for which vision models spend a token


def list_binary_blocks(messages: Iterable[Message]) -> list[Image | Document]:
    """Return the attachments whose size in bytes does not bound their tokens."""
    return [block for message in messages for block in message.binary_blocks]


def bound_input_tokens(
    model: Model, request: Request, context_window: int | None, *, content_limit: int | None
) -> int:
    """Return an upper bound for a request with binary blocks that the provider does not count.

    Args:
        model: The model to be called.
        request: The request.
        context_window: The user's figure, which overrides that of the model and of genai-prices.
        content_limit: If given, documents are parsed for a tighter bound than the window, up to this many
            tokens.
    """
    window = context_window or model.context_window or find_context_window(model.name)
    blocks = list_binary_blocks(request.messages)
    documents = [block for block in blocks if isinstance(block, Document)]
    token_count = sum(_count_patches(block) for block in blocks if isinstance(block, Image))
    if content_limit is not None:
        from handrail.models.document_tokens import bound_document_tokens  # slow to import

        for document in documents:
            token_count += bound_document_tokens(document, model.max_tokens_per_page, content_limit)
    elif documents:
        token_count = math.inf
    token_count += model.estimate_max_input_tokens(remove_blocks(request, documents))
    return int(min(token_count, window or UNKNOWN_CONTEXT_WINDOW))


def remove_blocks(request: Request, blocks: Sequence[Block]) -> Request:
    """Return `request` with empty text in place of each of `blocks`."""
    messages = [
        replace(message, content=tuple(Text("") if block in blocks else block for block in message.content))
        for message in request.messages
    ]
    return replace(request, messages=messages)


def replace_unsupported_files(model: Model, request: Request) -> Request:
    """Replace with a note each file of a tool or an earlier turn that `model` would refuse."""

    def replace_block(block: Block) -> Block:
        if isinstance(block, Image | Document) and not model.accepts_media_type(block.media_type):
            return Text(f"[not shown: this model cannot read {block.media_type}]")
        return block

    if not list_binary_blocks(request.messages):
        return request
    messages = list(request.messages)
    turn_start = max((i for i, message in enumerate(messages) if _starts_turn(message)), default=0)
    for index, message in enumerate(messages):
        if message.binary_blocks and index != turn_start:
            messages[index] = replace(message, content=tuple(map(replace_block, message.content)))
    return replace(request, messages=messages)


def _starts_turn(message: Message) -> bool:
    return message.role == "user" and not message.has_tool_results


def _count_patches(image: Image) -> float:
    """Return the patch count of `image`, which is infinite if its dimensions cannot be read."""
    import imagesize  # type: ignore[import-untyped]  # slow to import

    width, height = map(int, imagesize.get(BytesIO(image.data)))
    if min(width, height) <= 0:
        return math.inf
    return math.ceil(width / _PATCH_PIXELS) * math.ceil(height / _PATCH_PIXELS)
