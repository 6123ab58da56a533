"""The run-time action of an `IntentRouter`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from handrail.errors import NotFoundError
from handrail.journal.info import CanaryInfo
from handrail.patterns.intent_queue import LabellingQueue, derive_entry_id, enqueue
from handrail.patterns.intent_router.label_index import LabelIndex
from handrail.patterns.intent_router.models import Decision, UnknownIntentError
from handrail.patterns.intent_router.published import LiveExampleSets
from handrail.patterns.intent_router.tiers import MAX_TEXT_LENGTH, Tiers
from handrail.patterns.metrics import measure_routing
from handrail.patterns.record_info import RoutingInfo
from handrail.patterns.router.actions import make_label_supplier
from handrail.rules.canary import CANARY, choose_arm
from handrail.runtime.frame import Frame
from handrail.runtime.plan import Outcome
from handrail.serialization import codec
from handrail.serialization.masking import MASK


@dataclass(frozen=True)
class Decider:
    """The action of an intent router's node. Commands find a workflow's intent routers by this type."""

    name: str
    labels: list[str]
    default: str | None
    arms: Sequence[Tiers]  # the second, if any, is the canary
    canary_percent: float
    text_path: Sequence[str]
    example_sets: LiveExampleSets
    label_index: LabelIndex

    @property
    def canary(self) -> str | None:
        """The id of the compared pair of versions, so that a change to either resets the statistics."""
        return "-".join(arm.version[:8] for arm in self.arms) if len(self.arms) > 1 else None

    def prepare(self) -> list[Path]:
        return list(dict.fromkeys(path for arm in self.arms for path in arm.prepare()))

    def __call__(self, frame: Frame) -> Outcome:
        lane, payload = frame.lane, frame.get_payload()
        examples, canary_info = self.example_sets.select_for_run(
            lane.store, frame.plan.name, frame.node.path, lane.run_id
        )
        frame.info |= canary_info.stored
        if examples is not self.example_sets.load_deployed():
            frame.info |= RoutingInfo(examples_hash=examples.sha256).stored
        tiers = examples.arms[0]
        if canary := self.canary:
            arm = choose_arm(lane.run_id, canary, self.canary_percent)
            frame.info |= CanaryInfo(name=canary, arm=arm).stored
            tiers = examples.arms[arm == CANARY]
        text = self.extract_text(payload.decode())
        queued = (text or "").strip()[:MAX_TEXT_LENGTH]
        # Labels point into the journals of other runs, which the temporary store of a rerun lacks.
        label_store = getattr(lane.store, "source", None) or lane.store
        label = self.label_index.find_label(label_store, self._get_router_id(frame), queued)
        if label in self.labels:
            decision = Decision(label, "label", 1.0)
        else:
            decision = tiers.decide(text or "", frame, self._get_router_id(frame))
        frame.info |= RoutingInfo(
            tier=decision.tier, confidence=decision.confidence, router=tiers.version
        ).stored
        if decision.skipped:
            frame.info |= RoutingInfo(skipped_tiers=decision.skipped).stored
        if decision.label:
            return Outcome(label=decision.label, metrics=measure_routing(decision.label, decision.tier))
        if queued:
            is_sensitive = self.extract_text(codec.decode(payload.data, lambda _: MASK)) != text
            enqueue(
                frame,
                self._get_router_id(frame),
                self.labels,
                queued,
                decision.guess,
                is_sensitive=is_sensitive,
            )
        if self.default is None:
            frame.info |= RoutingInfo(tier="human").stored
            message = "no tier is sure what this text is about" if queued else "there is no text to route by"
            raise UnknownIntentError(message, labels=self.labels, guess=decision.guess)
        return Outcome(label=self.default, metrics=measure_routing(self.default, decision.tier))

    def supply(self, frame: Frame, label: Any) -> Outcome:
        """Accept a route from a person, and label the queued text with it."""
        outcome = make_label_supplier(self.labels)(frame, label)
        with suppress(NotFoundError):
            LabellingQueue(frame.lane.store).label(
                self._get_router_id(frame), derive_entry_id(frame), label, None
            )
        outcome.info = RoutingInfo(tier="human", confidence=None).stored
        outcome.metrics = measure_routing(label, "human")
        return outcome

    def _get_router_id(self, frame: Frame) -> str:
        return f"{frame.plan.name}.{self.name}"

    def extract_text(self, value: Any) -> str | None:
        """Return the text at `text_path` in `value`, or raise UnknownIntentError."""
        for name in self.text_path:
            if value is None or isinstance(value, str):
                break
            value = value.get(name, ...) if isinstance(value, dict) else ...
        if value is None or isinstance(value, str):
            return value
        message = f'the value has no text in "{".".join(self.text_path)}". Say where it is with text=.'
        raise UnknownIntentError(message, labels=self.labels)
