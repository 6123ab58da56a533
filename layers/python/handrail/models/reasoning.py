"""Separates a model's reasoning from its text. A tag that the text only mentions is part of the text."""

import re

from handrail.models.repair import BYTE_ORDER_MARK

REASONING_TAG = "(?:think|thinking|thought|reasoning)"
_FLAGS = re.DOTALL | re.IGNORECASE
_ANY_TAG = re.compile(rf"</?{REASONING_TAG}>", _FLAGS)
_LEADING_BLOCK = re.compile(
    rf"\s*+(?:<({REASONING_TAG})>.*?(?:</\1>|\Z)|(?-i:\[THINK\].*?(?:\[/THINK\]|\Z)))", _FLAGS
)
# A sentence about the tag, as in "<think> opens a block, and </think> closes it."
_MENTION = re.compile(
    r"\s*+[<\[]\w+[>\]] [a-z](?:[^<\n]*+(?<= )</\w+>(?:[.,;]| [a-z])|(?!.*[<\[]/))", re.DOTALL
)
# The chat templates of these models end the prompt with <think>, so a raw reply has only the end tag.
_PREFILLING_MODEL = re.compile(
    r"deepseek-?r1|r1-distill|qwq|qwen3.*thinking|qwen3\.[5-9]|minimax-m2|glm-(?:4\.[7-9]|5)", re.IGNORECASE
)


def strip_reasoning(text: str) -> str:
    """Return `text` without the reasoning blocks that it starts with. Any later tag is literal text."""
    text, start = text.lstrip(BYTE_ORDER_MARK), 0
    while (block := _LEADING_BLOCK.match(text, start)) and not _MENTION.match(text, start):
        start = block.end()
    return text[start:].strip()


def has_prefilled_start_tag(model_id: str) -> bool:
    return _PREFILLING_MODEL.search(model_id) is not None


def restore_start_tag(text: str, model_id: str) -> str:
    """Prepend the <think> that the chat template of `model_id` put in the prompt, if `text` closes it."""
    first_tag = _ANY_TAG.search(text) if has_prefilled_start_tag(model_id) else None
    return f"<think>\n{text}" if first_tag and first_tag[0] == "</think>" else text
