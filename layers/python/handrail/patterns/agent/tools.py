"""Turns typed functions and flows into an agent's tools."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NotRequired, TypedDict, overload

from pydantic import ConfigDict, Field, PydanticUserError, with_config
from pydantic.fields import FieldInfo

from handrail.definition.budget import Budget
from handrail.definition.flow import Flow, FlowLike, Step, as_flow, make_definition_error
from handrail.definition.limits import ConcurrencyLimit, RateLimit, find_limit_problems
from handrail.definition.scope import OpenEdges, Scope, make_output_edge
from handrail.definition.signature import UNSET
from handrail.errors import ContractError
from handrail.models.answers import get_answer_shape
from handrail.models.base import ToolSpec
from handrail.models.repair import repair_strings
from handrail.patterns.approval.flow import Approval
from handrail.runtime.frame import Frame
from handrail.runtime.plan import Outcome, Policy, Profile, StepNode
from handrail.serialization.contracts import Contract, Payload, get_contract

_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_MAX_INLINE_SECONDS = 300.0  # a slower tool could outlast the invocation that it shares with the model


@dataclass(frozen=True)
class ToolDefinition:
    """One tool at run time. If `run` is None, each call runs in a child lane."""

    spec: ToolSpec
    arguments: Contract[Any]
    repeatable: bool
    run: Callable[[Frame, Any], Payload] | None = None
    timeout: float = 0
    pure: bool = False  # whether an evaluation calls `run`


@dataclass
class Toolset:
    """The tools that one `ToolSource` adds to an agent at one path of a plan."""

    list_definitions: Callable[[Frame], Sequence[ToolDefinition]]
    names: Sequence[str] = ()  # the tool names that are known without a connection
    # By tool name: the input type and the lowering function of each tool that runs in a child lane.
    lanes: dict[str, tuple[Any, Callable[[Scope, OpenEdges], object]]] = field(default_factory=dict)
    grants: tuple[str, ...] = ()  # the permissions that inline tools need
    timeout: float = 0


class ToolSource(ABC):
    @abstractmethod
    def build_toolset(self, scope: Scope) -> Toolset:
        """Return this source's tools, and report definition problems to `scope`."""


class Tool(ToolSource):
    """A function or flow with tool options; see `tool`. It stays callable, for unit tests."""

    def __init__(
        self,
        target: FlowLike,
        name: str | None,
        description: str | None,
        repeatable: bool,
        approval: Approval | None,
    ) -> None:
        self.flow, self.repeatable, self.approval = as_flow(target), repeatable, approval
        self.name: str = name or getattr(self.flow, "name", "")
        docstring = vars(self.flow).get("__doc__")  # of a step or a durable function, but not of a class
        self.description = description or docstring or ""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.flow(*args, **kwargs)  # type: ignore[operator]

    def build_toolset(self, scope: Scope) -> Toolset:
        flow, subject = self.flow, f'tool "{self.name}"'
        if not _TOOL_NAME.fullmatch(self.name):
            suggestion = "Give it one of up to 64 letters, digits, - and _: tool(..., name=...)."
            scope.report_problem(flow.source, f"{subject} has no name that a model can call. {suggestion}")
        input_type = (
            self._build_arguments_type(flow, scope) if isinstance(flow, Step) else flow.input_type or Any
        )
        arguments = build_json_contract(scope, input_type, subject, flow.source)
        spec = ToolSpec(self.name, self.description, get_answer_shape(arguments).object_schema)
        if isinstance(flow, Step):
            output_contract, signature, policy = (
                scope.build_contract(flow.output_type, subject, flow.source),
                flow.signature,
                flow.policy,
            )

            def run(frame: Frame, values: dict[str, Any]) -> Payload:
                result = signature.call(frame, values)
                try:
                    return output_contract.serialize(result, "result")
                except ContractError:  # a lone surrogate must not discard the result of a finished call
                    return output_contract.serialize(repair_strings(result), "result")

            can_run_inline = (
                flow.options.keys() <= {"name", "timeout", "output", "pure"}
                and policy.timeout <= _MAX_INLINE_SECONDS
            )
            if can_run_inline and not self.approval:
                inline = [ToolDefinition(spec, arguments, self.repeatable, run, policy.timeout, policy.pure)]
                return Toolset(
                    lambda frame: inline, [self.name], grants=signature.grants, timeout=policy.timeout
                )
            flow = Call(self.name, arguments, run, output_contract, flow.profile, policy, flow)
        definitions = [ToolDefinition(spec, arguments, self.repeatable)]
        return Toolset(
            lambda frame: definitions,
            [self.name],
            {self.name: (input_type, require_approval(flow, self.approval).lower)},
        )

    def _build_arguments_type(self, step: Step[..., Any], scope: Scope) -> Any:
        """Return a TypedDict of the parameters of `step` that forbids extra keys."""
        problems = [*step.signature.problems, *find_limit_problems(step.policy.limits, allows_tokens=False)]
        problems += step.find_purity_problems()
        fields = {}
        for name, parameter in step.signature.parameters.items():
            annotation, default = parameter.annotation, parameter.default
            if annotation is UNSET:
                problems.append(f'has no annotation on "{name}". Give it a type, or Any.')
                annotation = Any
            if default is not parameter.empty:
                info = default if isinstance(default, FieldInfo) else Field(default=default)
                annotation = (
                    Annotated[annotation, info]
                    if info.is_required()
                    else NotRequired[Annotated[annotation, info]]
                )
            fields[name] = annotation
        for problem in problems:
            scope.report_problem(step.source, f'tool "{self.name}" {problem}')
        return with_config(ConfigDict(extra="forbid"))(TypedDict(self.name, fields))  # type: ignore[operator]


class Call(Flow):
    """A tool's function as the step of a child lane."""

    def __init__(
        self,
        name: str,
        input_contract: Contract[Any],
        run: Callable[[Frame, Any], Payload],
        output_contract: Contract[Any],
        profile: Profile,
        policy: Policy,
        step: Step[..., Any] | None = None,
    ) -> None:
        super().__init__()
        self.name, self.input_contract, self.run, self.output_contract = (
            name,
            input_contract,
            run,
            output_contract,
        )
        self.profile, self.policy, self.step = profile, policy, step

    @property
    def input_type(self) -> Any:
        return self.input_contract.annotation

    def lower(self, scope: Scope, entry: OpenEdges) -> OpenEdges:
        node = StepNode(
            name=self.name,
            source=self.source,
            action=lambda frame: Outcome(self.run(frame, frame.read(self.input_contract))),
            supply=lambda frame, result: Outcome(self.output_contract.serialize(result, "result")),
            profile=self.profile,
            policy=self.policy,
            input=self.input_contract,
            output=self.output_contract,
        )
        edges = make_output_edge(scope.add(node, entry), entry, self.output_contract.annotation)
        return self.step.add_compensation(scope, node, edges) if self.step else edges


def _add_limits(target: FlowLike, limits: Sequence[RateLimit | ConcurrencyLimit]) -> Flow:
    if not isinstance(flow := as_flow(target), Step):
        raise make_definition_error("tool(limits=) needs a function. In a flow, give limits= to its steps.")
    if problems := find_limit_problems(limits, allows_tokens=False):
        raise make_definition_error(f'tool "{flow.name}" {problems[0]}')
    return Step.create(flow, limits=[*flow.options.get("limits", ()), *limits])


def _mark_pure(flow: Flow) -> Flow:
    if not isinstance(flow, Step):
        raise make_definition_error("tool(pure=) needs a function. In a flow, give pure= to its steps.")
    return Step.create(flow, pure=True)


def _add_budget(flow: Flow, budget: Budget) -> Flow:
    if isinstance(flow, Step):
        return Step.create(flow, budget=budget)
    return budget.around(flow, name=getattr(flow, "name", ""))


def require_approval(flow: Flow, approval: Approval | None) -> Flow:
    return approval.then(flow) if approval else flow


def build_json_contract(scope: Scope, annotation: Any, subject: str, source: str) -> Contract[Any]:
    """Return the contract for a type that a model must generate; report it if it has no JSON schema."""
    contract = scope.build_contract(annotation, subject, source)
    try:
        get_answer_shape(contract)
    except PydanticUserError as error:
        scope.report_problem(source, f"{subject} uses a type that a model cannot write: {error.message}")
        return get_contract(Any)
    return contract


@overload
def tool(
    target: FlowLike,
    /,
    *,
    name: str = ...,
    description: str = ...,
    repeatable: bool = ...,
    pure: bool = ...,
    approval: Approval = ...,
    limits: Sequence[RateLimit | ConcurrencyLimit] = ...,
    budget: Budget = ...,
) -> Tool: ...
@overload
def tool(
    *,
    name: str = ...,
    description: str = ...,
    repeatable: bool = ...,
    pure: bool = ...,
    approval: Approval = ...,
    limits: Sequence[RateLimit | ConcurrencyLimit] = ...,
    budget: Budget = ...,
) -> Callable[[FlowLike], Tool]: ...
def tool(
    target: FlowLike | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    repeatable: bool = False,
    pure: bool = False,
    approval: Approval | None = None,
    limits: Sequence[RateLimit | ConcurrencyLimit] = (),
    budget: Budget | None = None,
) -> Tool | Callable[[FlowLike], Tool]:
    """Set the options of a function or flow that an `Agent` calls. Also usable as a decorator.

    Args:
        target: The typed function or flow.
        name: The name shown to the model; by default that of `target`.
        description: The description shown to the model; by default the function's docstring.
        repeatable: If True, a call is never answered from an earlier result.
        pure: If True, the function has no side effects, so an evaluation calls it.
        approval: An approval that each call requires.
        limits: The limits that each call of a function waits for, as in `step`.
        budget: The budget of each call or, with a `window`, of all calls together.

    Returns:
        The tool, or a decorator if `target` is omitted.

    Raises:
        DefinitionError: `limits` is invalid, or it or `pure` is given for a flow of several steps.
    """

    def make_tool(target: FlowLike) -> Tool:
        flow = _add_limits(target, limits) if limits else as_flow(target)
        flow = _mark_pure(flow) if pure else flow
        return Tool(_add_budget(flow, budget) if budget else flow, name, description, repeatable, approval)

    return make_tool if target is None else make_tool(target)
