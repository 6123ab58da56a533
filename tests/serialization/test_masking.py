"""Compares `StringMatcher` with a brute-force search."""

import random

from handrail.serialization.masking import MASK, StringMatcher


def find_masked_indexes(patterns, text):
    return {
        index
        for pattern in patterns
        for start in range(len(text))
        if text.startswith(pattern, start)
        if len(pattern) >= 4
        or not any(map(str.isalnum, text[start - 1 : start] + text[start + len(pattern) :][:1]))
        for index in range(start, start + len(pattern))
    }


def test_texts_split_matches_a_brute_force_search():
    generator = random.Random(7)
    for _ in range(150):
        source = "".join(generator.choices("aab ", k=80))
        texts, patterns = StringMatcher(), []
        for count in (1, 3, 40):
            starts = generator.choices(range(78), k=count)
            patterns += [source[start : start + generator.randint(2, 50)] for start in starts]
            texts.add(patterns)
            text = source[generator.randrange(40) :] + "".join(generator.choices("aab ", k=30))
            pieces = texts.split(text)
            flags = [number % 2 for number, piece in enumerate(pieces) for _ in piece]

            assert "".join(pieces) == text
            assert {index for index, flag in enumerate(flags) if flag} == find_masked_indexes(patterns, text)


def test_texts_masked_handles_patterns_that_are_prefixes_of_each_other():
    note = "The patient is recovering well. " * 100
    texts = StringMatcher()
    texts.add(note[:length] for length in range(200, 3000))

    assert texts.mask(f"The claim: {note[:2500]}! The end") == f"The claim: {MASK}! The end"


def test_texts_masked_bounds_the_work_on_a_long_periodic_text():
    texts = StringMatcher()
    texts.add(["x" * 200_000])

    assert texts.mask("note: " + "x" * 300_000) == f"note: {MASK}"
