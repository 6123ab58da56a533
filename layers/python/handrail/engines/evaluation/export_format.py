"""Converts a recording to and from one line of an exported data set."""

import base64
import json
import re
from collections.abc import Mapping
from dataclasses import MISSING, fields
from functools import cache
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json, to_json

from handrail.engines.evaluation.masked_requests import digest_masked_requests, fold_masked_agents
from handrail.engines.evaluation.recording import (
    Assignment,
    Backfill,
    QueuedEvent,
    Recording,
    Response,
    ToolUse,
    Visit,
)
from handrail.errors import LimitExceededError
from handrail.journal.header import RecordedUsage
from handrail.journal.info import ModelCallInfo
from handrail.journal.records import VALUE
from handrail.models.base import ToolCall
from handrail.patterns.swarm import registry
from handrail.runtime import uploads
from handrail.runtime.model_records import has_sensitive_values
from handrail.runtime.plan import Plan
from handrail.serialization.codec import MAX_VALUE_BYTES
from handrail.serialization.contracts import Payload
from handrail.serialization.markers import METADATA_KEY, RedactedValue, SensitiveValue
from handrail.serialization.masking import FIELD_NAMES, MASK
from handrail.serialization.validation_errors import format_validation_errors
from handrail.stores.base import Store

FORMAT_KEY, FORMAT_VERSION = "handrail", 2
_PAYLOAD_FIELDS = ("input", "output", "correction")
_VISIT_DEFAULTS = {
    field.name: field.default if field.default_factory is MISSING else field.default_factory()
    for field in fields(Visit)
    if field.name not in ("start_seq", "is_attempted")
}
# The id of a durable function's call has a digest of its arguments, whose key is in the recording.
_CALL_DIGEST = re.compile(r'(?<=\.)[0-9a-f]{16}(?=\.\d+["/])')


class RecordingEncoder:
    """Encodes one recording. Values keep their stored form, in which `{"$decimal": "1.50"}` is a Decimal."""

    def __init__(self, reveal: bool) -> None:
        self._reveal = reveal
        self.is_masked = self._is_incomplete = False

    def format_line(self, plan: Plan, recording: Recording, store: Store) -> str:
        data = self._encode_recording(plan, recording, store)
        if self._is_incomplete and (folded := fold_masked_agents(plan, recording, store)):
            folded_data = self._encode_recording(plan, folded, store)
            if digest_masked_requests(plan, folded, masked := decode_recording(folded_data), store):
                data = folded_data
                if not masked.is_incomplete:
                    del data["is_incomplete"]
                for encoded, visit in zip(data["visits"], masked.visits, strict=True):
                    encoded.update({"masked_request": visit.masked_request} if visit.masked_request else {})
        line = json.dumps(data, ensure_ascii=False)
        if len(line) >= MAX_VALUE_BYTES:
            raise LimitExceededError(
                f'run "{recording.id}" takes {len(line) / 2**20:.0f} MB; the limit is 64 MB'
            )
        if not self.is_masked:
            return line
        numbers: dict[str, int] = {}
        return _CALL_DIGEST.sub(lambda match: f"{numbers.setdefault(match[0], len(numbers)):016x}", line)

    def _encode_recording(self, plan: Plan, recording: Recording, store: Store) -> dict[str, Any]:
        data: dict[str, Any] = {
            FORMAT_KEY: FORMAT_VERSION,
            "id": recording.id,
            "workflow": plan.name,
            "status": recording.status,
        }
        data |= self._encode_payload("input", recording.input) | self._encode_payload(
            "output", recording.output
        )
        data |= self._encode_payload("turns", recording.turns)
        events = [
            {key: value for key, value in event._asdict().items() if value and key != "payload"}
            | self._encode_payload("payload", event.payload)
            for event in recording.events
        ]
        values: dict[str, Payload] = {"": recording.input}  # the latest of each lane
        visits = [self._encode_visit(visit, values) for visit in recording.visits]
        assignments = [
            {key: value for key, value in assignment._asdict().items() if key != "payload"}
            | self._encode_payload("payload", assignment.payload)
            for assignment in recording.assignments
        ]
        backfill = recording.backfill and self._encode_backfill(recording.backfill)
        optional = {
            "error_type": recording.error_type,
            "actor": recording.actor,
            "seconds": recording.seconds,
            "is_masked": self.is_masked,
            "is_incomplete": self._is_incomplete,
            "events": events,
            "assignments": assignments,
            "backfill": backfill,
            "visits": visits,
        }
        data |= {key: value for key, value in optional.items() if value}
        data |= _read_shared_data(
            store, plan.name, to_json(data), any(visit.lane for visit in recording.visits)
        )
        return data

    def _encode_backfill(self, backfill: Backfill) -> dict[str, Any]:
        data = backfill._asdict()
        for name in ("slots", "outputs"):
            data[name] = {
                key: self._encode_payload("payload", payload) for key, payload in data[name].items()
            }
        return data

    def _encode_visit(self, visit: Visit, values: dict[str, Payload]) -> dict[str, Any]:
        data = {name: getattr(visit, name) for name, default in _VISIT_DEFAULTS.items()}
        previous, values[visit.lane] = values.get(visit.lane), _get_value_after(visit)
        if previous and (previous.data, previous.type) == (visit.input.data, visit.input.type):
            data["input"] = None
        if visit.append:  # an agent's turn, which its tool calls describe
            data["output"] = None if visit.tool_uses else visit.output
        data["responses"] = [
            {"response": from_json(response.payload.data), "info": _select_response_info(response)}
            for response in visit.responses
            if self._is_exportable(has_sensitive_values(response.payload))
        ]
        data["tool_uses"] = [
            {"call": vars(use.call), "private": use.private, "record": use.record}
            for use in visit.tool_uses
            if self._is_exportable(use.private)
        ]
        data["tool_lists"] = {key: self._mask(payload) for key, payload in visit.tool_lists.items()}
        data["turns"] = [turn._asdict() for turn in visit.turns]
        encoded: dict[str, Any] = {}
        for name, value in data.items():
            if name in _PAYLOAD_FIELDS:
                encoded |= self._encode_payload(name, value)
            elif value != _VISIT_DEFAULTS[name] and value != "":
                encoded[name] = value
        return encoded

    def _is_exportable(self, is_private: bool) -> bool:
        if is_private and not self._reveal:
            self.is_masked = self._is_incomplete = True
        return self._reveal or not is_private

    def _encode_payload(self, name: str, payload: Payload | None) -> dict[str, Any]:
        if not payload:
            return {}
        return {name: self._mask(payload)} | ({f"{name}_class": payload.type} if payload.type else {})

    def _mask(self, payload: Payload) -> Any:
        if self._reveal or not has_sensitive_values(payload):
            return from_json(payload.data)
        self.is_masked = True
        return json.loads(payload.data, object_hook=_replace_sensitive_value)


def _replace_sensitive_value(stored: dict[str, Any]) -> dict[str, Any]:
    if stored.keys() == {SensitiveValue.tag}:
        return {SensitiveValue.tag: _make_placeholder(stored[SensitiveValue.tag])}
    return {RedactedValue.tag: None} if stored.keys() == {RedactedValue.tag} else stored


def _make_placeholder(stored: Any) -> Any:
    """Return a value of the same type, where that is possible, that says nothing else about `stored`."""
    if isinstance(stored, dict):
        tag = next(iter(stored), "")
        if tag in _TAG_PLACEHOLDERS:
            return {tag: _TAG_PLACEHOLDERS[tag]}
        if tag in (SensitiveValue.tag, RedactedValue.tag):
            return _make_placeholder(stored[tag])
        if tag.startswith("$") and tag != METADATA_KEY:
            return MASK
        return {key: _make_placeholder(value) for key, value in stored.items() if key in FIELD_NAMES}
    return MASK if isinstance(stored, str) else None if stored is None else type(stored)()


_TAG_PLACEHOLDERS = {
    "$date": "1970-01-01",
    "$datetime": "1970-01-01T00:00:00+00:00",
    "$decimal": "0",
    "$time": "00:00:00",
    "$uuid": "00000000-0000-0000-0000-000000000000",
}


def _select_response_info(response: Response) -> dict[str, Any]:
    usage = RecordedUsage.from_info(response.info)
    return ModelCallInfo.read(response).select_outcome().stored | (usage.to_info() if usage else {})


def _get_value_after(visit: Visit) -> Payload:
    return visit.output if visit.output and VALUE in visit.into else visit.input


def _read_shared_data(store: Store, workflow: str, encoded: bytes, has_branches: bool) -> dict[str, Any]:
    """Return the files that `encoded` names, and the registered agents, which a swarm assigns tasks to."""
    files = {}
    for file_id in sorted(uploads.find_file_ids(encoded)):
        fields, content = (
            uploads.find_file(store, workflow, file_id),
            store.get_blob(uploads.get_blob_key(file_id)),
        )
        if fields and content:
            files[file_id] = {"file": fields, "base64": base64.b64encode(content).decode()}
    documents = store.list_documents(registry.NAMESPACE) if has_branches else []
    agents = {document.key: from_json(document.data) for document in documents}
    return {key: value for key, value in (("files", files), ("agents", agents)) if value}


def decode_recording(data: Mapping[str, Any]) -> Recording:
    """Invert the encoding of one line. Raises KeyError, TypeError or ValueError if it is malformed."""
    value = _require_payload(data, "input")
    recording = Recording(data["id"], value, data["status"], output=_decode_payload(data, "output"))
    for name in ("id", "status", "error_type", "actor", "seconds", "is_masked", "is_incomplete"):
        if name in data:
            setattr(recording, name, _validate_field(Recording, name, data[name]))
    recording.turns = _decode_payload(data, "turns")
    recording.events = [
        QueuedEvent(
            event["name"],
            _decode_payload(event, "payload"),
            event.get("actor"),
            event.get("role"),
            "is_interrupt" in event,
        )
        for event in data.get("events", ())
    ]
    recording.assignments = [
        _decode_tuple(Assignment, entry, payload=_require_payload(entry, "payload"))
        for entry in data.get("assignments", ())
    ]
    if backfill := data.get("backfill"):
        payloads = {
            name: {key: _require_payload(entry, "payload") for key, entry in backfill[name].items()}
            for name in ("slots", "outputs")
        }
        recording.backfill = _decode_tuple(Backfill, backfill, **payloads)
    values = {"": value}
    recording.visits = [_decode_visit(dict(visit), values) for visit in data.get("visits", ())]
    recording.files = {
        file_id: (
            to_json({"workflow": data["workflow"], "file": entry["file"]}),
            base64.b64decode(entry["base64"]),
        )
        for file_id, entry in data.get("files", {}).items()
    }
    recording.agents = {name: to_json(agent) for name, agent in data.get("agents", {}).items()}
    return recording


@cache
def _get_field_adapter(owner: type, name: str) -> TypeAdapter[Any]:
    return TypeAdapter(get_type_hints(owner)[name])


def _validate_field(owner: type, name: str, value: Any) -> Any:
    """Return `value` as the type of the field `name`, since people edit these files."""
    try:
        return _get_field_adapter(owner, name).validate_python(value)
    except ValidationError as error:
        raise ValueError(f"{name}: {format_validation_errors(error.errors())}") from None


def _decode_tuple[T: (Assignment, Backfill)](owner: type[T], data: Mapping[str, Any], **decoded: Any) -> T:
    others = {name: _validate_field(owner, name, data[name]) for name in owner._fields if name not in decoded}
    return owner(**others, **decoded)


def _require_payload(data: Mapping[str, Any], name: str) -> Payload:
    return Payload(to_json(data[name]), data.get(f"{name}_class"))


def _decode_payload(data: Mapping[str, Any], name: str) -> Payload | None:
    return _require_payload(data, name) if name in data else None


def _decode_visit(data: dict[str, Any], values: dict[str, Payload]) -> Visit:
    lane = data.setdefault("lane", "")
    for name in _PAYLOAD_FIELDS:
        data[name] = _decode_payload(data, name)
        data.pop(f"{name}_class", None)
    data["input"] = data["input"] or values[lane]
    for name in data.keys() - {*_PAYLOAD_FIELDS, "responses", "tool_uses", "tool_lists"}:
        data[name] = _validate_field(Visit, name, data[name])
    visit = Visit(**data)
    visit.responses = [
        Response(Payload(to_json(entry["response"])), entry["info"]) for entry in data.get("responses", ())
    ]
    visit.tool_uses = [
        ToolUse(
            ToolCall(**entry["call"]), entry["private"], _validate_field(ToolUse, "record", entry["record"])
        )
        for entry in data.get("tool_uses", ())
    ]
    visit.tool_lists = {key: Payload(to_json(specs)) for key, specs in data.get("tool_lists", {}).items()}
    values[lane] = _get_value_after(visit)
    return visit
