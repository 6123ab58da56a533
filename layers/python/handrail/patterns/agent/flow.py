"""Lowers an `Agent` to plan nodes.

One step node is one turn: it calls the model and runs the function tools. Tools that are flows, or that need
an approval, run in the child lanes of a fork that leads back to that node.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, Unpack, overload

from handrail.definition.budget import Budget, apply_budget
from handrail.definition.flow import Flow, FlowLike, In, Input, Out, Output
from handrail.definition.model_settings import check_models, parse_model_settings
from handrail.definition.scope import (
    OpenEdge,
    OpenEdges,
    Scope,
    get_edge_type,
    get_guaranteed_steps,
    link,
    make_output_edge,
    make_passthrough_edges,
)
from handrail.models.prompts import Prompt, PromptSource
from handrail.patterns.agent.actions import AgentActions
from handrail.patterns.agent.tools import Toolset, ToolSource, build_json_contract, tool
from handrail.runtime.budgets.accounts import DEFAULT
from handrail.runtime.budgets.ledger import ANOTHER_TURN
from handrail.runtime.model_settings import MAX_STEP_SECONDS, ModelOptions
from handrail.runtime.plan import Fork, Outcome, StepNode
from handrail.runtime.transitions import UNDO
from handrail.serialization.contracts import Contract


class _Options(ModelOptions, total=False):
    """The options of `Agent` that do not affect its type, for its overloads."""

    prompt: PromptSource
    description: str
    tools: Iterable[FlowLike | ToolSource] | FlowLike | ToolSource
    instructions: PromptSource | None
    max_turns: int
    max_repeats: int
    budget: Budget | None


class Agent(Flow[Input, Output]):
    """A model that calls tools in a loop until it returns a typed answer.

    Args:
        name: The step name.
        prompt: A template over the input's fields, or a function of the input. A template without
            placeholders is followed by the input, so by default the input is the whole prompt.
        input: The input type; by default the output type of the previous step.
        output: The type of the answer.
        tools: Typed functions, flows, results of `tool` and `McpServer`s.
        instructions: The system prompt, as a template or a function of the input.
        description: What this agent is for, as other agents see it in a `Conversation`'s handoffs.
        max_turns: The maximum number of model turns.
        max_repeats: The number of further turns in which a call may be repeated without progress.
        budget: Limits for this agent. Without an enclosing limit on tokens, dollars or calls, a default token
            limit applies.
        **options: The fields of `ModelSettings`.

    Raises:
        DefinitionError: An option is unknown. Other problems are reported when the workflow is compiled.
        AgentStoppedError: At run time, `max_turns` or `max_repeats` is exceeded.
    """

    @overload
    def __init__(
        self: Agent[In, str], name: str, *, input: type[In], **options: Unpack[_Options]
    ) -> None: ...
    @overload
    def __init__(
        self: Agent[In, Out], name: str, *, input: type[In], output: type[Out], **options: Unpack[_Options]
    ) -> None: ...
    @overload
    def __init__(
        self: Agent[In, Any], name: str, *, input: type[In], output: object, **options: Unpack[_Options]
    ) -> None: ...
    @overload
    def __init__(
        self: Agent[Any, str], name: str, *, input: object = ..., **options: Unpack[_Options]
    ) -> None: ...
    @overload
    def __init__(
        self: Agent[Any, Out],
        name: str,
        *,
        input: object = ...,
        output: type[Out],
        **options: Unpack[_Options],
    ) -> None: ...
    @overload
    def __init__(
        self: Agent[Any, Any], name: str, *, input: object = ..., output: object, **options: Unpack[_Options]
    ) -> None: ...
    def __init__(
        self,
        name: str,
        *,
        prompt: PromptSource = "",
        input: Any = Any,
        output: Any = str,
        tools: Iterable[FlowLike | ToolSource] | FlowLike | ToolSource = (),
        instructions: PromptSource | None = None,
        description: str = "",
        max_turns: int = 20,
        max_repeats: int = 2,
        budget: Budget | None = None,
        **options: Unpack[ModelOptions],
    ) -> None:
        super().__init__()
        self.name, self.prompt = name, Prompt(prompt)
        self.instructions, self.description = Prompt(instructions or "", "instructions"), description
        self.input, self.output, self.budget = input, output, budget
        tools = tools if isinstance(tools, Iterable) else [tools]
        self.tools = [source if isinstance(source, ToolSource) else tool(source) for source in tools]
        self.max_turns, self.max_repeats = max_turns, max_repeats
        self.settings = parse_model_settings(options, f'agent "{name}"', self.source, Agent.__init__)

    @property
    def input_type(self) -> Any:
        return self.input

    def lower(self, scope: Scope, entry: OpenEdges) -> OpenEdges:
        description = f'agent "{self.name}"'
        scope.expect(entry, self.input, description, self.source)
        scope = self.apply_budgets(scope.enter(self.name, loop=True))
        input_contract = scope.build_contract(
            get_edge_type(entry) if self.input is Any else self.input, description, self.source
        )
        actions = self.build_actions(scope, input_contract)
        if scope.catches:  # a caught error leaves a stale transcript, which the next visit must discard
            begin = StepNode(
                name="begin", source=self.source, action=lambda frame: Outcome(leave=actions.path)
            )
            entry = make_passthrough_edges(scope.add(begin, entry), entry)
        turn = scope.add(self.build_turn_node(actions), entry)
        answered = make_output_edge(turn, entry, self.output, self)
        answered = tuple(replace(edge, producer=f"{description} returns") for edge in answered)
        if not actions.toolsets:
            return answered
        has_lanes = any(toolset.lanes for toolset in actions.toolsets)
        labels = [ANOTHER_TURN, "lanes"] if has_lanes else [ANOTHER_TURN]
        routes = scope.add_branch(
            "next?",
            turn,
            {"answered": answered, **dict.fromkeys(labels, make_passthrough_edges(turn, entry))},
            {ANOTHER_TURN: "calls tools", "lanes": "starts tools", "answered": "answers"},
        )
        link(routes[ANOTHER_TURN], turn)
        if has_lanes:
            fork = scope.add(
                Fork(
                    name="tools",
                    repeats_failed_branches=True,
                    source=self.source,
                    split=actions.split,
                    join=actions.join,
                ),
                routes["lanes"],
            )
            fork.next = turn.path
            self.lower_tool_lanes(scope, actions, entry, partial(scope.enter_child, fork))
        return routes["answered"]

    def apply_budgets(self, scope: Scope) -> Scope:
        """Return `scope` with this agent's budget and, if nothing limits its model calls, the default one."""
        scope = apply_budget(scope, self.budget)
        if all(limits.tokens is limits.dollars is limits.calls is None for _, limits in scope.budgets):
            return apply_budget(scope, DEFAULT)
        return scope

    def build_actions(
        self, scope: Scope, input_contract: Contract[Any], extra_fields: Sequence[str] = ()
    ) -> AgentActions:
        """Check this agent and return its actions. Its templates may also name the `extra_fields`."""
        description = f'agent "{self.name}"'
        output_contract = build_json_contract(scope, self.output, description, self.source)
        toolsets = [source.build_toolset(scope) for source in self.tools]
        check_models(scope, self.settings, description, self.source)
        for problem in self._find_problems(input_contract, toolsets, extra_fields):
            scope.report_problem(self.source, f"{description} {problem}")
        return AgentActions(self, scope.path, input_contract, output_contract, toolsets)

    def lower_tool_lanes(
        self,
        scope: Scope,
        actions: AgentActions,
        entry: OpenEdges,
        enter_lane: Callable[[str, OpenEdges], tuple[Scope, OpenEdges]],
    ) -> None:
        """Lower each tool that runs in a child lane. `enter_lane` works like `Scope.enter_child`."""
        lanes = {name: lane for toolset in actions.toolsets for name, lane in toolset.lanes.items()}
        for name, (arguments, lower) in lanes.items():
            arguments_edge = OpenEdge(
                lambda target: None, arguments, "the model gives", get_guaranteed_steps(entry)
            )
            node_count = len(scope.draft.nodes)
            lower(*enter_lane(name, (arguments_edge,)))
            added_nodes = islice(scope.draft.nodes.values(), node_count, None)
            if any(
                isinstance(node, StepNode) and node.policy.once and not node.path.startswith(UNDO)
                for node in added_nodes
            ):
                actions.once_tools.add(name)

    def build_turn_node(self, actions: AgentActions) -> StepNode:
        """Return the node of one model call and its inline tools."""
        profile, policy = self.settings.profile, self.settings.policy
        if grants := sorted({grant for toolset in actions.toolsets for grant in toolset.grants}):
            profile = replace(profile, name=self.name, grants=tuple(grants))
        tool_timeout = max((toolset.timeout for toolset in actions.toolsets), default=0)
        return StepNode(
            name=self.name,
            source=self.source,
            action=actions.run_turn,
            supply=actions.finish,
            profile=profile,
            policy=replace(
                policy,
                timeout=min(policy.timeout + tool_timeout, MAX_STEP_SECONDS),
                call_timeout=(policy.call_timeout or policy.timeout) + tool_timeout,
            ),
            step=self,
            input=actions.input_contract,
            output=actions.output_contract,
        )

    def _find_problems(
        self, input_contract: Contract[Any], toolsets: Sequence[Toolset], extra_fields: Sequence[str]
    ) -> list[str]:
        problems = [
            problem
            for template in (self.prompt, self.instructions)
            for problem in template.find_problems(input_contract.annotation, extra_fields)
        ]
        if self.max_turns < 1 or self.max_repeats < 0:
            problems.append(
                "needs max_turns of at least 1, and max_repeats of zero or more; "
                f"got max_turns={self.max_turns} and max_repeats={self.max_repeats}."
            )
        names = [name for toolset in toolsets for name in toolset.names]
        duplicates = (name for name in names if names.count(name) > 1)
        return problems + [
            f'has two tools named "{name}". Rename one: tool(..., name=...).' for name in duplicates
        ]
