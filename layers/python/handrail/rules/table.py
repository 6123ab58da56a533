"""A decision table: the first matching rule gives the label."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from handrail.errors import DefinitionError, Problem, UnroutableContextError
from handrail.formats import structured
from handrail.formats.grid import UNSUPPORTED, WORKBOOKS
from handrail.rules import kinds
from handrail.rules.conditions import GROUPS, Condition, Diagnostic, Rule, find_common_kind
from handrail.rules.index import Index
from handrail.rules.io import document
from handrail.suggestions import normalize_name, suggest_name

MAX_TABLE_BYTES = 200 * 2**20
SHEETS = (".csv", ".tsv", *WORKBOOKS, *UNSUPPORTED)
_BYTES_PER_CONDITION = 1300  # measured with benchmarks/routing.py's varied rules
_NO_AND_YES = (("no", "yes"), ("n", "y"), ("否", "是"))

RuleLocator = Callable[[Rule, str | None], str]


class DecisionTable:
    """An immutable list of rules. Create one with `load`, `loads` or `of`.

    Attributes:
        rules: The rules in the order in which they are tried.
        labels: The labels that the rules can give.
        fields: The kind that each tested field is compared as.
    """

    def __init__(
        self, rules: Sequence[Rule], labels: Sequence[str] | None, name: str, locate: RuleLocator
    ) -> None:
        self.name, self._locate = name, locate
        self.path: Path | None = None
        self.options: dict[str, Any] = {}  # with which `path` was read
        self.written, self.declared_labels = tuple(rules), labels
        # Unless it is given a priority, the default is tried last: rules are often added below it.
        self.rules = tuple(sorted(rules, key=lambda rule: (_is_last(rule), -rule.priority)))
        self.default = next((rule for rule in self.rules if not rule.conditions), None)
        self.labels = tuple(dict.fromkeys(rule.label for rule in rules))
        self.fields = self._infer_field_kinds()

    @classmethod
    def load(
        cls, path: str | Path, *, sheet: str | None = None, encoding: str | None = None
    ) -> DecisionTable:
        """Read a table from a YAML, JSON, CSV or xlsx file.

        Args:
            path: The file. Its extension gives the format.
            sheet: The sheet of a workbook, if several hold a table.
            encoding: The encoding of a CSV file; by default it is detected.

        Returns:
            The table.

        Raises:
            DefinitionError: Some rules are invalid. It gives the location of each.
            InvalidInputError: The file cannot be read, or exceeds a size limit.
        """
        return cls.load_unchecked(path, sheet=sheet, encoding=encoding).ensure_valid()

    @classmethod
    def load_unchecked(
        cls, path: str | Path, *, sheet: str | None = None, encoding: str | None = None
    ) -> DecisionTable:
        """Read a table like `load`, but leave duplicate ids and unknown labels for `check` to report."""
        content = structured.read_bytes(path, MAX_TABLE_BYTES)
        table = cls._parse(content, structured.format_path(path), sheet, encoding)
        table.path, table.options = Path(path).absolute(), {"sheet": sheet, "encoding": encoding}
        return table

    @classmethod
    def loads(
        cls, content: str | bytes, name: str, *, sheet: str | None = None, encoding: str | None = None
    ) -> DecisionTable:
        """Read a table from a file's content, such as an upload.

        Args:
            content: The file's text or bytes.
            name: The file's name, used in errors. Its extension gives the format.
            sheet: The sheet of a workbook, if several hold a table.
            encoding: The encoding of CSV bytes; by default it is detected.

        Returns:
            The table.

        Raises:
            DefinitionError: Some rules are invalid. It gives the location of each.
            InvalidInputError: The content cannot be read, or exceeds a size limit.
        """
        if isinstance(content, str):
            content, encoding = content.encode(), "utf-8"
        return cls._parse(content, name, sheet, encoding).ensure_valid()

    @classmethod
    def of(cls, data: Mapping[str, Any], name: str = "table") -> DecisionTable:
        """Build a table from the data that a YAML file would hold.

        Args:
            data: A mapping with `rules` and, optionally, `labels`.
            name: The table's name in errors.

        Returns:
            The table.

        Raises:
            DefinitionError: Some rules are invalid.
        """
        rules, labels = document.read_rules(_InMemoryDocument(dict(data), name, ""))
        return cls(rules, labels, name, lambda rule, field: f"{name}.rules[{rule.origin}]").ensure_valid()

    @classmethod
    def _parse(cls, content: bytes, name: str, sheet: str | None, encoding: str | None) -> DecisionTable:
        suffix = Path(name).suffix.lower()
        if suffix in SHEETS:
            from handrail.rules.io.sheets import read_sheet

            rules, locate = read_sheet(content, name, sheet, encoding, MAX_TABLE_BYTES)
            return cls(rules, None, name, locate)
        parsed = structured.parse(content, name, MAX_TABLE_BYTES)
        if _is_cell_rows(parsed.data):
            from handrail.rules.io.sheets import read_cell_rows

            rules, locate = read_cell_rows(parsed.data, name)
            return cls(rules, None, name, locate)
        rules, labels = document.read_rules(parsed)
        lines = structured.Parsed(None, name, parsed.text)  # releases the parsed data
        return cls(rules, labels, name, lambda rule, field: lines.format_location("rules", rule.origin))

    def route(self, context: Any) -> str:
        """Decide the label for an input.

        Args:
            context: A mapping, model or dataclass.

        Returns:
            The label of the first rule that matches.

        Raises:
            UnroutableContextError: A field has the wrong type, or no rule matches.
        """
        return self.decide(context).label

    def decide(self, context: Any) -> Rule:
        """Return the first rule that matches `context`. Arguments and errors are those of `route`."""
        rule = self.index.find_first_match(self.extract_keys(context))
        if rule is None:
            raise UnroutableContextError(f"no rule of {self.name} matches, and it has no default rule")
        return rule

    def extract_keys(self, context: Any) -> list[Any]:
        """Return the comparison key of each of `fields` in `context`; None where it is missing."""
        if type(context) is not dict:
            context = _as_mapping(context, "the input")
        keys = list(map(context.get, self.fields))
        numbers, texts, unconverted = self._slots
        # Most values are their own keys. These loops are kept tight, since every decision runs them.
        for slot in numbers:
            value = keys[slot]
            if type(value) is not int and not (type(value) is float and -1e15 < value < 1e15):
                unconverted += (slot,)
        for slot in texts:
            value = keys[slot]
            if type(value) is not str or not value.isascii():
                unconverted += (slot,)
        if unconverted:
            self._convert_keys(keys, unconverted, context)
        return keys

    def _convert_keys(self, keys: list[Any], slots: Sequence[int], context: Mapping[Any, Any]) -> None:
        others = None  # what could be a field under another spelling, or hold one
        for slot in slots:
            field, path, kind = self._readers[slot]
            value = keys[slot]
            if value is None:
                if others is None:
                    others = {key: context[key] for key in context.keys() - self.fields.keys()}
                if len(path) > 1:
                    value = _find(context, path, field)
                elif others:
                    value = _find(others, path, field)
            if type(value) is bool and kind == kinds.TEXT and field in self.truth_words:
                value = self.truth_words[field][value]
            try:
                keys[slot] = None if value is None else kinds.KEYS[kind](value)
            except kinds.WrongKindError:
                found = kinds.describe_value(value)
                message = f'field "{field}" is {found}, but {self.name} compares it as {kind}'
                raise UnroutableContextError(message, field=field, expected=kind, found=found) from None

    def locate_rule(self, rule: Rule, field: str | None = None) -> str:
        """Return the location of `rule` in its file or, in a sheet, of its cell for `field`."""
        return self._locate(rule, field)

    def find_errors(self) -> Iterator[Diagnostic]:
        """Yield an error for each duplicate id, and each label that the table does not declare."""
        seen: dict[str, Rule] = {}
        declared = set(self.declared_labels or self.labels)
        for rule in self.written:
            if (first := seen.setdefault(rule.id, rule)) is not rule:
                message = f'the id "{rule.id}" is already used at {self.locate_rule(first, document.ID_CELL)}'
                location = self.locate_rule(rule, document.ID_CELL)
                yield Diagnostic("error", "duplicate_id", location, message, (rule.id,))
            if rule.label not in declared:
                message = f'rule "{rule.id}" gives "{rule.label}", which is not among the labels.'
                suggestion = suggest_name(rule.label, declared)
                yield Diagnostic(
                    "error", "unknown_label", self.locate_rule(rule), message + suggestion, (rule.id,)
                )

    def check_default(self) -> Iterator[Diagnostic]:
        """Yield an error if the table has no default rule."""
        if not self.default:
            message = "the table has no default rule. Add a last rule without conditions."
            yield Diagnostic("error", "no_default", self.name, message)

    def ensure_valid(self) -> DecisionTable:
        """Return the table, or raise DefinitionError with the results of `find_errors`."""
        if problems := [
            Problem(diagnostic.location, diagnostic.message) for diagnostic in self.find_errors()
        ]:
            raise DefinitionError(problems)
        return self

    def as_data(self) -> dict[str, Any]:
        """Return the table as the data that a YAML file would hold."""
        return document.as_data(self.written, self.declared_labels)

    @cached_property
    def sha256(self) -> str:
        """The digest of the rules, which is the same in any file format and layout."""
        hasher = sha256()
        for rule in self.rules:
            hasher.update(ascii((rule.id, rule.priority, rule.label, compute_signature(rule))).encode())
        return hasher.hexdigest()

    @property
    def megabytes(self) -> int:
        """An estimate of the peak memory for reading and indexing the table."""
        return sum(len(rule.conditions) + 1 for rule in self.rules) * _BYTES_PER_CONDITION >> 20

    @cached_property
    def index(self) -> Index:
        """The index that finds the first matching rule; built on first use."""
        return Index(self.rules, self.fields)

    @cached_property
    def truth_words(self) -> dict[str, Sequence[str]]:
        """For each field that is compared only with yes and no, how the table spells False and True.

        The words stay text in the rules, since the field may as well hold the words themselves.
        """
        found: dict[str, Sequence[str]] = {}
        for field in (field for field, kind in self.fields.items() if kind == kinds.TEXT):
            conditions = {rule.conditions[field] for rule in self.rules if field in rule.conditions}
            words = {word for condition in conditions for word in condition.get_boundary_keys()}
            spellings = {word.lower(): word for word in words}
            if len(spellings) == len(words) and not any(condition.searches for condition in conditions):
                for pair in (pair for pair in _NO_AND_YES if spellings.keys() <= set(pair)):
                    found[field] = [spellings.get(word, word) for word in pair]
        return found

    @cached_property
    def _readers(self) -> list[tuple[str, list[str], str]]:
        return [(field, field.split("."), kind) for field, kind in self.fields.items()]

    @cached_property
    def _slots(self) -> list[tuple[int, ...]]:
        """The positions of the fields that are numbers, text, and anything else."""
        groups = [{kinds.NUMBER: 0, kinds.TEXT: 1}.get(kind, 2) for kind in self.fields.values()]
        return [tuple(slot for slot, group in enumerate(groups) if group == n) for n in range(3)]

    def _infer_field_kinds(self) -> dict[str, str]:
        fields: dict[str, str] = {}
        first: dict[str, Rule] = {}
        problems: dict[str, Problem] = {}
        for rule in self.written:
            for field, condition in rule.conditions.items():
                known = fields.get(field, kinds.ANYTHING)
                if known is kinds.ANYTHING:
                    fields[field], first[field] = condition.kind, rule
                elif known is not condition.kind and field not in problems:
                    try:
                        fields[field] = find_common_kind(known, condition.kind)
                    except ValueError:
                        problems[field] = Problem(
                            self.locate_rule(rule, field),
                            f'"{field}" is compared as {condition.kind} here, but as {known} at '
                            f"{self.locate_rule(first[field], field)}. A field has one type; quotes "
                            "make a value text, and a range in a cell is written [1..5].",
                        )
        if problems:
            raise DefinitionError(problems.values())
        return fields

    def __repr__(self) -> str:
        return f"<DecisionTable {self.name}: {len(self.rules)} rules>"


def _is_cell_rows(data: Any) -> bool:
    return (
        isinstance(data, list)
        and bool(data)
        and all(isinstance(row, list) and all(isinstance(cell, str) for cell in row) for row in data)
    )


def _is_last(rule: Rule) -> bool:
    return not rule.conditions and rule.priority <= 0


def compute_signature(rule: Rule) -> tuple[Any, ...]:
    """Return a value that is equal for rules with the same conditions."""
    return tuple(sorted((field, format_condition(condition)) for field, condition in rule.conditions.items()))


def format_condition(condition: Condition) -> str:
    if condition.operator in GROUPS:
        parts = [format_condition(part) for part in condition.operands]
    else:
        parts = [
            kinds.format_number(value) if kinds.get_kind(value) is kinds.NUMBER else repr(str(value))
            for value in condition.operands
        ]
    return f"{condition.operator}{'~' * condition.ignore_case} {condition.kind}({','.join(parts)})"


class _InMemoryDocument(structured.Parsed):
    def format_location(self, *keys: str | int) -> str:
        return self.name + "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)


def _as_mapping(value: Any, description: str) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, BaseModel):
        return dict(value)
    if is_dataclass(value):
        return {name: getattr(value, name) for name in value.__dataclass_fields__}
    raise UnroutableContextError(
        f"{description} is {kinds.describe_value(value)}, which has no fields for rules to test"
    )


def _find(value: Any, path: list[str], field: str) -> Any:
    """Follow a dotted path. A name also finds a key that differs only in case and spacing."""
    for depth, name in enumerate(path):
        if isinstance(value, list | tuple) and name.isdecimal():
            value = value[int(name)] if int(name) < len(value) else None
        else:
            fields = value if type(value) is dict else _as_mapping(value, f'"{".".join(path[:depth])}"')
            if name in fields:
                value = fields[name]
            else:
                normalized_name = normalize_name(name)
                matching_keys = [
                    key for key in fields if isinstance(key, str) and normalize_name(key) == normalized_name
                ]
                if len(matching_keys) > 1:
                    raise UnroutableContextError(
                        f'field "{field}" could be any of {sorted(matching_keys)}', field=field
                    )
                value = fields[matching_keys[0]] if matching_keys else None
        if value is None:
            return None
    return value
