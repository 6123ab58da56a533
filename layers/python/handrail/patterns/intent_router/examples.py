"""Reads and writes an intent router's examples, synonyms and keywords."""

import csv
import io
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from handrail.errors import (
    ConflictError,
    DefinitionError,
    InvalidInputError,
    LimitExceededError,
    Problem,
    UnroutableContextError,
)
from handrail.formats import structured
from handrail.formats.rows import read_rows
from handrail.patterns.intent_router.words import Synonyms, normalize_text, split_words
from handrail.rules.io.document import MAX_PROBLEMS
from handrail.rules.table import SHEETS, DecisionTable
from handrail.suggestions import normalize_name, suggest_name

Source = str | PathLike[str] | Mapping[str, Sequence[str]]  # a path, or texts by heading

MAX_EXAMPLES = 100_000
_FORMULA_PREFIX = "[=+\\-@#]"  # a spreadsheet evaluates these unless an apostrophe precedes them


class Example(NamedTuple):
    text: str
    label: str


class _ExampleRow(BaseModel):
    text: str
    label: str


class _SynonymRow(BaseModel):
    term: str
    synonyms: list[str]


class _Entry(NamedTuple):
    """A text under a heading: an example under its label, or a synonym under its term."""

    heading: str
    text: str
    location: Any  # formatted only on error, since that is slow for YAML


@dataclass(frozen=True)
class _LazyLocation:
    parsed: structured.Parsed
    keys: structured.Keys

    def __str__(self) -> str:
        return self.parsed.format_location(*self.keys) if self.parsed.text else self.parsed.name


@dataclass(frozen=True)
class Keywords:
    """A decision table over the field `text`, or over `words`: the text's words, delimited by spaces."""

    table: DecisionTable
    labels: Sequence[str]

    def match_label(self, *texts: str) -> str | None:
        """Return the label for the first of `texts` that matches a rule other than the table's default."""
        for text in texts:
            with suppress(UnroutableContextError):
                if (rule := self.table.decide({"text": text, "words": _delimit_words(text)})).conditions:
                    return rule.label
        return None


def read_examples(
    sources: Source | Sequence[Source], directory: Path, labels: Collection[str] = (), *, closed: bool = True
) -> list[Example]:
    """Read examples, respelling their labels as in `labels`. If `closed`, other labels are errors."""
    spellings, problems, examples = {normalize_name(label): label for label in labels}, list[Problem](), []
    unknown = set()
    for source in [sources] if isinstance(sources, str | PathLike | Mapping) else sources:
        if not isinstance(source, str | PathLike | Mapping):
            raise InvalidInputError(f'examples are files, or {{"label": ["text", ...]}}, not {source!r:.80}')
        for raw_label, text, location in _read_entries(source, directory, "examples", _ExampleRow, problems):
            label = (
                raw_label
                if raw_label in labels
                else spellings.setdefault(normalize_name(raw_label), raw_label)
            )
            if closed and labels and label not in labels and label not in unknown:
                unknown.add(label)
                problems.append(_make_unknown_label_problem(location, label, labels))
            examples.append(Example(re.sub(f"^'(?={_FORMULA_PREFIX})", "", text), label))
            if len(examples) > MAX_EXAMPLES:
                raise LimitExceededError(
                    f"{location}: there are more than {MAX_EXAMPLES:,} examples, the limit"
                )
    _raise_problems(problems)
    return examples


def format_examples(examples: Sequence[Example], suffix: str) -> str:
    """Return `examples` as the content of a .csv or .yaml file."""
    content = io.StringIO()
    if suffix == ".csv":
        content.write("\ufeff")  # without a BOM, Excel assumes a Windows code page
        rows = ([re.sub(f"^(?={_FORMULA_PREFIX})", "'", text), label] for text, label in examples)
        csv.writer(content, quoting=csv.QUOTE_ALL).writerows([Example._fields, *rows])
    elif suffix in (".yaml", ".yml"):
        import yaml

        by_label: dict[str, list[str]] = {}
        for text, label in examples:
            by_label.setdefault(label, []).append(text)
        yaml.safe_dump(by_label, content, allow_unicode=True, default_style='"')
    else:
        raise InvalidInputError(f'examples are written as .csv or .yaml, not as "{suffix}"')
    return content.getvalue()


def write_examples(examples: Sequence[Example], path: Path) -> None:
    content = format_examples(examples, path.suffix.lower()).encode()
    try:
        with path.open("xb") as file:
            file.write(content)
    except FileExistsError:
        raise ConflictError(f"{path} exists. Export to a new file, and add that to examples=.") from None


def read_synonyms(source: Source | None, directory: Path) -> Synonyms:
    terms, problems = dict[str, str](), list[Problem]()
    for term, variant, location in (
        _read_entries(source, directory, "synonyms", _SynonymRow, problems) if source else ()
    ):
        for spelling in (term, variant):
            if (other := terms.setdefault(normalize_text(spelling), normalize_text(term))) != normalize_text(
                term
            ):
                problems.append(
                    Problem(str(location), f'"{spelling}" stands for both "{other}" and "{term}"')
                )
    _raise_problems(problems)
    return Synonyms(terms)


def read_keywords(
    source: Source | DecisionTable | None, directory: Path, labels: Collection[str], synonyms: Synonyms
) -> Keywords | None:
    """Read keyword rules from a decision table, or from lists of phrases by label."""
    if not source:
        return None
    problems: list[Problem] = []
    if isinstance(source, str | PathLike) and _is_table(directory / source):
        source = DecisionTable.load(directory / source)
    if isinstance(source, DecisionTable):
        table = source
        for rule in table.rules:
            if rule.conditions and rule.label not in labels:
                problems.append(_make_unknown_label_problem(table.locate_rule(rule), rule.label, labels))
            problems += [
                Problem(table.locate_rule(rule, field), f'keyword rules test the field "text", not "{field}"')
                for field in rule.conditions
                if normalize_name(field) != "text"
            ]
        _raise_problems(problems)
    else:
        phrases: dict[str, list[str]] = {}
        for label, phrase, location in _read_entries(source, directory, "keywords", _ExampleRow, problems):
            if label not in labels:
                problems.append(_make_unknown_label_problem(location, label, labels))
            if not split_words(phrase):
                problems.append(Problem(str(location), f'the keyword "{phrase}" has no letter or digit'))
            phrases.setdefault(label, []).append(_delimit_words(synonyms.apply(phrase)))
        _raise_problems(problems)
        rules = [
            {
                "action": label,
                "conditions": [{"field": "words", "operator": "contains", "value": label_phrases}],
            }
            for label, label_phrases in phrases.items()
        ]
        table = DecisionTable.of({"rules": rules}, "keywords")
    return Keywords(table, [rule.label for rule in table.rules if rule.conditions])


def _is_table(path: Path) -> bool:
    if path.suffix.lower() in SHEETS:
        return True
    data = structured.load(path)
    rules = data.get("rules") if isinstance(data, dict) else None
    return isinstance(rules, list) and any(isinstance(rule, dict) for rule in rules)


def _read_entries(
    source: Source, directory: Path, option_name: str, row_model: type[BaseModel], problems: list[Problem]
) -> Iterator[_Entry]:
    """Yield the entries of a row file or a mapping, and append each invalid entry to `problems`."""
    keys = ("label", "text") if row_model is _ExampleRow else ("term", "synonyms")
    items: Iterator[tuple[Any, Any, Any]]
    if isinstance(source, Mapping):
        name, items = option_name, _iterate_items(structured.Parsed(dict(source), option_name, ""), keys)
    elif (path := directory / source).suffix.lower() in (".yaml", ".yml", ".json"):
        name, items = structured.format_path(path), _iterate_items(structured.read(path), keys)
    else:
        name, items = structured.format_path(path), _iterate_rows(path, row_model, keys, problems)
    is_empty = True
    for heading, texts, location in items:
        is_empty = False
        for text in texts if isinstance(texts, list | tuple) and texts else [texts]:
            if _is_text(heading) and _is_text(text):
                yield _Entry(str(heading).strip(), str(text).strip(), location)
            else:
                key, value = (keys[1], text) if _is_text(heading) else (keys[0], heading)
                cause = f"must be text, not {value!r:.60}. Put it in quotes" if value else "is missing"
                problems.append(Problem(str(location), f'"{key}" {cause}'))
        if len(problems) >= MAX_PROBLEMS:
            return
    if is_empty and not problems:
        problems.append(Problem(name, f"there are no {option_name} here"))


def _iterate_items(parsed: structured.Parsed, keys: tuple[str, str]) -> Iterator[tuple[Any, Any, Any]]:
    if isinstance(parsed.data, dict):
        for heading, texts in parsed.data.items():
            for index, text in enumerate(texts if isinstance(texts, list | tuple) and texts else [texts]):
                yield heading, [text], _LazyLocation(parsed, (heading, index))
    elif isinstance(parsed.data, list):
        for index, item in enumerate(parsed.data):
            yield *_get_entry_fields(item, keys), _LazyLocation(parsed, (index,))
    else:
        raise InvalidInputError(f"{parsed.name} must map each {keys[0]} to a list")


def _iterate_rows(
    path: Path, row_model: type[BaseModel], keys: tuple[str, str], problems: list[Problem]
) -> Iterator[tuple[Any, Any, Any]]:
    name = structured.format_path(path)
    for row in read_rows(path, row_model):
        if row.error:
            location, _, cause = row.error.partition(": ")
            problems.append(Problem(location, cause))
        else:
            yield *_get_entry_fields(row.data, keys), f"{name}:{row.line}"


def _get_entry_fields(item: Any, keys: tuple[str, str]) -> tuple[Any, Any]:
    fields = {normalize_name(key): value for key, value in item.items()} if isinstance(item, dict) else {}
    return fields.get(keys[0]), fields.get(keys[1])


def _is_text(value: Any) -> bool:
    return type(value) is int or (isinstance(value, str) and bool(value.strip()))


def _delimit_words(text: str) -> str:
    return f" {' '.join(split_words(text))} "


def _make_unknown_label_problem(location: Any, label: str, labels: Collection[str]) -> Problem:
    return Problem(str(location), f'the label "{label:.80}" has no route.{suggest_name(label, labels)}')


def _raise_problems(problems: list[Problem]) -> None:
    if problems:
        raise DefinitionError(problems[:MAX_PROBLEMS])
