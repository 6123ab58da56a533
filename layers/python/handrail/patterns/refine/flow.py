"""Lowers a `Refine`: revise a draft in rounds until it converges, is verified, or exhausts its budget."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from handrail.definition.budget import Budget, apply_budget
from handrail.definition.exits import Pass
from handrail.definition.flow import Flow, FlowLike, as_flow, as_validator
from handrail.definition.model_settings import check_price
from handrail.definition.scope import OpenEdge, OpenEdges, Scope, get_edge_type, link, make_output_edge
from handrail.errors import BudgetExceededError, InvalidInputError
from handrail.models.embedders import Embedder, LocalEmbedder, resolve_embedder
from handrail.patterns.approval.flow import Approval
from handrail.patterns.refine.actions import RefineActions
from handrail.patterns.refine.models import Check, Draft, Round
from handrail.runtime.budgets.limits import Limits
from handrail.runtime.frame import Frame
from handrail.runtime.model_profile import ModelProfile
from handrail.runtime.plan import PURE, Catch, Outcome, Profile, StepNode
from handrail.serialization.annotations import format_type_name, get_union_members

DEFAULT_BUDGET = Budget(tokens=5_000, seconds=30)


class Refine(Flow):
    """Revises a draft in rounds, and returns a `Refined`.

    Args:
        *rounds: Flows that take a `Round` and return a `Draft`. They run in order, and the last repeats.
        gather: Takes the `Round` before it runs, and returns its material as `list[str]`.
        check: Takes each new draft or its `Round`, and returns a `Check` or a bool.
        facts: Verified facts that every round receives.
        similarity: The similarity of consecutive drafts above which they have converged.
        confidence: The minimum confidence at which a verified draft is final.
        embedder: The embedder that measures similarity; by default HANDRAIL_EMBEDDER. Without one, the texts
            are compared by their characters.
        budget: Limits for all rounds together. When it is exhausted, the best draft is returned.
        max_rounds: The maximum number of rounds.
        review: The approval for a human review. Approving accepts the draft; the comment of a rejection goes
            to the next round.
        review_from: The first round after which an unfinished draft is reviewed, or None.
        max_uncertain: The number of uncertain claims above which a draft is reviewed, or None.
        name: The name of this part of the workflow.

    Raises:
        BudgetExceededError: At run time, the budget is exhausted before the first draft.
    """

    def __init__(
        self,
        *rounds: FlowLike,
        gather: FlowLike | None = None,
        check: FlowLike | None = None,
        facts: Sequence[str] = (),
        similarity: float = 0.92,
        confidence: float = 0.9,
        embedder: str | None = None,
        budget: Budget = DEFAULT_BUDGET,
        max_rounds: int = 10,
        review: Approval | None = None,
        review_from: int | None = 4,
        max_uncertain: int | None = 5,
        name: str = "refine",
    ) -> None:
        super().__init__()
        self.rounds = tuple(map(as_flow, rounds))
        self.gather = None if gather is None else as_flow(gather)
        self.check = None if check is None else as_validator(check)
        self.facts = (facts,) if isinstance(facts, str) else tuple(facts)
        self.similarity, self.confidence, self.embedder = similarity, confidence, embedder
        self.budget, self.max_rounds, self.name = budget, max_rounds, name
        self.review = review or Approval("review", roles=["reviewer"], requester_may_approve=True)
        self.review_from, self.max_uncertain = review_from, max_uncertain
        self._description = f'refine "{name}"'

    @property
    def input_type(self) -> Any:
        input_types = [flow.input_type for flow in self.rounds]
        request = next(
            (
                annotation.model_fields["request"].annotation
                for annotation in input_types
                if _is_subclass(annotation, Round)
            ),
            Any,
        )
        return Any if isinstance(request, TypeVar) else request

    def lower(self, scope: Scope, entry: OpenEdges) -> OpenEdges:
        description, source = self._description, self.source
        for problem in self._find_problems():
            scope.report_problem(source, f"{description} {problem}")
        request = get_edge_type(entry) if self.input_type is Any else self.input_type
        scope.expect(entry, request, description, source)
        scope = apply_budget(scope.enter(self.name, loop=True), self.budget)
        budget_catch = Catch(frozenset({BudgetExceededError.__name__}))
        round_scope = replace(scope, catches=(budget_catch, *scope.catches))
        embedder = self._resolve_embedder(scope)
        if embedder and embedder.paid:
            check_price(scope, embedder.name, description, source)
        rounds = RefineActions(self, scope.path, scope.build_contract(request, description, source), embedder)

        def add_step(name: str, action: Callable[[Frame], Outcome], after: OpenEdges) -> StepNode:
            return scope.add(StepNode(name=name, source=source, action=action), after)

        def make_edges(node: StepNode, annotation: Any) -> OpenEdges:
            return (replace(make_output_edge(node, entry, annotation)[0], producer=f"{description} gives"),)

        any_round = Round.__class_getitem__((rounds.request.annotation, Any))
        open_node = input_node = add_step(
            "open", rounds.open_round, make_edges(add_step("start", rounds.start, entry), Any)
        )
        if self.gather:
            material = self.gather.lower(round_scope, make_edges(open_node, any_round))
            scope.expect(material, list[str], description, source)
            input_node = add_step("add_material", rounds.add_material, material)
        phases = {str(number): make_edges(input_node, any_round) for number in range(1, len(self.rounds) + 1)}
        titles = {number: f"round {number}" for number in phases}
        starts = (
            scope.add_branch("round", input_node, phases, titles).values()
            if len(phases) > 1
            else phases.values()
        )
        drafts = tuple(
            edge
            for flow, start in zip(self.rounds, starts, strict=True)
            for edge in flow.lower(round_scope, start)
        )
        rounds.set_draft_contract(
            scope.build_contract(self._infer_draft_type(scope, drafts), description, source)
        )

        profile = Profile()
        if embedder and embedder.models:
            profile = ModelProfile("agents", models=embedder.models, embedders=(embedder,))
        action: Any = partial(rounds.compare)
        if isinstance(embedder, LocalEmbedder):  # Lambda cannot download it, so the bundler copies it
            action.prepare = embedder.copy_for_deployment
        compare = StepNode(name="compare", source=source, action=action, profile=profile, policy=PURE)
        # No time limit here, so that a draft that finished just before the deadline is kept.
        untimed_budgets = tuple(
            (
                path,
                Limits(
                    tokens=limits.tokens, dollars=limits.dollars, calls=limits.calls, prices=limits.prices
                ),
            )
            if path == scope.path and limits.seconds is not None
            else (path, limits)
            for path, limits in scope.budgets
        )
        replace(round_scope, budgets=untimed_budgets).add(compare, drafts)
        checked = make_edges(compare, rounds.draft.annotation)
        if self.check:
            if _is_subclass(self.check.input_type, Round):
                checked = make_edges(
                    add_step("show_round", rounds.build_checker_input, checked), rounds.round.annotation
                )
            check_edges = self.check.lower(round_scope, checked)
            scope.expect(check_edges, Check | bool, description, source)
            checked = make_edges(add_step("keep_check", rounds.record_check, check_edges), Any)

        results: list[OpenEdge] = []

        def add_decision(node: StepNode, *extra_labels: str) -> OpenEdges:
            """Branch to another round or to the result, and return the edges of `extra_labels`."""
            routes = dict.fromkeys(("again", "done"), make_edges(node, rounds.refined.annotation))
            routes |= dict.fromkeys(extra_labels, make_edges(node, rounds.review.annotation))
            routes = scope.add_branch(f"{node.name}?", node, routes, {"again": "next round"})
            link(routes["again"], open_node)
            results.extend(routes["done"])
            return tuple(edge for label in extra_labels for edge in routes[label])

        if self.review_from is None and self.max_uncertain is None:
            add_decision(add_step("weigh", rounds.check_termination, checked))
        else:
            approved, declined = self._lower_review(
                scope, add_decision(add_step("weigh", rounds.check_termination, checked), "review")
            )
            results.extend(
                make_edges(add_step("accepted", rounds.handle_accepted, approved), rounds.refined.annotation)
            )
            add_decision(add_step("sent_back", rounds.handle_rejected, declined))
        exhausted_node = add_step("ran_out", rounds.handle_budget_exhausted, ())
        budget_catch.target = exhausted_node.path
        add_decision(exhausted_node)
        return tuple(results)

    def _lower_review(self, scope: Scope, entry: OpenEdges) -> tuple[OpenEdges, OpenEdges]:
        """Return the edges after approval, and those after rejection or expiry, which do not end the run."""
        approval, declined = copy(self.review), list[OpenEdge]()
        outcomes = ("rejected",) if approval.timeout is None else ("rejected", "expired")
        approval.branches = {label: Pass() for label in outcomes}
        return approval.lower(replace(scope, exits=declined, is_awaited_call=False), entry), tuple(declined)

    def _infer_draft_type(self, scope: Scope, drafts: OpenEdges) -> Any:
        invalid_edges = [
            edge
            for edge in drafts
            if not all(_is_subclass(annotation, Draft) for annotation in get_union_members(edge.type))
        ]
        for edge in invalid_edges:
            message = f"needs a Draft or a subclass of it, but {edge.producer} {format_type_name(edge.type)}."
            scope.report_problem(self.source, f"{self._description} {message}")
        return Draft if invalid_edges or not drafts else get_edge_type(drafts)

    def _resolve_embedder(self, scope: Scope) -> Embedder | None:
        try:
            return resolve_embedder(self.embedder, beside=self.file.parent)
        except InvalidInputError as error:
            scope.report_problem(self.source, f"{self._description}: {error}")
            return None

    def _find_problems(self) -> Iterator[str]:
        if not 1 <= len(self.rounds) <= self.max_rounds:
            yield (
                "needs at least one round, and no more than max_rounds; "
                f"got {len(self.rounds)} rounds and max_rounds={self.max_rounds}."
            )
        if not (0 <= self.similarity <= 1 and 0 <= self.confidence <= 1):
            yield (
                "needs similarity and confidence between 0 and 1; "
                f"got similarity={self.similarity} and confidence={self.confidence}."
            )
        if self.review.branches or self.review.when:
            yield "decides when to pause and what follows. Remove when, on_reject and on_expire."


def _is_subclass(annotation: Any, model: type) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, model)
