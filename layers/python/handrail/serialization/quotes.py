"""Lists the sensitive values that a redacted value quotes.

A redacted value marks no quotes, so a worker that reads only its record needs this list to mask later copies.
"""

from collections.abc import Iterable

from handrail.serialization import codec
from handrail.serialization.markers import SensitiveValue


def list_quoted_values(value: object, other_texts: Iterable[str] = ()) -> list[SensitiveValue]:
    """Return `other_texts` and the lane's sensitive texts that `value` contains, marked for storing."""
    return list(map(SensitiveValue, _drop_escaped_forms({*other_texts, *_find_quoted_texts(value)})))


def _find_quoted_texts(value: object) -> list[str]:
    """Return the lane's sensitive texts that `value` contains, as they are or escaped."""
    if not (matcher := codec.SENSITIVE_STRINGS.get()) or not matcher.known:
        return []
    matches = "\n".join({match for text in codec.iter_strings(value) for match in matcher.split(text)[1::2]})
    candidates = tuple(matcher.known) if matches else ()
    return [text for text in candidates if any(form in matches for form in codec.iter_strings(text))]


def _drop_escaped_forms(texts: Iterable[str]) -> list[str]:
    """A reader derives those forms again. If they were stored, each reader would escape them once more."""
    originals, forms = [], set[str]()
    for text in sorted(texts, key=lambda text: (len(text), text)):
        if text not in forms:
            originals.append(text)
            forms.update(codec.iter_strings(text))
    return originals
