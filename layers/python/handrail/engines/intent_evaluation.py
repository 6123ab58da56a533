"""Measures an intent router on labelled texts."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from handrail.definition.flow import Flow
from handrail.definition.scope import OpenEdges, Scope, make_passthrough_edges
from handrail.definition.workflow import Workflow
from handrail.engines.intent_scores import Evaluation, score_tiers
from handrail.engines.local import LocalEngine
from handrail.errors import HandrailError
from handrail.patterns.intent_router.examples import Example
from handrail.patterns.intent_router.models import Decision
from handrail.patterns.intent_router.tiers import Tiers
from handrail.runtime.frame import Frame
from handrail.runtime.model_settings import MAX_STEP_SECONDS
from handrail.runtime.plan import Outcome, Policy, Profile, StepNode


def evaluate(tiers: Tiers, labelled: Sequence[Example], *, model: bool = True) -> Evaluation:
    return score_tiers(tiers, labelled, partial(_decide_in_runs, tiers) if model and tiers.model else None)


def _decide_in_runs(tiers: Tiers, texts: Sequence[str]) -> Iterator[Decision]:
    """Decide each text in a run on a temporary store, since a model call needs a run."""
    flow = _EvaluationFlow(tiers)
    workflow = Workflow("evaluation", flow)
    with TemporaryDirectory() as directory, LocalEngine(Path(directory) / "runs.db") as engine:
        for text in texts:
            if error := engine.run(workflow, text).error:
                raise HandrailError(error.message)
            yield flow.decision


class _EvaluationFlow(Flow):
    decision: Decision

    def __init__(self, tiers: Tiers) -> None:
        super().__init__()
        self.tiers = tiers

    @property
    def input_type(self) -> Any:
        return str

    def lower(self, scope: Scope, entry: OpenEdges) -> OpenEdges:
        def decide_intent(frame: Frame) -> Outcome:
            self.decision = self.tiers.decide(frame.get_payload().decode(), frame)
            return Outcome()

        node = StepNode(
            name="decide", action=decide_intent, profile=Profile(), policy=Policy(MAX_STEP_SECONDS)
        )
        return make_passthrough_edges(scope.add(node, entry), entry)
