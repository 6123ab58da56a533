"""Lowers a `StateMachine`: each state becomes a wait, and each transition an edge."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from os import PathLike
from typing import Any, Unpack

from typing_extensions import is_typeddict

from handrail.clock import Duration, to_seconds
from handrail.definition.flow import Flow, FlowLike, Step, as_flow
from handrail.definition.scope import (
    OpenEdge,
    OpenEdges,
    Scope,
    get_guaranteed_steps,
    make_output_edge,
    make_passthrough_edges,
)
from handrail.definition.steps import step
from handrail.errors import DefinitionError, Problem
from handrail.patterns.state_machine.actions import (
    BUILT_IN,
    Machine,
    StateWait,
    Transition,
    build_action_node,
    enter_initial_state,
    finish_entry_flow,
)
from handrail.patterns.state_machine.guards import Guard
from handrail.patterns.state_machine.lifecycle import Lifecycle, StateEntry
from handrail.patterns.state_machine.models import Code, Functions
from handrail.patterns.state_machine.stubs import UnwrittenCodeError
from handrail.runtime.plan import StepNode
from handrail.serialization.annotations import format_type_name, get_union_members
from handrail.serialization.contracts import Contract
from handrail.serialization.type_compatibility import find_type_errors, get_fields
from handrail.suggestions import suggest_name


class StateMachine(Flow):
    """Takes an entity's data, waits for events, and returns the data in a final state.

    Args:
        path: The YAML file. A relative path is resolved against the calling file's directory.
        data: The type of the entity's data.
        guards: The functions that guard expressions call. Each takes (data) or (data, ctx).
        actions: The functions that the file names as actions. Each returns the new data.
        flows: The flows that states run on entry, by name.
        payloads: The payload type of each event.
        guard_timeout: The time limit for evaluating one guard.

    Raises:
        DefinitionError: The file or the functions are invalid. The error lists every problem.
    """

    @classmethod
    def load(cls, path: str | PathLike[str], **code: Unpack[Code]) -> StateMachine:
        """Load a state machine from a YAML file.

        Args:
            path: The YAML file. A relative path is resolved against the calling file's directory.
            **code: The keyword options of `StateMachine`.

        Returns:
            The validated state machine.

        Raises:
            DefinitionError: The file or the functions are invalid. The error lists every problem.
        """
        return cls(path, **code)

    def __init__(
        self,
        path: str | PathLike[str],
        *,
        data: Any = dict[str, Any],
        guards: Functions = (),
        actions: Functions = (),
        flows: Mapping[str, FlowLike] | None = None,
        payloads: Mapping[str, Any] | None = None,
        guard_timeout: Duration = 0.1,
    ) -> None:
        super().__init__()
        self.lifecycle = Lifecycle(self.file.parent / path)
        self.data, self.payloads, self.guard_timeout = data, payloads or {}, to_seconds(guard_timeout)
        self.functions, self.actions = _index_by_name(guards), _index_by_name(actions)
        self.flows = {name: as_flow(flow) for name, flow in (flows or {}).items()}
        signatures = {name: function.signature for name, function in self.functions.items()}
        self.guards = {
            index: Guard(
                transition.guard,
                signatures,
                {
                    "data": _list_field_names(data),
                    "payload": _list_field_names(self.payloads.get(transition.event)),
                },
            )
            for index, transition in enumerate(self.lifecycle.transitions)
            if transition.guard
        }
        self._validate()

    @property
    def input_type(self) -> Any:
        return self.data

    def lower(self, scope: Scope, entry: OpenEdges) -> OpenEdges:
        lifecycle, scope = self.lifecycle, scope.enter(self.lifecycle.name, loop=True)
        description = f'state machine "{lifecycle.name}"'
        scope.expect(entry, self.data, description, self.source)
        data = scope.build_contract(self.data, description, self.source)
        payloads = {
            event: scope.build_contract(annotation, description, self.source)
            for event, annotation in self.payloads.items()
        }
        impure_guards = frozenset(
            name for name, function in self.functions.items() if not function.assume_pure().policy.pure
        )
        machine = Machine(lifecycle, scope.path, data, payloads, self.guard_timeout, impure_guards)
        initial = next(state.name for state in lifecycle.states if state.initial)

        start_node = scope.add(
            StepNode(
                name="(start)", source=self.source, action=partial(enter_initial_state, machine, initial)
            ),
            entry,
        )
        incoming = [(initial, make_output_edge(start_node, entry, self.data))]
        entry_nodes: dict[str, list[str]] = {state.name: [] for state in lifecycle.states}
        final_edges = OpenEdges()
        for index, state in enumerate(lifecycle.states):
            entry_edge = OpenEdge(
                entry_nodes[state.name].append, self.data, f"{description} holds", get_guaranteed_steps(entry)
            )
            entered = self._lower_state_entry(scope, state, data, (entry_edge,))
            transitions = list(self._list_transitions(state.name))
            source = lifecycle.format_location("states", index)
            node = scope.add(
                StateWait(machine, state, [transition for transition, _ in transitions], source), entered
            )
            outgoing = make_passthrough_edges(node, (entry_edge,))
            if not transitions:
                final_edges += outgoing
                continue
            routes = scope.add_branch(
                f"{state.name}?", node, {transition.label: outgoing for transition, _ in transitions}
            )
            for transition, actions in transitions:
                transition_scope = scope.enter(f"{state.name}.{transition.event}")
                incoming.append(
                    (
                        transition.target,
                        self._lower_actions(
                            transition_scope, state.on_exit + actions, data, routes[transition.label]
                        ),
                    )
                )
        for target, edges in incoming:
            for edge in edges:
                edge.link(entry_nodes[target][0])
        return final_edges

    def _list_transitions(self, state: str) -> Iterator[tuple[Transition, list[str]]]:
        seen: dict[str, int] = {}
        for index in self.lifecycle.outgoing[state]:
            transition = self.lifecycle.transitions[index]
            event = transition.event
            seen[event] = seen.get(event, 0) + 1
            label = event if seen[event] == 1 else f"{event} ({seen[event]})"
            yield Transition(label, event, transition.target, self.guards.get(index)), transition.action

    def _lower_state_entry(
        self, scope: Scope, state: StateEntry, data: Contract[Any], edges: OpenEdges
    ) -> OpenEdges:
        scope = scope.enter(f"{state.name}.entry")
        edges = self._lower_actions(scope, state.on_enter, data, edges)
        if not state.flow:
            return edges
        node_count = len(scope.draft.nodes)
        edges = self.flows[state.flow].lower(scope, edges)
        scope.expect(edges, self.data, f'state "{state.name}", after its flow,', self.source)
        # A nested machine overwrites the cursor's named state, which must then be restored.
        is_nested = any(isinstance(node, StateWait) for node in list(scope.draft.nodes.values())[node_count:])

        return make_output_edge(
            scope.add(
                StepNode(
                    name="(done)",
                    source=self.source,
                    action=partial(finish_entry_flow, data, state.name if is_nested else None),
                ),
                edges,
            ),
            edges,
            self.data,
        )

    def _lower_actions(
        self, scope: Scope, names: Iterable[str], data: Contract[Any], edges: OpenEdges
    ) -> OpenEdges:
        for name in names:
            if name in self.actions:
                node = build_action_node(name, self.actions[name], data)
            else:
                node = StepNode(name=name, source=self.source, action=BUILT_IN[name])
            edges = make_passthrough_edges(scope.add(node, edges), edges)
            if name in self.actions:
                self.actions[name].add_compensation(scope, node, edges)
        return edges

    def _validate(self) -> None:
        lifecycle = self.lifecycle
        problems = [
            *lifecycle.find_problems(),
            *(Problem(self.source, message) for message in self._find_code_problems()),
        ]
        guards: dict[str, str] = {}
        actions: dict[str, str] = {}
        for index, guard in self.guards.items():
            if guard.problems:
                location = lifecycle.format_location("transitions", index, "guard")
                problems += [Problem(location, f"the guard {problem}") for problem in guard.problems]
                guards = dict.fromkeys(guard.missing, location) | guards
        uses = [
            (transition.action, ("transitions", n, "action"))
            for n, transition in enumerate(lifecycle.transitions)
        ]
        for index, state in enumerate(lifecycle.states):
            uses += [(getattr(state, key), ("states", index, key)) for key in ("on_enter", "on_exit")]
            if state.flow and state.flow not in self.flows:
                suggestion = suggest_name(state.flow, self.flows) or " Add it to flows=."
                location = lifecycle.format_location("states", index, "flow")
                problems.append(Problem(location, f'unknown flow "{state.flow}".{suggestion}'))
        known = {**BUILT_IN, **self.actions}
        for names, keys in uses:
            for name in (name for name in names if name not in known):
                suggestion = (
                    suggest_name(name, known) or " Add it to actions=; `handrail stubs` writes a start."
                )
                problems.append(
                    Problem(lifecycle.format_location(*keys), f'unknown action "{name}".{suggestion}')
                )
                if name.isidentifier():
                    actions.setdefault(name, lifecycle.format_location(*keys))
        if guards or actions:
            raise UnwrittenCodeError(problems, self.data, guards, actions)
        if problems:
            raise DefinitionError(problems)

    def _find_code_problems(self) -> Iterator[str]:
        events = {transition.event for transition in self.lifecycle.transitions}
        for event in self.payloads.keys() - events:
            yield f'payloads= names the unknown event "{event}".{suggest_name(event, events)}'
        if not self.guard_timeout > 0:
            yield f"guard_timeout must be above zero, got {self.guard_timeout:g}."
        for name, function in self.functions.items():
            if "compensate" in function.options:
                yield f'the guard "{name}" has compensate=, but a guard is never undone.'
        for name, function in (*self.functions.items(), *self.actions.items()):
            yield from (f'"{name}" {problem}' for problem in function.signature.problems)
            if not _is_assignable(self.data, function.input_type):
                yield (
                    f'"{name}" takes {format_type_name(function.input_type)}, but the machine\'s data is '
                    f"{format_type_name(self.data)}. Give its class as data=."
                )
            for extra in list(function.signature.parameters.values())[1:]:
                if extra.default is extra.empty:
                    yield f'"{name}" takes "{extra.name}". It can take (data) or (data, ctx: Context).'


def _is_assignable(data: Any, expected: Any) -> bool:
    """Return whether `data` can be passed as `expected` unconverted, so a dict does not match a class."""
    if get_fields(expected) is None or is_typeddict(expected):
        return True
    return any(
        get_fields(member) is not None and not find_type_errors(member, expected)
        for member in get_union_members(data)
    )


def _index_by_name(functions: Functions) -> dict[str, Step[..., Any]]:
    if isinstance(functions, Mapping):
        return {name: step(function) for name, function in functions.items()}
    return {function_step.name: function_step for function_step in map(step, functions)}


def _list_field_names(annotation: Any) -> list[str] | None:
    fields = get_fields(annotation)
    return None if fields is None else list(fields)
