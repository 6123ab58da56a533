"""Text normalization, tokenization, synonym replacement and word-based similarity."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

# Chinese and Japanese have no spaces, so each character counts as a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")


def normalize_text(text: str) -> str:
    """Normalize the case, Unicode form, apostrophes and whitespace of `text`."""
    return " ".join(unicodedata.normalize("NFKC", text).lower().replace("’", "'").split())


def split_words(text: str) -> list[str]:
    return _WORD.findall(text)


def compile_phrase_pattern(phrases: Sequence[str]) -> re.Pattern[str]:
    """Compile a pattern that matches the longest of the normalized `phrases` at word boundaries."""
    letter = rf"[^\W_{_UNSPACED}]"
    boundary = rf"(?:(?<!{letter})|(?!{letter}))"
    choices = "|".join(map(re.escape, sorted(phrases, key=len, reverse=True))) or "(?!)"
    return re.compile(f"{boundary}(?:{choices}){boundary}")


class Synonyms:
    def __init__(self, terms: Mapping[str, str]) -> None:
        """`terms` maps each normalized variant to the term that replaces it."""
        # Map each term to itself, so that a variant inside a term is not replaced.
        self.terms = {term: term for term in terms.values()} | dict(terms)
        self._variant_pattern = compile_phrase_pattern(list(self.terms))

    def apply(self, text: str) -> str:
        return self._variant_pattern.sub(lambda match: self.terms[match[0]], normalize_text(text))


class WordIndex:
    """An inverted index for the cosine similarity of word sets, weighted by inverse document frequency."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._text_count = len(texts)
        self._document_frequencies = Counter(word for text in texts for word in set(split_words(text)))
        self.postings: dict[str, dict[int, float]] = defaultdict(dict)
        for index, text in enumerate(texts):
            for word, weight in self.compute_weights(text).items():
                self.postings[word][index] = weight

    def compute_weights(self, text: str) -> dict[str, float]:
        """Return the weights of the indexed words in `text`. Unknown words count only towards the norm."""
        idf = {
            word: 1 + math.log((1 + self._text_count) / (1 + self._document_frequencies[word]))
            for word in split_words(text)
        }
        norm = math.hypot(*idf.values())
        return {word: value / norm for word, value in idf.items() if word in self._document_frequencies}

    def compute_similarities(self, text: str) -> list[float]:
        similarities = [0.0] * self._text_count
        for word, weight in self.compute_weights(text).items():
            for index, other_weight in self.postings[word].items():
                similarities[index] += weight * other_weight
        return similarities
