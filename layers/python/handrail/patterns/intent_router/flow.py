"""Lowers an `IntentRouter`, which routes free text to one of a closed set of labels."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Unpack

from pydantic import BaseModel

from handrail.clock import to_seconds
from handrail.definition.flow import Flow, FlowLike, as_flow
from handrail.definition.model_settings import check_models, check_price
from handrail.definition.scope import OpenEdges, Scope, get_edge_type
from handrail.errors import DefinitionError, InvalidInputError, Problem
from handrail.models.embedders import resolve_embedder
from handrail.patterns.intent_router.actions import Decider
from handrail.patterns.intent_router.examples import read_examples, read_keywords, read_synonyms
from handrail.patterns.intent_router.label_index import LabelIndex
from handrail.patterns.intent_router.models import Decision, IntentOptions
from handrail.patterns.intent_router.published import LiveExampleSets
from handrail.patterns.intent_router.tiers import Tiers
from handrail.patterns.intent_router.words import Synonyms
from handrail.patterns.router.flow import add_routes
from handrail.runtime.model_profile import ModelProfile
from handrail.runtime.model_settings import MAX_STEP_SECONDS, ModelSettings
from handrail.runtime.plan import Policy, StepNode
from handrail.serialization.annotations import get_union_members
from handrail.serialization.type_compatibility import unwrap_annotation
from handrail.suggestions import suggest_name

_DEFAULT_REFRESH_SECONDS = 60
_OVERHEAD_SECONDS = 10
_EMBEDDING_MEMORY_MB = 1024
_EMBEDDING_SECONDS = 120  # enough to fit on first use


class IntentRouter(Flow):
    """Routes its input, unchanged, by the intent of a text.

    The first tier that meets its threshold decides: cache, classifier, model, keywords. If none does, the
    text is queued for labelling, and an equal text then follows its label.

    Args:
        name: The node's name.
        routes: The flow for each label.
        default: The label to use if no tier decides. Without it, the run waits for a person.
        text: The dotted path of the input field that holds the text.
        **options: See `IntentOptions`.
    """

    def __init__(
        self,
        name: str,
        *,
        routes: Mapping[str, FlowLike],
        default: str | None = None,
        text: str | None = None,
        **options: Unpack[IntentOptions],
    ) -> None:
        super().__init__()
        self.name, self.default, self.text, self.options = name, default, text, options
        self.routes = {label: as_flow(flow) for label, flow in routes.items()}
        self.changes: IntentOptions | None = None
        self.percent = 0.0

    def with_canary(self, percent: float, **changes: Unpack[IntentOptions]) -> IntentRouter:
        """Return a copy of this router that decides some runs with different options.

        Args:
            percent: The percentage of runs, chosen by a hash of the run id, that use `changes`.
            **changes: The options to override.

        Returns:
            The new router.
        """
        router = copy.copy(self)
        router.percent, router.changes = percent, changes
        return router

    def classify(self, text: str) -> Decision:
        """Classify a text outside a run, without calling the model.

        Args:
            text: The text to classify.

        Returns:
            The decision, whose `label` is None if no tier met its threshold.

        Raises:
            DefinitionError: The router's options or files are invalid.
        """
        return self.tiers.decide(text)

    @cached_property
    def tiers(self) -> Tiers:
        return self._load_tiers(self.options, "fitted")

    @property
    def input_type(self) -> Any:
        input_types = (flow.input_type for flow in self.routes.values())
        return next((annotation for annotation in input_types if annotation not in (None, Any)), Any)

    def lower(self, scope: Scope, entry: OpenEdges) -> OpenEdges:
        description, arms = f'router "{self.name}"', []
        try:
            arms.append(self.tiers)
            if self.changes is not None:
                arms.append(self._load_tiers(self.options | self.changes, "canary.fitted"))
        except DefinitionError as error:
            scope.draft.problems += error.problems
        if not 0 <= self.percent <= 100:
            scope.report_problem(
                self.source, f"{description} needs a canary of 0 to 100 percent, got {self.percent}."
            )
        model_settings = [arm.settings for arm in arms if arm.settings]
        embedders = [arm.embedder for arm in arms if arm.embedder]
        for settings in model_settings:
            check_models(scope, settings, description, self.source)
        for embedder_name in {embedder.name for embedder in embedders if embedder.paid}:
            check_price(scope, embedder_name, description, self.source)
        models = [name for settings in model_settings for name in settings.profile.models]
        models += [name for embedder in embedders for name in embedder.models]
        profile = ModelProfile(
            "agents" if models else "router",
            models=tuple(dict.fromkeys(models)),
            model_objects=tuple(model for each in model_settings for model in each.profile.model_objects),
            embedders=tuple(embedders),
            guardrails=tuple(name for each in model_settings for name in each.profile.guardrails),
        )
        policies, overhead_seconds = [settings.policy for settings in model_settings], _OVERHEAD_SECONDS
        if embedders:
            profile = replace(profile, name="intents", memory=_EMBEDDING_MEMORY_MB)
            overhead_seconds += _EMBEDDING_SECONDS
        timeout = max((policy.timeout for policy in policies), default=0) + overhead_seconds
        call_timeout = max((policy.call_timeout or 0 for policy in policies), default=0) + overhead_seconds
        refresh = to_seconds(self.options.get("refresh", _DEFAULT_REFRESH_SECONDS))
        decider = Decider(
            self.name,
            list(self.routes),
            self.default,
            arms,
            self.percent,
            self._resolve_text_path(scope, get_edge_type(entry)),
            LiveExampleSets(self.name, list(self.routes), arms, refresh),
            LabelIndex(refresh),
        )
        node = StepNode(
            name=self.name,
            source=self.source,
            action=decider,
            supply=decider.supply,
            profile=profile,
            policy=Policy(pure=True, timeout=min(timeout, MAX_STEP_SECONDS), call_timeout=call_timeout),
        )
        return add_routes(scope, scope.add(node, entry), entry, self.routes)

    def _resolve_text_path(self, scope: Scope, input_type: Any) -> list[str]:
        """Return the field path of the text in a value of `input_type`."""
        annotation, path = unwrap_annotation(input_type), (self.text or "text").split(".")
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            fields = annotation.model_fields
            text_fields = [
                name
                for name, field in fields.items()
                if str in get_union_members(unwrap_annotation(field.annotation))
            ]
            if not self.text and "text" not in fields and len(text_fields) == 1:
                return text_fields
            if path[0] not in fields:
                detail = f'{annotation.__name__} has no field "{path[0]}".{suggest_name(path[0], fields)}'
                scope.report_problem(
                    self.source, f'router "{self.name}" needs text= to name its text: {detail}'
                )
        return path

    def _load_tiers(self, options: IntentOptions, file_suffix: str) -> Tiers:
        """Build the tiers from `options`, or raise DefinitionError with every problem found."""
        directory, labels, problems = self.file.parent, list(self.routes), list[Problem]()

        def add_problem(message: str) -> None:
            problems.append(Problem(self.source, f'router "{self.name}" {message}'))

        def try_read[T](reader: Callable[..., T], source: Any, *args: Any) -> T | None:
            try:
                return reader(source, directory, *args)
            except DefinitionError as error:
                problems.extend(error.problems)
            except InvalidInputError as error:
                problems.append(Problem(self.source, str(error)))
            return None

        examples = try_read(read_examples, options.get("examples") or [], labels) or []
        synonyms = try_read(read_synonyms, options.get("synonyms")) or Synonyms({})
        keywords = try_read(read_keywords, options.get("keywords"), labels, synonyms)
        if not options.get("examples"):
            add_problem("needs examples=: a CSV or YAML file of texts and their labels.")
        elif not problems:
            reachable = {
                self.default,
                *(example.label for example in examples),
                *(keywords.labels if keywords else ()),
            }
            for label in labels:
                if label not in reachable:
                    add_problem(f'has no example or keyword for the route "{label}". Add some.')
        if self.default is not None and self.default not in labels:
            add_problem(
                f'has no route for its default, "{self.default}".{suggest_name(self.default, labels)}'
            )
        for option in options.keys() - IntentOptions.__annotations__.keys():
            add_problem(
                f'has the unknown option "{option}".{suggest_name(option, IntentOptions.__annotations__)}'
            )
        throttle_timeout = to_seconds(options.get("throttle_timeout", Tiers.throttle_timeout))
        settings = ModelSettings(
            options.get("model", ""),
            options.get("fallbacks", ()),
            256,
            attempts=2,
            timeout=options.get("timeout", 5),
            throttle_timeout=throttle_timeout,
            limits=options.get("limits", ()),
        )
        tiers = Tiers(
            examples=examples,
            synonyms=synonyms,
            keywords=keywords,
            embedder=try_read(resolve_embedder, options.get("embedder")),
            fitted=directory / f"{self.file.stem}.{self.name.replace('/', '-')}.{file_suffix}.npz",
            threshold=options.get("threshold", Tiers.threshold),
            settings=None if settings.model in ("none", None) else settings,
            prompt=options.get("prompt", ""),
            model_threshold=options.get("model_threshold", Tiers.model_threshold),
            latency=to_seconds(options.get("latency", Tiers.latency)),
            throttle_timeout=throttle_timeout,
        )
        if not isinstance(tiers.prompt, str) or "{input}" in tiers.prompt.replace("{{input}}", ""):
            add_problem(
                "needs prompt= to be plain text, not a template or a function. The message follows it."
            )
        if not (0 <= tiers.threshold <= 1 and 0 <= tiers.model_threshold <= 1 and tiers.latency > 0):
            add_problem(
                "needs thresholds from 0 to 1, and a latency above zero; got "
                f"threshold={tiers.threshold}, model_threshold={tiers.model_threshold}, "
                f"latency={tiers.latency:g}."
            )
        if problems:
            raise DefinitionError(problems)
        return tiers
