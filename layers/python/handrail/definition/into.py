"""`flow.into("field")`: attaches a flow's result to its input."""

from dataclasses import dataclass, replace
from types import new_class
from typing import Any

from handrail.definition.base import Lowerable
from handrail.definition.scope import (
    OpenEdges,
    Scope,
    add_private_reader,
    get_edge_type,
    make_output_edge,
    make_passthrough_edges,
)
from handrail.errors import ContractError
from handrail.journal.records import VALUE
from handrail.runtime.frame import Frame
from handrail.runtime.plan import Outcome, StepNode
from handrail.serialization import codec
from handrail.serialization.annotations import format_type_name, get_union_members
from handrail.serialization.contracts import Payload
from handrail.serialization.markers import SensitiveValue
from handrail.serialization.type_compatibility import find_type_errors, get_fields, unwrap_annotation


class BaseInto(Lowerable):
    """Runs `flow` and outputs its input, with the result in `field`."""

    def __init__(self, flow: Lowerable, field: str) -> None:
        super().__init__()
        self.flow, self.field = flow, field
        self.name = getattr(flow, "name", field)

    @property
    def input_type(self) -> Any:
        return self.flow.input_type

    def lower(self, scope: Scope, entry: OpenEdges) -> OpenEdges:
        field, source, description = self.field, self.source, f'into("{self.field}")'
        own_scope = scope.enter(f"into_{field}")
        slot = f"{own_scope.path}:input"
        save_input = own_scope.add(
            StepNode(name="keep", source=source, action=lambda _: Outcome(copy={slot: VALUE})), entry
        )
        results = self.flow.lower(scope, make_passthrough_edges(save_input, entry))
        if not results:
            return ()
        if not field.isidentifier() or field.startswith("_"):
            scope.report_problem(source, f'{description} needs the name of a field, such as "quote".')
            return results
        extended = {
            input_type: self._extend_type(scope, input_type, results)
            for input_type in get_union_members(get_edge_type(entry))
        }
        contracts = {
            format_type_name(unwrap_annotation(input_type)): scope.build_contract(
                annotation, description, source
            )
            for input_type, annotation in extended.items()
            if get_fields(annotation)
        }
        sole_contract = next(iter(contracts.values()), None) if len(extended) == 1 else None

        def attach_result(frame: Frame) -> Outcome:
            original, result = frame.get_payload(slot), frame.get_payload()
            if contract := sole_contract or contracts.get(original.type or ""):
                merged = contract.restore_around_fragments(
                    original.decode_fields() | {field: result.decode_around_fragments()}, "result"
                )
                return Outcome(contract.serialize(merged), leave=own_scope.path)
            # No annotation identifies the sensitive parts here, so the stored marks are preserved.
            merged, field_value = (
                codec.decode(payload.data, SensitiveValue) for payload in (original, result)
            )
            if not isinstance(merged, dict):
                raise ContractError(f"{description} needs an input with fields, not {original.type}")
            return Outcome(Payload.from_value({**merged, field: field_value}), leave=own_scope.path)

        node = own_scope.add(StepNode(name="attach", source=source, action=attach_result), results)
        [edge] = make_output_edge(node, results, None)
        edge = replace(edge, producer=f"{description} gives", inferred=any(edge.inferred for edge in entry))

        def add_reader(annotation: Any) -> None:
            node.private_readers.append(annotation)
            add_private_reader(entry, annotation)
            if read_field := (get_fields(annotation) or {}).get(field):
                add_private_reader(results, _get_field_annotation(annotation, field, read_field.type))

        edge = replace(edge, add_private_reader=add_reader)
        return tuple(replace(edge, type=annotation) for annotation in extended.values())

    def _extend_type(self, scope: Scope, input_type: Any, results: OpenEdges) -> Any:
        """Return `input_type` if it declares the field, or else a subclass that does."""
        fields, annotation, description = (
            get_fields(input_type),
            unwrap_annotation(input_type),
            f'into("{self.field}")',
        )
        if fields is None:
            if find_type_errors(input_type, dict[str, Any]):
                scope.report_problem(
                    self.source,
                    f"{description} needs an input with fields, not {format_type_name(input_type)}.",
                )
            return Any if input_type is Any else dict[str, Any]
        if self.field in fields:
            scope.expect(results, fields[self.field].type, description, self.source)
            return input_type
        name = f"{annotation.__name__}With{self.field.title().replace('_', '')}"
        return _create_subclass(name, annotation, self.field, get_edge_type(results))


def _get_field_annotation(record: Any, name: str, bare_type: Any) -> Any:
    """Return `bare_type` with the metadata, such as Sensitive, that pydantic stores apart from it."""
    info = getattr(unwrap_annotation(record), "model_fields", {}).get(name)
    return info.rebuild_annotation() if info else bare_type


def _create_subclass(name: str, base: Any, field: str, annotation: Any) -> Any:
    """Add `field` in a subclass, which inherits the validators, defaults and Sensitive marks of `base`."""
    declared = {"__annotations__": {field: annotation}, "__module__": base.__module__}
    extended = new_class(name, (base,), exec_body=lambda names: names.update(declared))
    parameters = getattr(extended, "__dataclass_params__", None)
    return dataclass(kw_only=True, frozen=parameters.frozen)(extended) if parameters else extended
