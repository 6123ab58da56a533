"""Adds the nodes that compensate a workflow's steps. runtime/compensation.py runs them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from handrail.definition.scope import Scope
from handrail.runtime import compensation
from handrail.runtime.frame import Frame
from handrail.runtime.plan import Branch, Catch, Outcome, Policy, Profile, StepNode
from handrail.runtime.transitions import UNDO
from handrail.serialization.contracts import Contract

_DISPATCHER_PATH, _BRANCH_PATH = f"{UNDO}:next", f"{UNDO}:which"


def add_compensation_node(scope: Scope, step: StepNode, node: StepNode) -> None:
    """Make `node` the compensation of `step`. It runs in the root lane, outside any budget."""
    nodes = scope.draft.nodes
    if UNDO not in nodes:
        list_policy = Policy(timeout=compensation.LIST_SECONDS, pure=True)
        for shared_node in (
            StepNode(
                name="undo",
                path=UNDO,
                action=compensation.list_steps,
                profile=Profile(),
                policy=list_policy,
                next=_DISPATCHER_PATH,
            ),
            compensation.CompensationDispatcher(
                name="next", path=_DISPATCHER_PATH, action=compensation.select_next_step, next=_BRANCH_PATH
            ),
            Branch(name="which", path=_BRANCH_PATH),
        ):
            shared_node.source = step.source
            nodes[shared_node.path] = shared_node
    node.path, node.next, node.loops = compensation.get_compensation_path(step), _DISPATCHER_PATH, (UNDO,)
    # A failed compensation escalates to a human, so this catches only their decision to skip it.
    node.catches = (Catch(frozenset({"Exception"}), _DISPATCHER_PATH),)
    if step.output:
        node.action = partial(_compensate_checked_output, step.output, step.name, node.action)
    nodes[node.path] = node
    branch = nodes[_BRANCH_PATH]
    assert isinstance(branch, Branch)
    branch.routes[step.path] = node.path


def _compensate_checked_output(
    contract: Contract[Any], step_name: str, compensate: Callable[[Frame], Outcome], frame: Frame
) -> Outcome:
    """No slot has held the output since the step finished, so no resume has checked it against `contract`."""
    if (output := frame.get_payload()).fingerprint != contract.fingerprint:
        contract.check_stored(output, f'recorded output of "{step_name}"')
    return compensate(frame)
