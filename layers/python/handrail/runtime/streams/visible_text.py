"""The part of a model's text that readers may see: without reasoning, sensitive values or secrets."""

import re

from handrail.models.reasoning import REASONING_TAG, strip_reasoning
from handrail.models.repair import repair_text
from handrail.serialization.masking import SECRETS, StringMatcher

# The end of a text that may become a reasoning tag or a surrogate pair, or that is inside a reasoning block.
_UNDECIDED_END = re.compile(
    rf"[<\[]/?[a-z]{{0,9}}\Z|[\ud800-\udbff]\Z|\A[\s\ufeff]*+(?:<{REASONING_TAG}>|\[THINK\])"
    rf"(?!.*?(?:</{REASONING_TAG}>|\[/THINK\]))",
    re.DOTALL | re.IGNORECASE,
)


def mask_reply_text(text: str, sensitive: StringMatcher | None) -> str:
    """Return the visible part of a complete reply."""
    text = strip_reasoning(text)
    return SECRETS.mask(sensitive.mask(text) if sensitive else text)


class _IncrementalMasker:
    """Masks a text that arrives in fragments, holding back an end that may be the start of a match."""

    def __init__(self, matcher: StringMatcher) -> None:
        self._matcher = matcher
        self._previous_character = ""  # decides whether a short pattern is at the start of a word
        self._pending = ""

    def mask_fragment(self, fragment: str) -> str:
        text = self._previous_character + self._pending + fragment
        masked, end = self._matcher.mask_prefix(text, len(self._previous_character))
        self._previous_character, self._pending = text[max(end - 1, 0) : end], text[end:]
        return masked


class VisibleText:
    """Computes, for a growing reply, a prefix of what `mask_reply_text` will return for all of it."""

    def __init__(self, sensitive: StringMatcher | None) -> None:
        self._matchers = (sensitive, SECRETS) if sensitive else (SECRETS,)
        self._reset()

    def _reset(self) -> None:
        self._maskers = [_IncrementalMasker(matcher) for matcher in self._matchers]
        self._unmasked = self._masked = ""

    def compute_prefix(self, raw_text: str) -> str:
        """Return the visible prefix. `raw_text` is all that the model has sent so far."""
        undecided = _UNDECIDED_END.search(raw_text)
        text = strip_reasoning(repair_text(raw_text[: undecided.start()] if undecided else raw_text))
        if self._unmasked.startswith(text):
            return self._masked
        if not text.startswith(self._unmasked):  # what was shown has turned out to be reasoning
            self._reset()
        fragment, self._unmasked = text[len(self._unmasked) :], text
        for masker in self._maskers:
            fragment = masker.mask_fragment(fragment)
        self._masked += fragment
        return self._masked
