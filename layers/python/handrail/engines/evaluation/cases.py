"""Evaluates one case: reruns it, compares and scores the result, and gives the verdict."""

import inspect
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from handrail.engines.evaluation import comparison
from handrail.engines.evaluation.playback import RerunOptions
from handrail.engines.evaluation.recording import Recording, SkippedRunError
from handrail.engines.evaluation.report import MODEL_OUTAGE, CaseResult, Sample, Verdict, measure_run
from handrail.engines.evaluation.rerun import Rerun, rerun_recording
from handrail.engines.evaluation.scorers import SPENDING_LIMIT, Scorer
from handrail.engines.evaluation.values import Difference
from handrail.errors import ContractError, HandrailError, InvalidInputError
from handrail.runtime import transitions
from handrail.runtime.model_records import has_sensitive_values
from handrail.runtime.plan import Plan
from handrail.runtime.timeouts import await_result
from handrail.serialization import codec
from handrail.serialization.contracts import Contract, Payload
from handrail.serialization.markers import RedactedValue
from handrail.stores.base import Store

_ASYNC_SCORER_TIMEOUT_SECONDS = 600.0
_PASSING_STATUSES = ("completed", "waiting", "paused", "cancelled")
_MASKED_HINT = Difference("input", "", "this case has placeholders for Sensitive values; see export --reveal")


class CaseOutcome(NamedTuple):
    result: CaseResult
    before: list[Sample]
    after: list[Sample]
    has_unscored_text: bool = False


class _Trial(NamedTuple):
    differences: list[Difference]
    sample: Sample
    is_diverged: bool
    has_changed_text: bool


@dataclass(frozen=True)
class CaseEvaluator:
    """The settings that all cases of an evaluation share; see `evaluate`."""

    plan: Plan
    options: RerunOptions
    source: Store | None
    address: str
    scorers: Mapping[str, Scorer]
    min_score: float
    repeat: int

    def evaluate_case(self, recording: Recording) -> CaseOutcome:
        """Raises SkippedRunError if the case cannot be evaluated."""
        output, is_recorded = recording.turns or recording.output, recording.status is not None
        if not (is_recorded or recording.expected or self.scorers):  # any output would count as a pass
            raise SkippedRunError("without an expected output")
        baseline = self._score(recording, output, output) if output else {}
        trials: list[_Trial] = []
        for _ in range(self.repeat):
            rerun = rerun_recording(self.plan, recording, self.options, self.source, self.address)
            trials.append(self._compare_rerun(recording, rerun, baseline))
            if rerun.outage and trials[-1].differences:  # which then says nothing about the definition
                raise SkippedRunError(f"{MODEL_OUTAGE} ({rerun.outage})")
            if not rerun.has_called_model:  # so there is no variance to measure
                break
        is_passed = self._is_passed(recording.status, self._has_correction(recording), baseline)
        before = (
            [measure_run(recording.visits, recording.seconds, is_passed, baseline)] if is_recorded else []
        )
        failed = [trial for trial in trials if trial.differences]
        verdict: Verdict
        if len(failed) == len(trials):
            verdict = "diverged" if failed[0].is_diverged else "regressed"
        elif failed:
            verdict = "flaky"
        else:
            is_improved = is_recorded and not is_passed and all(trial.sample.is_passed for trial in trials)
            verdict = "improved" if is_improved else "same"
        differences = failed[0].differences + [_MASKED_HINT] * recording.is_masked if failed else []
        masked = comparison.mask_differences(differences, recording.iter_payloads())
        return CaseOutcome(
            CaseResult(recording.id, verdict, masked, len(failed), len(trials)),
            before,
            [trial.sample for trial in trials],
            not self.scorers and any(trial.has_changed_text for trial in trials),
        )

    def _compare_rerun(self, recording: Recording, rerun: Rerun, baseline: Mapping[str, float]) -> _Trial:
        differences, changed_texts = (
            comparison.list_differences(self.plan, recording, rerun),
            list[Difference](),
        )
        reference, output = recording.turns or recording.output, rerun.turns or rerun.output
        if rerun.turns and recording.expected:  # a row of a plain data set is one turn
            output = _read_first_reply(rerun.turns)
        if output and recording.expected:
            reference = comparison.complete_expected_output(self.plan, recording.expected, output)
        # Text is free only if a model may have reworded it. An expected text is meant as it is written.
        ignores_text = bool(self.scorers) or (rerun.has_called_model and not recording.expected)
        pairs = [(reference, output), *([(recording.output, rerun.output)] if recording.turns else [])]
        for before, after in pairs:
            if before and after:
                typed, texts = comparison.compare_outputs(
                    self.plan, before, after, is_conversation=after is rerun.turns
                )
                differences += typed if ignores_text else typed + texts
                changed_texts += texts
        scores = self._score(recording, reference, output) if output else {}
        for name, score in scores.items():
            if score < self.min_score and score < baseline.get(name, 1):
                recorded = f"{baseline[name]:.2f}" if name in baseline else None
                message = f'the score of "{name}" is below {self.min_score:g}'
                differences.append(Difference("score", "", message, recorded, f"{score:.2f}"))
        if differences:  # for context
            differences += changed_texts
        is_passed = not differences and self._is_passed(rerun.status, rerun.was_corrected, scores)
        sample = measure_run(rerun.visits, rerun.seconds, is_passed, scores)
        return _Trial(
            list(dict.fromkeys(differences)),
            sample,
            bool(rerun.divergence),
            ignores_text and bool(changed_texts),
        )

    def _is_passed(self, status: str | None, was_corrected: bool, scores: Mapping[str, float]) -> bool:
        meets_min_score = all(score >= self.min_score for score in scores.values())
        return status in _PASSING_STATUSES and not was_corrected and meets_min_score

    @staticmethod
    def _has_correction(recording: Recording) -> bool:
        return any(assignment.is_edit for assignment in recording.assignments) or any(
            visit.correction or visit.is_escalated or visit.is_rejected for visit in recording.visits
        )

    def _score(self, recording: Recording, reference: Payload | None, output: Payload) -> dict[str, float]:
        if recording.backfill:  # its output is that of the swarm, and not of the workflow
            return {}
        return {name: self._call_scorer(name, recording, reference, output) for name in self.scorers}

    def _call_scorer(
        self, name: str, recording: Recording, reference: Payload | None, output: Payload
    ) -> float:
        value = _read_value(self.plan.input, recording.input)
        outputs = (payload and _read_value(self.plan.output, payload) for payload in (reference, output))
        # A scorer sees Sensitive values, and may quote them in a form that masking does not recognize.
        arguments = list(filter(None, (recording.input, reference, output)))
        is_sensitive = any(map(has_sensitive_values, arguments))
        try:
            with SPENDING_LIMIT.set(self.options.spending):
                score = self.scorers[name](value, *outputs)
                if inspect.iscoroutine(score):
                    score = await_result(score, _ASYNC_SCORER_TIMEOUT_SECONDS)
        except SkippedRunError:
            raise
        except Exception as error:
            hides_message = is_sensitive and not isinstance(error, HandrailError)
            problem = f"raised {_locate_error(error) if hides_message else transitions.describe_error(error)}"
        else:
            if isinstance(score, int | float) and 0 <= score <= 1:
                return float(score)
            description = f"a value of type {type(score).__name__}" if is_sensitive else f"{score!r:.60}"
            problem = f"must return a bool or a number from 0 to 1, not {description}"
        payloads = [*arguments, *recording.iter_payloads()]
        [masked] = comparison.mask_differences([Difference("score", "", problem)], payloads)
        raise InvalidInputError(f'scorer "{name}", on case "{recording.id}", {masked.message}')


def _locate_error(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {frame.filename}:{frame.lineno}"


def _read_value(contract: Contract[Any], payload: Payload) -> Any:
    """Return the typed value, or plain data if today's type no longer accepts it."""
    try:
        return contract.deserialize(Payload(payload.data, payload.type))
    except ContractError:
        return payload.decode()


def _read_first_reply(turns: Payload) -> Payload:
    return Payload.from_value(next((turn["reply"] for turn in codec.decode(turns.data, RedactedValue)), ""))
