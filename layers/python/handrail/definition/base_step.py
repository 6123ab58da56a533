"""Lowers a typed function to a step node."""

import inspect
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self, TypedDict, Unpack

from handrail.clock import Duration, to_seconds
from handrail.definition.base import Lowerable
from handrail.definition.compensation import add_compensation_node
from handrail.definition.limits import ConcurrencyLimit, RateLimit, find_limit_problems
from handrail.definition.resources import format_grant_names
from handrail.definition.scope import OpenEdges, Scope, get_guaranteed_steps, make_output_edge
from handrail.definition.signature import (
    DIRECT_CALL_HANDLER,
    UNSET,
    Signature,
    extend_profile,
    find_output_references,
    get_caught_failure,
    unwrap_function,
)
from handrail.errors import Failure
from handrail.runtime.budgets.limits import Limits
from handrail.runtime.frame import Frame, get_step_name
from handrail.runtime.plan import DEFAULT_STEP_TIMEOUT, Outcome, Policy, Profile, StepNode
from handrail.source_locations import find_defining_frame, format_source_location

_RETRIES_WITH_RETRY_ON = 3


class StepOptions(TypedDict, total=False):
    """The keyword options of `step`."""

    name: str  # the step's identity in the journal; by default the function's name
    input: Any  # overrides the annotation
    output: Any
    timeout: Duration  # for each attempt
    retries: int
    retry_on: type[BaseException] | Sequence[type[BaseException]]
    backoff: Duration  # before the first retry; doubles each time, with jitter
    once: bool  # if interrupted, escalate to a human instead of running again
    pure: bool  # it has no side effects, so an evaluation runs it instead of reading its recorded result
    compensate: Callable[..., Any]  # takes the step's output and undoes it, if the run fails or is cancelled
    limits: Sequence[RateLimit | ConcurrencyLimit]  # each attempt waits for these, across runs
    budget: Limits  # a Budget for the model calls that the step reserves or reports
    memory: int  # MB on Lambda; gives the step a function of its own
    grants: Sequence[str]  # names of the construct's `grants`; gives the step a role of its own


class BaseStep[**P, R](Lowerable):
    """A function with its options. `Step` combines it with `Flow`."""

    def __init__(self, function: Callable[P, R], **options: Unpack[StepOptions]) -> None:
        super().__init__()
        self.function, self.options = function, options
        unwrapped = unwrap_function(function)
        default_name = type(function).__name__ if unwrapped.__name__ == "__call__" else unwrapped.__name__
        self.name = self.__name__ = options.get("name", default_name)
        self.__doc__ = inspect.getdoc(unwrapped if isinstance(function, partial) else function)
        if code := getattr(unwrapped, "__code__", None):
            self.source = format_source_location(code.co_filename, code.co_firstlineno)
        # Postponed annotations may name classes that are local to the defining function.
        frame = find_defining_frame()
        self._local_names = None if frame.f_locals is frame.f_globals else dict(frame.f_locals)

    @classmethod
    def create(cls, function: Callable[..., Any], /, **options: Unpack[StepOptions]) -> Self:
        """Create a step. If `function` is a step, or a partial of one, `options` override its own."""
        if isinstance(function, BaseStep):
            return cls(function.function, **(function.options | options))
        if isinstance(function, partial) and isinstance(inner := function.func, BaseStep):
            unwrapped = partial(inner.function, *function.args, **function.keywords)
            return cls(unwrapped, **(inner.options | options))
        return cls(function, **options)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if handle_direct_call := DIRECT_CALL_HANDLER.get():
            handle_direct_call(self.name)
        return self.function(*args, **kwargs)

    @cached_property
    def signature(self) -> Signature:
        """The function's parameters, classified by who supplies them."""
        return Signature(self.function, self._local_names)

    @property
    def input_type(self) -> Any:
        first = next(iter(self.signature.parameters.values()), None)
        annotation = self.options.get("input", first.annotation if first else Any)
        return Any if annotation is UNSET else annotation

    @property
    def output_type(self) -> Any:
        """The `output` option, or else the return annotation."""
        annotation = self.options.get("output", self.signature.returns)
        return Any if annotation is UNSET else type(None) if annotation is None else annotation

    @property
    def policy(self) -> Policy:
        """The timeout and retry options, with defaults applied."""
        retry_on = self.options.get("retry_on", Exception)
        return Policy(
            timeout=to_seconds(self.options.get("timeout", DEFAULT_STEP_TIMEOUT)),
            retries=self.options.get("retries", _RETRIES_WITH_RETRY_ON if "retry_on" in self.options else 0),
            retry_on=(retry_on,) if isinstance(retry_on, type) else tuple(retry_on),
            backoff=to_seconds(self.options.get("backoff", Policy.backoff)),
            once=self.options.get("once", False),
            pure=self.options.get("pure", False),
            limits=self.options.get("limits", ()),
            budget=self.options.get("budget"),
        )

    def assume_pure(self) -> Self:
        """Return this step as a router, a condition or a validator, which is pure by default.

        Returns:
            A pure copy; or this step, if it sets `pure`, or a resource or option suggests an effect.
        """
        if self.options.keys() & {"pure", "once", "compensate", "grants"} or self.signature.provided:
            return self
        pure_step = copy(self)
        pure_step.options = self.options | {"pure": True}
        return pure_step

    def find_purity_problems(self) -> list[str]:
        """Check the `pure` option.

        Returns:
            The definition problems, each of which completes a sentence that starts with the step's name.
        """
        if not isinstance(is_pure := self.options.get("pure", False), bool):
            return [f"needs pure= to be True or False, not {is_pure!r:.40}."]
        if is_pure and (self.options.get("once") or "compensate" in self.options):
            return ["has pure=True, but once= and compensate= are for steps with side effects."]
        return []

    @property
    def profile(self) -> Profile:
        """The memory and permissions that the function needs."""
        base_profile = Profile(self.name, self.options["memory"]) if "memory" in self.options else Profile()
        profile = replace(base_profile, grants=format_grant_names(self.options.get("grants", ())))
        return extend_profile(profile, self.name, self.signature)

    def lower(self, scope: Scope, entry: OpenEdges) -> OpenEdges:
        node = scope.add(self._build_node(scope, entry), entry)
        return self.add_compensation(
            scope, node, make_output_edge(node, entry, self.output_type, self.function)
        )

    def add_compensation(self, scope: Scope, node: StepNode, output_edges: OpenEdges) -> OpenEdges:
        """Attach the `compensate` option to `node`, which runs this step. Returns `output_edges`."""
        if callable(compensate := self.options.get("compensate")):
            add_compensation_node(scope, node, self.create(compensate)._build_node(scope, output_edges))
        return output_edges

    def _build_node(self, scope: Scope, entry: OpenEdges) -> StepNode:
        description = f'step "{self.name}"'
        for problem in self._find_problems(entry):
            scope.report_problem(self.source, f"{description} {problem}")
        scope.expect(entry, self.input_type, description, self.source)
        input_contract = scope.build_contract(self.input_type, description, self.source)
        output_contract = scope.build_contract(self.output_type, description, self.source)
        signature, parameter = self.signature, next(iter(self.signature.parameters), None)

        def accept_result(frame: Frame, result: Any) -> Outcome:
            return Outcome(output_contract.serialize(result, "output"))

        def run_step(frame: Frame) -> Outcome:
            payload = output_contract.serialize(
                signature.call(frame, {parameter: frame.read(input_contract)} if parameter else {}), "output"
            )
            payload.seal_copies()
            return Outcome(payload)

        return StepNode(
            name=self.name,
            source=self.source,
            action=run_step,
            supply=accept_result,
            profile=self.profile,
            policy=self.policy,
            step=self.function,
            input=input_contract,
            output=output_contract,
        )

    def _find_problems(self, entry: OpenEdges) -> list[str]:
        signature, policy = self.signature, self.policy
        problems = [*signature.problems, *find_limit_problems(policy.limits, allows_tokens=False)]
        problems += self.find_purity_problems()
        parameters = list(signature.parameters.values())
        if (
            len(parameters) > 1
            and parameters[0].name == "self"
            and parameters[1].default is parameters[1].empty
        ):
            return ["is a method without its object. Leave it undecorated, and give step(instance.method)."]
        is_lambda = unwrap_function(self.function).__name__ == "<lambda>"
        suggestion = "Write step(lambda ..., input=, output=)." if is_lambda else "Give it a type, or Any."
        if parameters and parameters[0].annotation is UNSET and "input" not in self.options:
            problems.append(f'has no annotation on "{parameters[0].name}". {suggestion}')
        if signature.returns is UNSET and "output" not in self.options:
            problems.append(f"has no return annotation. {suggestion}")
        problems += [
            f'takes a second value, "{extra.name}". A step takes one: put both in a model. Or annotate it as '
            "Context, as Failure, or as Annotated[its type, a resource]."
            for extra in parameters[1:]
            if extra.default is extra.empty
        ]
        problems += [
            f'has the unknown option "{option}". Known: {", ".join(StepOptions.__annotations__)}.'
            for option in self.options
            if option not in StepOptions.__annotations__
        ]
        if get_caught_failure in signature.supplied.values() and Failure not in get_guaranteed_steps(entry):
            problems.append("takes a Failure, but is not in the handler of an on_error.")
        if not callable(self.options.get("compensate", print)):
            problems.append("needs a function as compensate, given without calling it.")
        if not policy.timeout > 0 or policy.retries < 0 or policy.backoff < 0:
            problems.append("needs a timeout above zero, and retries and backoff of zero or more.")
        if not all(
            isinstance(error_type, type) and issubclass(error_type, BaseException)
            for error_type in policy.retry_on
        ):
            problems.append("needs an exception class, or several, as retry_on.")
        problems += [
            f'reads the output of "{get_step_name(other)}", which does not always run before '
            "it, or records no output. Move that step earlier, outside any branch."
            for other in find_output_references(self.function)
            if getattr(other, "function", other) not in get_guaranteed_steps(entry)
        ]
        return problems
