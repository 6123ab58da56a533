"""Converts a plan to nodes and edges, and to a Mermaid flowchart."""

import re
from typing import Any

from handrail.runtime import compensation
from handrail.runtime.plan import Branch, Fork, Node, Plan, StepNode, Wait

START, END = "(start)", "(end)"

_SHAPES = {
    "terminal": '(["{}"])',
    "step": '["{}"]',
    "bookkeeping": '("{}")',
    "branch": '{{"{}"}}',
    "wait": '[/"{}"/]',
    "fork": '[["{}"]]',
}


def build_graph(plan: Plan) -> dict[str, Any]:
    """Return the nodes and edges of `plan`. A node's `id` is its path; edge kinds are next, branch, error.

    A Branch is merged into the node whose label it follows. A fork's lanes lead back to the fork. A node that
    stands for others too has their paths as its `aliases`. An edge whose `label` is internal to a pattern has
    a `title` to show instead, which may be empty.
    """
    nodes: list[dict[str, Any]] = [{"id": START, "name": "start", "kind": "terminal", "source": None}]
    edges: list[dict[str, Any]] = [{"from": START, "to": plan.entry or END, "label": None, "kind": "next"}]
    visited: set[str | None] = {None}
    queue = [(plan.entry, END)]
    for path, lane_end in queue:  # grows during the loop
        if path is None or path in visited:
            continue
        visited.add(path)
        node = plan.nodes[path]
        successor = plan.nodes.get(node.next or "")
        branch = successor if isinstance(successor, Branch) else None
        nodes.append(
            {"id": path, "name": node.name, "kind": _classify_node(node, branch), "source": node.source}
        )
        outgoing: list[tuple[str, str | None, str | None]] = [
            *(
                ("branch", label, destination)
                for label, destination in (node.entries if isinstance(node, Fork) else {}).items()
            ),
            *(
                ("next", label, destination)
                for label, destination in (branch.list_edges() if branch else [(None, node.next)])
            ),
            *(("error", ", ".join(sorted(catch.kinds)), catch.target) for catch in node.catches),
        ]
        for kind, label, stored_target in outgoing:
            end = path if kind == "branch" else lane_end
            target = _skip_hidden_nodes(plan, stored_target)
            edge = {"from": path, "to": target or end, "label": label, "kind": kind}
            owner = {"next": branch, "branch": node}.get(kind)
            if isinstance(owner, Branch | Fork) and label and label in owner.titles:
                edge["title"] = owner.titles[label]
            edges.append(edge)
            queue.append((target, end))
        if compensation_node := plan.nodes.get(compensation.get_compensation_path(node)):
            nodes.append(
                {
                    "id": compensation_node.path,
                    "name": compensation_node.name,
                    "kind": "step",
                    "source": compensation_node.source,
                }
            )
            edges.append({"from": path, "to": compensation_node.path, "label": "undo", "kind": "error"})
    nodes.append({"id": END, "name": "end", "kind": "terminal", "source": None})
    nodes, edges = _merge_aliases(plan, nodes, edges)
    return {"workflow": plan.name, "nodes": nodes, "edges": edges}


def _skip_hidden_nodes(plan: Plan, path: str | None) -> str | None:
    """Return `path`, or the first node after it whose Branch has no `graph_route`."""
    while path and isinstance(branch := plan.nodes.get(plan.nodes[path].next or ""), Branch):
        if branch.graph_route is None:
            break
        path = branch.routes[branch.graph_route]
    return path


def _merge_aliases(
    plan: Plan, nodes: list[dict[str, Any]], edges: list[dict[str, Any]]
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Replace each node that has `graph_alias` by that node, and keep one of the edges that then coincide."""
    targets = {path: node.graph_alias for path, node in plan.nodes.items() if node.graph_alias}
    kept_nodes = {node["id"]: node for node in nodes if node["id"] not in targets}
    for path, target in targets.items():
        if target in kept_nodes:
            kept_nodes[target].setdefault("aliases", []).append(path)
    merged_ids, kept_edges, seen = set(targets.values()), [], set[tuple[str, str]]()
    for edge in edges:
        source, target = (targets.get(edge[end], edge[end]) for end in ("from", "to"))
        if source in merged_ids:
            if source == target or (source, target) in seen:
                continue
            seen.add((source, target))
            if edge["kind"] != "error":  # its label is the pattern's own
                edge = edge | {"label": None, "kind": "next"}
                edge.pop("title", None)
        kept_edges.append(edge | {"from": source, "to": target})
    return list(kept_nodes.values()), kept_edges


def render_mermaid(plan: Plan) -> str:
    graph = build_graph(plan)
    ids = {node["id"]: f"n{index}" for index, node in enumerate(graph["nodes"])}
    lines = [
        ids[node["id"]] + _SHAPES[node["kind"]].format(_escape_label(node["name"])) for node in graph["nodes"]
    ]
    for edge in graph["edges"]:
        arrow = {"next": "-->", "branch": "==>", "error": "-.->"}[edge["kind"]]
        label = f'|"{_escape_label(edge["label"])}"|' if edge["label"] else ""
        lines.append(f"{ids[edge['from']]} {arrow}{label} {ids[edge['to']]}")
    return "\n    ".join(["flowchart TD", *lines])


def _classify_node(node: Node, branch: Branch | None) -> str:
    if isinstance(node, Fork):
        return "fork"
    if isinstance(node, Wait):
        return "wait"
    if branch:
        return "branch"
    return "step" if isinstance(node, StepNode) and node.profile else "bookkeeping"


def _escape_label(name: str) -> str:
    return re.sub(r"[^\w ,.-]", lambda match: f"#{ord(match[0])};", name)
