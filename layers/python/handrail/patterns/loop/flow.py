"""Lowers a `Loop`: validate a draft, fix its invalid fields, and validate again."""

from dataclasses import replace
from typing import Any, Literal

from handrail.definition.flow import Flow, FlowLike, as_flow, as_validator
from handrail.definition.scope import OpenEdges, Scope, get_edge_type, make_output_edge
from handrail.patterns.loop.actions import LoopActions
from handrail.patterns.loop.violations import expect_report
from handrail.runtime.plan import PURE, Profile, StepNode
from handrail.serialization.type_compatibility import get_fields


class Loop(Flow):
    """Validates and fixes a draft repeatedly, and returns the first draft that passes.

    Args:
        validate: Takes the draft, and returns `list[Violation]` or a dict with `status` and `errors`.
        fix: Takes a `FixRequest` and returns a draft. Only changes to fields that a violation names are kept.
        max_iterations: The maximum number of fixes.
        on_exhausted: What follows if no draft passes: "fail", "human", or a flow that takes the draft or an
            `Exhausted`.
        name: The loop's name; by default derived from that of `validate`.

    Raises:
        LoopExhaustedError: At run time, no draft passes and `on_exhausted` is not a flow.
    """

    def __init__(
        self,
        validate: FlowLike,
        fix: FlowLike,
        max_iterations: int = 3,
        *,
        on_exhausted: FlowLike | Literal["fail", "human"] = "fail",
        name: str | None = None,
    ) -> None:
        super().__init__()
        self.validate, self.fix, self.max_iterations = as_validator(validate), as_flow(fix), max_iterations
        self.on_exhausted = on_exhausted if isinstance(on_exhausted, str) else as_flow(on_exhausted)
        self.name = name or f"{getattr(self.validate, 'name', 'fix')}_loop"

    @property
    def input_type(self) -> Any:
        return self.validate.input_type

    def lower(self, scope: Scope, entry: OpenEdges) -> OpenEdges:
        description, source = f'loop "{self.name}"', self.source
        if not isinstance(self.max_iterations, int) or self.max_iterations < 1:
            scope.report_problem(
                source, f"{description} needs max_iterations of 1 or more, got {self.max_iterations!r}."
            )
        draft_type = self._infer_draft_type(get_edge_type(entry))
        scope.expect(entry, draft_type, description, source)
        loop_scope = scope.enter(self.name, loop=True)
        actions = LoopActions(
            loop_scope.path,
            scope.build_contract(draft_type, description, source),
            self.max_iterations,
            self.on_exhausted,
        )

        start = loop_scope.add(StepNode(name="start", source=source, action=actions.start), entry)
        drafts = tuple(
            replace(edge, producer="the loop's draft is")
            for edge in make_output_edge(start, entry, draft_type)
        )
        reports = self.validate.lower(loop_scope, drafts)
        expect_report(loop_scope, reports, description, source)
        evaluate = loop_scope.add(
            StepNode(name="judge", source=source, action=actions.evaluate_report), reports
        )
        output_types = {"passed": draft_type, "fix": actions.request, "exhausted": draft_type}
        if isinstance(self.on_exhausted, Flow) and not actions.fallback_accepts_draft:
            output_types["exhausted"] = actions.exhausted.annotation
        routes = loop_scope.add_branch(
            "verdict",
            evaluate,
            {
                label: tuple(
                    replace(edge, producer=f"{description} gives")
                    for edge in make_output_edge(evaluate, reports, output_type)
                )
                for label, output_type in output_types.items()
            },
        )

        fixes = self.fix.lower(loop_scope, routes["fix"])
        scope.expect(fixes, self.input_type or draft_type, description, source)
        actions.exact_input, actions.exact_fix = (
            get_edge_type(entry) == draft_type,
            get_edge_type(fixes) == draft_type,
        )
        loop_scope.add(
            StepNode(name="confine", source=source, action=actions.restrict_fix), fixes
        ).next = start.next

        if isinstance(self.on_exhausted, Flow):
            return routes["passed"] + self.on_exhausted.lower(
                replace(loop_scope, loops=scope.loops), routes["exhausted"]
            )
        if self.on_exhausted not in ("fail", "human"):
            scope.report_problem(
                source,
                f'{description} needs on_exhausted to be "fail", "human" or a flow, '
                f"got {self.on_exhausted!r}.",
            )
        exhausted_node = StepNode(
            name="exhausted",
            source=source,
            action=actions.handle_exhausted,
            supply=actions.supply,
            profile=Profile(),
            policy=PURE,
        )
        exhausted_node.output = actions.draft  # the human task's form is generated from it
        loop_scope.add(exhausted_node, routes["exhausted"]).next = start.next
        return routes["passed"]

    def _infer_draft_type(self, incoming_type: Any) -> Any:
        """Prefer `incoming_type` if the validator reads only some of its fields, so that none is lost."""
        expected_type = self.input_type
        if expected_type is None or expected_type is Any:
            return incoming_type
        incoming_fields, expected_fields = get_fields(incoming_type), get_fields(expected_type)
        return (
            incoming_type
            if incoming_fields
            and (expected_fields is None or incoming_fields.keys() > expected_fields.keys())
            else expected_type
        )
