"""Builds a plan while a workflow is lowered, and collects its definition problems."""

import operator
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, NamedTuple

from handrail.errors import Problem
from handrail.runtime.budgets.limits import Limits
from handrail.runtime.plan import Branch, Catch, Fork, Node, StepNode
from handrail.serialization.annotations import format_type_name
from handrail.serialization.contracts import Contract, get_contract
from handrail.serialization.type_compatibility import find_missing_fields, find_type_errors


@dataclass(frozen=True)
class OpenEdge:
    """An edge that has no target yet, and what is known about the value that will travel along it."""

    link: Callable[[str], None]
    type: Any
    producer: str  # completes "... returns Quote", as in '"price" returns'
    earlier: frozenset[object] = frozenset()  # the steps that have run on every path to this edge
    inferred: bool = False  # the value is the workflow's input, whose type was not declared
    # Registers, with the node that stores the value, a reader's annotation that has Sensitive parts.
    add_private_reader: Callable[[Any], None] = lambda annotation: None


OpenEdges = tuple[OpenEdge, ...]


class InputReader(NamedTuple):
    """A consumer of a `field` of the workflow's input that the inferred input type would drop."""

    actual: Any
    expected: Any
    field: str
    name: str
    source: str


@dataclass
class PlanBuilder:
    """The plan under construction, shared by all scopes of one workflow."""

    nodes: dict[str, Node] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    names: Counter[str] = field(default_factory=Counter)
    readers: list[InputReader] = field(default_factory=list)
    untyped_reads: dict[str, list[str]] = field(default_factory=dict)  # see Plan
    contracts: list[Contract[Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Scope:
    """A position in the plan. Patterns derive their parts' scopes with `enter` or `dataclasses.replace`."""

    draft: PlanBuilder
    path: str = ""
    position: int | None = None
    loops: tuple[str, ...] = ()
    catches: tuple[Catch, ...] = ()
    budgets: tuple[tuple[str, Any], ...] = ()
    exits: list[OpenEdge] = field(default_factory=list)  # edges that end the lane early
    is_branch: bool = False  # whether its nodes run in a child lane
    is_awaited_call: bool = False  # whether code continues with the lane's result, even one from `exits`
    finish: Callable[[Scope, OpenEdges], None] | None = None  # where Finish leads, inside a nested workflow

    def enter(self, name: str, *, loop: bool = False) -> Scope:
        """Return a nested scope. Its `path` is unique, so it can name loops and slots."""
        path = self._make_unique_path(name)
        return replace(self, path=path, loops=(*self.loops, path) if loop else self.loops)

    def report_problem(self, source: str, message: str) -> None:
        self.draft.problems.append(Problem(source, message))

    def add[N: Node](self, node: N, after: Iterable[OpenEdge]) -> N:
        """Add `node` at a unique path in this scope, as the target of the edges `after`."""
        after = tuple(after)
        node.path, node.position = self._make_unique_path(node.name), self.position
        node.input_types = tuple(edge.type for edge in after)
        node.loops, node.catches, node.budgets = self.loops, self.catches, self.budgets
        if isinstance(node, StepNode) and node.policy.budget is not None:
            self._apply_step_budget(node, node.policy.budget)
        self.draft.nodes[node.path] = node
        link(after, node)
        return node

    def add_branch(
        self,
        name: str,
        after: Node,
        edges: dict[str, OpenEdges],
        titles: dict[str, str] | None = None,
        *,
        graph_route: str | None = None,
    ) -> dict[str, OpenEdges]:
        """Add a Branch after a node. `edges` describes each label's value; returns each label's edges.

        `titles` has the words that a diagram shows for labels that are internal to the pattern. With
        `graph_route`, it omits `after` and shows only that label's edge.
        """
        branch = self.add(
            Branch(
                name=name,
                source=after.source,
                routes=dict.fromkeys(edges),
                titles=titles or {},
                graph_route=graph_route,
            ),
            (),
        )
        after.next = branch.path
        return {
            label: tuple(
                replace(edge, link=partial(branch.routes.__setitem__, label)) for edge in labeled_edges
            )
            for label, labeled_edges in edges.items()
        }

    def enter_child(self, fork: Fork, entry: str, edges: OpenEdges) -> tuple[Scope, OpenEdges]:
        """Return the scope and entry edges of a fork's child lanes, whose last edges need no target."""
        fork.entries[entry] = None
        start = tuple(replace(edge, link=partial(fork.entries.__setitem__, entry)) for edge in edges)
        inner = replace(self.enter(entry), loops=(), catches=(), position=None, exits=[], finish=None)
        return replace(inner, is_branch=True, is_awaited_call=False), start

    def expect(self, edges: OpenEdges, expected: Any, consumer: str, source: str) -> None:
        """Report each incompatibility between the types of `edges` and `expected`."""
        for edge in edges:
            if edge.inferred and (fields := find_missing_fields(edge.type, expected)):
                self.draft.readers.append(InputReader(edge.type, expected, fields[0], consumer, source))
                continue
            if edge.inferred and self._is_sensitive(expected) and not self._is_sensitive(edge.type):
                self.report_problem(
                    source,
                    f"{consumer} reads Sensitive fields from the workflow's input, which would be recorded "
                    f"unmasked as {format_type_name(edge.type)}. Pass an input= type that marks them.",
                )
            if expected != edge.type and expected not in getattr(edge.type, "__mro__", ()):
                self._add_reader(edge, expected, consumer)
            for requirement, detail in find_type_errors(edge.type, expected):
                self.report_problem(
                    source,
                    f"{consumer} needs {requirement}, "
                    f"but {edge.producer} {format_type_name(edge.type)}{detail}",
                )

    def _add_reader(self, edge: OpenEdge, expected: Any, consumer: str) -> None:
        """Record that `consumer` reads the value of `edge` as `expected`, which is not its writer's type."""
        scratch = Scope(PlanBuilder())  # a type that cannot be stored is reported where it is used
        writer, reader = (scratch.build_contract(annotation, "", "") for annotation in (edge.type, expected))
        if reader.private:
            edge.add_private_reader(expected)
        if writer.has_untyped_parts and reader.field_names:
            reads = self.draft.untyped_reads
            reads[consumer] = sorted(reader.field_names.union(reads.get(consumer, ())))

    def build_contract(self, annotation: Any, description: str, source: str) -> Contract[Any]:
        """Return the contract for `annotation`, or report a problem and return the contract for Any."""
        try:
            contract = get_contract(annotation)
            contract.adapter.rebuild()
        except Exception as error:
            cause = str(error).splitlines()[0].split(". ")[0].rstrip(".")
            suggestion = "Use a pydantic model, a dataclass or a plain type."
            self.report_problem(
                source,
                f"{description} uses {format_type_name(annotation)}, which cannot be stored: "
                f"{cause}. {suggestion}",
            )
            return get_contract(Any)
        for name in contract.list_excluded_fields():
            self.report_problem(
                source,
                f'{description} uses {format_type_name(annotation)}, whose field "{name}" has '
                "exclude=True and would be lost between steps. Remove that, or mark the field Sensitive.",
            )
        self.draft.contracts.append(contract)
        return contract

    @staticmethod
    def _is_sensitive(annotation: Any) -> bool:
        """Return whether `annotation` has a Sensitive part. Its problems are reported where it is used."""
        return Scope(PlanBuilder()).build_contract(annotation, "", "").private

    def _apply_step_budget(self, node: StepNode, budget: object) -> None:
        if not isinstance(budget, Limits):
            message = f'step "{node.name}" needs a Budget as budget=, not {budget!r:.40}.'
            self.report_problem(node.source, message)
            return
        node.budgets = (*node.budgets, (node.path, budget))
        if budget.window:
            from handrail.runtime.budgets.shared_accounts import require_step_budget

            node.action = require_step_budget(node.action)

    def _make_unique_path(self, name: str) -> str:
        path = f"{self.path}/{name}" if self.path else name
        while True:
            self.draft.names[path] += 1
            if self.draft.names[path] == 1:
                return path
            path = f"{path}#{self.draft.names[path]}"


def link(edges: Iterable[OpenEdge], node: Node) -> None:
    """Make `node` the target of `edges`. Linking to an earlier node creates a loop."""
    for edge in edges:
        edge.link(node.path)


def make_output_edge(node: Node, entry: OpenEdges, output: Any, step: object = None) -> OpenEdges:
    """Create the edge out of a node that produces a value of type `output`."""
    earlier = get_guaranteed_steps(entry) | {step} if step else get_guaranteed_steps(entry)
    link, producer = partial(setattr, node, "next"), f'"{node.name}" returns'
    return (OpenEdge(link, output, producer, earlier, add_private_reader=node.private_readers.append),)


def make_passthrough_edges(node: Node, entry: OpenEdges) -> OpenEdges:
    """Create the edges out of a node that leaves the value unchanged."""
    distinct = {(repr(edge.type), edge.producer): edge for edge in entry}.values()
    earlier = get_guaranteed_steps(entry)
    link = partial(setattr, node, "next")

    def merge_equal_edges(edge: OpenEdge) -> OpenEdge:
        equal_edges = [other for other in entry if (other.type, other.producer) == (edge.type, edge.producer)]
        return replace(
            edge, link=link, earlier=earlier, add_private_reader=partial(add_private_reader, equal_edges)
        )

    return tuple(map(merge_equal_edges, distinct))


def add_private_reader(edges: Iterable[OpenEdge], annotation: Any) -> None:
    """Store the values of `edges` with marks on the parts that are Sensitive in `annotation`."""
    for edge in edges:
        edge.add_private_reader(annotation)


def get_guaranteed_steps(edges: OpenEdges) -> frozenset[object]:
    return frozenset.intersection(*(edge.earlier for edge in edges)) if edges else frozenset()


def get_edge_type(edges: Iterable[OpenEdge]) -> Any:
    """Return the union of the types of `edges`."""
    types: list[Any] = []
    for edge in edges:
        if edge.type not in types:
            types.append(edge.type)
    return Any if not types or Any in types else reduce(operator.or_, types)
