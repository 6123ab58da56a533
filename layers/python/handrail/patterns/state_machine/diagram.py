"""Renders a state machine as a Mermaid state diagram."""

import re

from handrail.patterns.state_machine.actions import StateWait
from handrail.patterns.state_machine.lifecycle import Lifecycle
from handrail.runtime.plan import Plan


def render_state_diagram(plan: Plan) -> str | None:
    """Render the plan's state machine, or return None if the plan has nodes outside it."""
    machines = (node.machine for node in plan.nodes.values() if isinstance(node, StateWait))
    machine = min(machines, key=lambda machine: len(machine.path), default=None)
    if not machine or not all(path.startswith(f"{machine.path}/") for path in plan.nodes):
        return None
    return render_lifecycle_diagram(machine.lifecycle)


def render_lifecycle_diagram(lifecycle: Lifecycle) -> str:
    ids = {state.name: f"s{index}" for index, state in enumerate(lifecycle.states)}
    lines = [f'state "{state.name}" as {ids[state.name]}' for state in lifecycle.states]
    for state in lifecycle.states:
        state_id = ids[state.name]
        transitions = [lifecycle.transitions[index] for index in lifecycle.outgoing[state.name]]
        lines += [f"[*] --> {state_id}"] if state.initial else []
        lines += [] if transitions else [f"{state_id} --> [*]"]
        for transition in transitions:
            is_timer = state.timeout and state.timeout.event == transition.event
            label = (
                transition.event
                + (" (timer)" if is_timer else "")
                + (f" [{transition.guard}]" if transition.guard else "")
            )
            label += f" / {', '.join(transition.action)}" if transition.action else ""
            lines.append(f"{state_id} --> {ids[transition.target]}: {_escape_label(label)}")
    return "\n    ".join(["stateDiagram-v2", *lines])


def _escape_label(label: str) -> str:
    return re.sub(r"[^\w ,.'=!()\[\]/-]", lambda match: f"#{ord(match[0])};", label)
