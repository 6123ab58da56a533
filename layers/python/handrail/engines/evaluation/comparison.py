"""Finds the differences between a rerun and its recording."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any

from pydantic import PydanticUserError

from handrail.engines.evaluation.matching import has_changed_class, is_pure
from handrail.engines.evaluation.playback import describe_arguments
from handrail.engines.evaluation.recording import Recording, ToolUse, Visit, get_node_name
from handrail.engines.evaluation.rerun import Rerun
from handrail.engines.evaluation.values import (
    MAX_VALUE_CHARACTERS,
    UNSPACED_SCRIPTS,
    Difference,
    canonicalize,
    format_payload,
    format_value,
    iter_changes,
)
from handrail.errors import ContractError
from handrail.journal.kinds import RecordKind, WaitKind
from handrail.runtime.model_records import has_sensitive_values
from handrail.runtime.plan import Plan, StepNode
from handrail.serialization import codec
from handrail.serialization.contracts import Payload
from handrail.serialization.markers import SensitiveValue
from handrail.serialization.masking import SECRETS, StringMatcher
from handrail.text_formats import truncate_text

_MAX_OUTPUT_CHANGES = 5
_MULTIPLE_WORDS = re.compile(rf"\S\s+\S|[{UNSPACED_SCRIPTS}]{{5}}")
_UNTRACKED_WAITS = (None, WaitKind.SLEEP)

Turns = list[list[ToolUse]]  # the calls of one agent in one lane, by model reply


def list_differences(plan: Plan, recording: Recording, rerun: Rerun) -> list[Difference]:
    """Return what differs besides the output, earliest first."""
    is_recorded = recording.status is not None
    differences = list(_compare_routes(recording, rerun)) if is_recorded else []
    if rerun.divergence:  # whatever the recording has after that point was not reached
        return [*differences[:1], rerun.divergence]
    if is_recorded and not recording.is_incomplete:
        differences += _compare_tool_calls(recording.visits, rerun.visits)
    status, failure = recording.status or ("waiting" if rerun.turns else "completed"), rerun.failure
    step = failure.path or "" if failure else ""
    cause = f" ({failure.type}: {failure.message})" if failure else ""
    if rerun.status != status:
        differences.append(Difference("status", step, "the status changed", status, f"{rerun.status}{cause}"))
    elif failure and recording.error_type not in (None, failure.type):
        new = f"{failure.type}: {failure.message}"
        differences.append(Difference("status", step, "the error changed", recording.error_type, new))
    return differences or list(_find_omission(plan, recording, rerun))


def compare_outputs(
    plan: Plan, reference: Payload, output: Payload, *, is_conversation: bool
) -> tuple[list[Difference], list[Difference]]:
    """Return the first differences of the typed parts, and those of the free text."""
    if has_changed_class(plan, reference, output):
        return [Difference("output", "", "the output has another class", reference.type, output.type)], []

    def is_free_text(path: str, before: str, after: str) -> bool:
        if is_conversation:
            return path.endswith(".reply")
        # Inside a record, a single word is an identifier, such as a product code.
        is_prose = path == "$" or any(_MULTIPLE_WORDS.search(text) for text in (before, after))
        return is_prose and _list_constants(plan).isdisjoint((before, after))

    def list_changes(is_ignored: Callable[[str, str, str], bool]) -> list[Difference]:
        changes = islice(iter_changes(reference, output, is_ignored), _MAX_OUTPUT_CHANGES)
        return [Difference("output", "", f"the output differs at {path}", *sides) for path, *sides in changes]

    typed = list_changes(is_free_text)
    return typed, [change for change in list_changes(lambda *_: False) if change not in typed]


def complete_expected_output(plan: Plan, expected: Payload, output: Payload) -> Payload:
    """Return `expected` as a value of the output type, with the fields that it omits taken from `output`."""
    merged = _merge_fields(output.decode(), expected.decode())
    with suppress(ContractError):
        validated = plan.output.serialize(merged)
        if not _has_dropped_key(merged, validated.decode()):
            return validated
    if plan.output.private or has_sensitive_values(output):  # any part of `merged` may be sensitive
        return Payload.from_value(SensitiveValue(merged))
    return Payload.from_value(merged)


def _merge_fields(output: Any, expected: Any) -> Any:
    if not (isinstance(output, dict) and isinstance(expected, dict)):
        return expected
    return output | {key: _merge_fields(output.get(key), value) for key, value in expected.items()}


def _has_dropped_key(merged: Any, validated: Any) -> bool:
    if not (isinstance(merged, dict) and isinstance(validated, dict)):
        return False
    return any(
        key not in validated or _has_dropped_key(value, validated[key]) for key, value in merged.items()
    )


@lru_cache(maxsize=32)
def _list_constants(plan: Plan) -> frozenset[str]:
    """Return the strings of the output type's enums and literals, which are never free text."""

    def iter_constants(schema: Any) -> Iterator[str]:
        if isinstance(schema, dict):
            members = schema.get("enum") if isinstance(schema.get("enum"), list) else [schema.get("const")]
            yield from (member for member in members or () if isinstance(member, str))
        for part in (
            schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ()
        ):
            yield from iter_constants(part)

    try:
        return frozenset(iter_constants(plan.output.adapter.json_schema()))
    except PydanticUserError:  # a type that has no JSON schema
        return frozenset()


def _compare_routes(recording: Recording, rerun: Rerun) -> Iterator[Difference]:
    """Yield the first route that the rerun took and the recording did not."""
    remaining = Counter((get_node_name(visit.path), visit.route) for visit in recording.visits if visit.route)
    for visit in rerun.visits:
        key = get_node_name(visit.path), visit.route or ""
        if visit.route and remaining[key]:
            remaining[key] -= 1
        elif visit.route:
            same_name = [other for other in recording.visits if get_node_name(other.path) == key[0]]
            others = [other for other in same_name if other.position == visit.position] or same_name
            if not others and any(route == visit.route for _, route in +remaining):
                continue  # the router was renamed
            recorded = others[0].route if others else None
            yield Difference("route", visit.path, "takes another route", recorded, visit.route)
            return


def _find_omission(plan: Plan, recording: Recording, rerun: Rerun) -> Iterator[Difference]:
    """Yield the first recorded effect, approval or event that the rerun went without."""
    outputs = None
    for visit in recording.visits:
        if visit in rerun.used_visits:
            continue
        if (visit.correction or visit.is_escalated) and _get_path_suffix(visit.path) in _list_suffixes(plan):
            continue  # the definition still has the node, and the rerun needed no person there
        node = plan.nodes.get(visit.path)
        if visit.wait_kind not in _UNTRACKED_WAITS:
            is_omitted = not (node and node.poll)  # a conversation's own wait takes no result from a visit
        elif isinstance(node, StepNode):
            is_omitted = visit.kind is not None and not is_pure(node)
        elif node or visit.kind != RecordKind.STEP or visit.responses or visit.label:
            is_omitted = False
        else:  # a step that was renamed or merged still has its output computed
            if outputs is None:
                outputs = {canonicalize(new.output.decode()) for new in rerun.visits if new.output}
            output = canonicalize(visit.output.decode()) if visit.output else None
            is_omitted = output in (None, canonicalize(visit.input.decode())) or output not in outputs
        if is_omitted:
            yield Difference("route", visit.path, "is no longer reached", format_payload(visit.input))
            return


def _get_path_suffix(path: str) -> tuple[str, ...]:
    """Return the names of a node and of its pattern, which stay the same if that pattern is moved."""
    return tuple(map(get_node_name, path.split("/")[-2:]))


@lru_cache(maxsize=32)
def _list_suffixes(plan: Plan) -> frozenset[tuple[str, ...]]:
    return frozenset(map(_get_path_suffix, plan.nodes))


def group_tool_calls(visits: Sequence[Visit]) -> dict[tuple[str, str], Turns]:
    """Return the tool calls by lane and by the agent's name."""
    groups: dict[tuple[str, str], Turns] = defaultdict(list)
    for visit in visits:
        if visit.tool_uses:
            groups[visit.lane, get_node_name(visit.path)].append(visit.tool_uses)
    return groups


def _compare_tool_calls(
    recorded_visits: Sequence[Visit], new_visits: Sequence[Visit]
) -> Iterator[Difference]:
    recorded, new = group_tool_calls(recorded_visits), group_tool_calls(new_visits)
    for key, turns in list(new.items()):
        # The name of a lane can change, with the arguments of its call.
        candidates = [key] if key in recorded else [other for other in recorded if other not in new]
        if match := next((other for other in candidates if are_same_calls(recorded[other], turns)), None):
            del recorded[match], new[key]
    for key in new or recorded:
        before, after = recorded.get(key) or next(iter(recorded.values()), []), new.get(key, [])
        same_count = 0
        while same_count < min(len(before), len(after)) and _is_same_turn(
            before[same_count], after[same_count]
        ):
            same_count += 1
        sides = (_format_turn(turns[same_count]) if turns[same_count:] else None for turns in (before, after))
        yield Difference("tool", key[1], f"makes other tool calls in turn {same_count + 1}", *sides)
        return


def are_same_calls(recorded: Turns, new: Turns) -> bool:
    """Return whether both made the same calls, in any order within a turn."""
    return len(recorded) == len(new) and all(map(_is_same_turn, recorded, new, strict=True))


def _is_same_turn(recorded: list[ToolUse], new: list[ToolUse]) -> bool:
    remaining = list(recorded)
    for use in new:
        if not (match := next((other for other in remaining if _is_same_call(other, use)), None)):
            return False
        remaining.remove(match)
    return not remaining


def _is_same_call(recorded: ToolUse, new: ToolUse) -> bool:
    if recorded.call.name != new.call.name:
        return False
    key = new.record.get("key")  # of the validated arguments
    if key and key in (recorded.record.get("key"), recorded.record.get("edited_key")):
        return True
    return canonicalize(recorded.call.as_object()) == canonicalize(new.call.as_object())


def _format_turn(uses: list[ToolUse]) -> str:
    return ", ".join(f"{use.call.name}({format_value(describe_arguments(use))})" for use in uses)


def mask_differences(
    differences: Sequence[Difference], payloads: Iterable[Payload]
) -> tuple[Difference, ...]:
    """Mask each quote of a sensitive value of `payloads`, as in an error message, and truncate the texts."""
    matcher = StringMatcher()
    for payload in payloads if differences else ():
        codec.register_sensitive_values(payload.data, matcher)

    def mask(text: str) -> str:
        return truncate_text(SECRETS.mask(matcher.mask(text)), MAX_VALUE_CHARACTERS)

    return tuple(
        Difference(d.kind, d.step, mask(d.message), d.recorded and mask(d.recorded), d.new and mask(d.new))
        for d in differences
    )
