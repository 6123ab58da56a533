"""The run-time actions of a `Loop`: evaluating reports, restricting fixes and deciding when to stop."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic_core import from_json, to_json

from handrail.definition.flow import Flow
from handrail.errors import ContractError, LoopExhaustedError
from handrail.journal.info import LoopInfo
from handrail.journal.records import VALUE
from handrail.patterns.loop.fields import Location, resolve_declared_path, restrict_changes
from handrail.patterns.loop.models import Exhausted, FixRequest, LoopHandedOverError, Stop, Violation
from handrail.patterns.loop.violations import (
    is_retry_requested,
    parse_violations,
    resolve_violation_fields,
    summarize_violations,
)
from handrail.patterns.metrics import measure_iterations
from handrail.patterns.record_info import RevisionInfo
from handrail.runtime.frame import Frame
from handrail.runtime.plan import Outcome
from handrail.serialization import codec
from handrail.serialization.contracts import Contract, Payload, get_contract
from handrail.serialization.fragments import Fragment
from handrail.serialization.markers import METADATA_KEY, AnnotatedValue
from handrail.serialization.tags import is_object
from handrail.serialization.type_compatibility import find_type_errors

_MIN_PROGRESS_CHARACTERS = 10
_MAX_STORED_DRAFTS = 32  # each takes a slot in the cursor
_EXPLANATIONS: dict[Stop, str] = {
    "unfixable": "a violation cannot be fixed",
    "no_progress": "the last fix made no progress",
    "oscillation": "the last fix went back to an earlier draft",
    "max_iterations": "no more fixes are allowed",
}


class LoopActions:
    """The actions of a loop's own nodes. Drafts can be large, so they are passed on serialized."""

    def __init__(
        self, path: str, draft: Contract[Any], max_iterations: int, on_exhausted: Flow | str
    ) -> None:
        self.path, self.draft = path, draft
        self.max_iterations, self.on_exhausted = max_iterations, on_exhausted
        self.request = FixRequest.__class_getitem__(draft.annotation)
        self.exhausted = get_contract(Exhausted.__class_getitem__(draft.annotation))
        self.original_slot, self.current_slot = f"{path}:original", f"{path}:current"
        # Leaving this scope resets the fix count; the loop's own counter continues, to keep steps distinct.
        self.attempts_scope = f"{path}:tries"
        self.report_slot, self.final_report_slot = (
            f"{self.attempts_scope}:report",
            f"{self.attempts_scope}:exhausted",
        )
        expected_type = on_exhausted.input_type if isinstance(on_exhausted, Flow) else None
        self.fallback_accepts_draft = expected_type is not None and bool(
            find_type_errors(self.exhausted.annotation, expected_type)
        )
        # Whether the input and the fixer's results are known to have exactly the draft's type.
        self.exact_input = self.exact_fix = False

    def start(self, frame: Frame) -> Outcome:
        slots = (self.original_slot, self.current_slot)
        if self.exact_input:
            return Outcome(copy=dict.fromkeys(slots, VALUE), leave=self.attempts_scope)
        return Outcome(
            self.draft.serialize(frame.read(self.draft)), into=(VALUE, *slots), leave=self.attempts_scope
        )

    def evaluate_report(self, frame: Frame) -> Outcome:
        violations, fixes = self._read_violations(frame, VALUE), frame.get_iteration(self.attempts_scope)
        restore_draft = {VALUE: self.current_slot}
        if not violations:
            info = LoopInfo(iteration_count=fixes, stop_reason="passed")
            return Outcome(
                copy=restore_draft,
                leave=self.path,
                label="passed",
                info=info.stored,
                metrics=measure_iterations(info),
            )
        stopped = self._find_stop_reason(frame, violations, fixes)
        report = {"violations": [violation.model_dump() for violation in violations]}
        slots = frame.lane.cursor.slots
        drafts = {"original": slots[self.original_slot], "current": slots[self.current_slot]}
        if not stopped:
            self._resolve_locations(frame, violations)  # rejects an invalid path before the fixer runs
            return Outcome(
                Payload.from_value(report, self.request.__name__),
                parts=drafts,
                copy={self.report_slot: VALUE, self._get_draft_slot(fixes): self.current_slot},
                iterate=self.attempts_scope,
                label="fix",
                info=RevisionInfo(violation_count=len(violations)).stored,
            )
        info = LoopInfo(iteration_count=fixes, stop_reason=stopped)
        payload = Payload.from_value(report | info.stored, self.exhausted.annotation.__name__)
        exhausted = partial(
            Outcome,
            payload,
            restore_draft,
            parts=drafts,
            label="exhausted",
            info=info.stored,
            metrics=measure_iterations(info),
        )
        if not isinstance(self.on_exhausted, Flow):
            return exhausted(into=(self.final_report_slot,))
        return exhausted(into=() if self.fallback_accepts_draft else (VALUE,), leave=self.path)

    def restrict_fix(self, frame: Frame) -> Outcome:
        locations = self._resolve_locations(frame, self._read_violations(frame, self.report_slot))
        drafts = [frame.get_payload(self.current_slot), frame.get_payload()]
        if self.exact_fix and _differ_only_at(drafts, locations):
            return Outcome(copy={self.current_slot: VALUE}, iterate=self.path)
        current, proposed = _decode_drafts(drafts, locations)
        merged = restrict_changes(current, proposed, locations)
        info = RevisionInfo(has_dropped_changes=True).stored if merged != proposed else None
        try:
            fixed = self.draft.serialize(self.draft.restore_around_fragments(merged))
        except ContractError:  # the permitted changes are invalid without the dropped ones
            info = RevisionInfo(is_fix_rejected=True).stored
            return Outcome(copy={VALUE: self.current_slot}, iterate=self.path, info=info)
        return Outcome(fixed, into=(VALUE, self.current_slot), iterate=self.path, info=info)

    def handle_exhausted(self, frame: Frame) -> Outcome:
        if is_retry_requested(frame):
            return Outcome(iterate=self.path, leave=self.attempts_scope)
        final_report = frame.read(self.exhausted, self.final_report_slot)
        error = LoopHandedOverError if self.on_exhausted == "human" else LoopExhaustedError
        raise error(
            f"the draft still fails after {final_report.iterations} "
            f"fix{'' if final_report.iterations == 1 else 'es'}, "
            f"and {_EXPLANATIONS[final_report.stopped]}: {summarize_violations(final_report.violations)}",
            draft=final_report.current,
            violations=final_report.violations,
            iterations=final_report.iterations,
            stopped=final_report.stopped,
        )

    def supply(self, frame: Frame, draft: Any) -> Outcome:
        payload = self.draft.serialize(draft, "draft")
        return Outcome(payload, into=(VALUE, self.current_slot), iterate=self.path, leave=self.attempts_scope)

    def _read_violations(self, frame: Frame, slot: str) -> list[Violation]:
        """Return the report in `slot`. A report is read three times, so the latest two are cached."""
        reports: dict[int, list[Violation]] = frame.lane.cache.setdefault(f"{self.path}:reports", {})
        if (seq := frame.lane.cursor.slots[slot]) not in reports:
            reports[seq] = parse_violations(frame.get_payload(slot))
            for old_seq in list(reports)[:-2]:
                del reports[old_seq]
        return reports[seq]

    def _resolve_locations(self, frame: Frame, violations: Sequence[Violation]) -> list[Location]:
        key = (frame.lane.cursor.slots[self.current_slot], [violation.field_path for violation in violations])
        cached: tuple[Any, list[Location]] | None = frame.lane.cache.get(self.report_slot)
        if not cached or cached[0] != key:
            declared = [resolve_declared_path(path, self.draft.annotation) for path in key[1]]
            locations = [location for location in declared if location is not None]
            if len(locations) < len(declared):
                draft = frame.read(self.draft, self.current_slot)
                fields = resolve_violation_fields(violations, draft, self.draft)
                locations = [field_ref.location for _, field_ref in fields]
            cached = frame.lane.cache[self.report_slot] = (key, locations)
        return cached[1]

    def _get_draft_slot(self, number: int) -> str:
        return f"{self.attempts_scope}:{number % _MAX_STORED_DRAFTS}"

    def _find_stop_reason(self, frame: Frame, violations: Sequence[Violation], fixes: int) -> Stop | None:
        if not all(violation.fixable for violation in violations):
            return "unfixable"
        slots = [*map(self._get_draft_slot, range(fixes)[-_MAX_STORED_DRAFTS:]), self.current_slot]
        drafts = list(map(frame.get_payload, slots))
        shared = _find_shared_fragments(drafts)
        *earlier, current = (codec.strip_metadata(draft.expand(shared)) for draft in drafts)
        if (
            earlier
            and _encode_violations(violations)
            == _encode_violations(self._read_violations(frame, self.report_slot))
            and _is_within_edit_distance(earlier[-1].decode(), current.decode(), _MIN_PROGRESS_CHARACTERS - 1)
        ):
            return "no_progress"
        if current in earlier[:-1]:
            return "oscillation"
        return "max_iterations" if fixes >= self.max_iterations else None


def _find_shared_fragments(drafts: Sequence[Payload]) -> dict[str, Fragment]:
    """Return the fragments that all `drafts` have, which need not be read to compare them."""
    return {
        digest: fragment
        for digest, fragment in drafts[0].fragments.items()
        if all(digest in draft.fragments for draft in drafts)
    }


def _decode_drafts(drafts: Sequence[Payload], locations: Sequence[Location]) -> list[Any]:
    """Decode `drafts`, except for the fragments that they share and that none of `locations` leads into."""
    shared = _find_shared_fragments(drafts)
    while True:
        decoded = [codec.decode(draft.expand(shared), annotated=True, fragments=shared) for draft in drafts]
        entered = {
            fragment.digest
            for data in (decoded if shared else ())
            for location in locations
            if isinstance(fragment := _find_innermost(data, location), Fragment)
        }
        if not entered:
            return decoded
        shared = {digest: fragment for digest, fragment in shared.items() if digest not in entered}


def _differ_only_at(drafts: Sequence[Payload], locations: Sequence[Location]) -> bool:
    """Whether two drafts are stored alike outside `locations`, including their set fields and types."""
    shared = _find_shared_fragments(drafts)
    current_data, proposed_data = (draft.expand(shared) for draft in drafts)
    current, proposed = (from_json(data, cache_strings="keys") for data in (current_data, proposed_data))
    for location in locations:
        current = _copy_part(proposed, current, location)
    return to_json(current) == proposed_data


def _copy_part(source: Any, target: Any, location: Location) -> Any:
    """Return the tagged `target` with the part of `source` at `location`, if both have one."""
    if not location:
        return source
    key = location[0]
    if all(
        (is_object(side) and key in side and key != METADATA_KEY)
        or (type(side) is list and type(key) is int and 0 <= key < len(side))
        for side in (source, target)
    ):
        target[key] = _copy_part(source[key], target[key], location[1:])
    return target


def _find_innermost(data: Any, location: Location) -> Any:
    """Return the part of `data` at the longest prefix of `location` that it has."""
    with suppress(LookupError, TypeError):
        for key in location:
            data = (data.value if isinstance(data, AnnotatedValue) else data)[key]
    return data


def _encode_violations(violations: Sequence[Violation]) -> set[bytes]:
    return {codec.encode(violation.model_dump()) for violation in violations}


def _is_within_edit_distance(before: str, after: str, max_count: int) -> bool:
    """Return whether the edit distance is at most `max_count`, in linear time (Ukkonen's algorithm)."""

    def skip_matches(index: int, shift: int) -> int:
        for size in (1024, 1):
            while (
                index < len(before)
                and index + shift >= 0
                and after.startswith(before[index : index + size], index + shift)
            ):
                index = min(index + size, len(before))
        return index

    furthest = {0: skip_matches(0, 0)}  # by offset between the texts: the matched length of `before`
    for edits in range(1, max_count + 1):
        furthest = {
            shift: skip_matches(
                max(furthest.get(shift, -1) + 1, furthest.get(shift + 1, -1) + 1, furthest.get(shift - 1, 0)),
                shift,
            )
            for shift in range(-edits, edits + 1)
        }
    return furthest.get(len(after) - len(before), -1) >= len(before)
