/** The workflow's graph, with the path that this run took. */
import { formatCount, parseStepPath } from "../../lib/format";
import { buildLinkWithQuery } from "../../lib/route";
import { hasEnded, type PlanGraph } from "../../lib/types";
import { type DiagramEdge, type DiagramNode, Diagram } from "../../components/diagram";
import type { RunViewProps } from "./types";
import { isFailure, type Span } from "./spans";

const START = "(start)";
const END = "(end)";
const VISIT_END_KINDS = ["step", "moved", "answer", "joined", "caught", "failed"]; // records that end a visit to a node

/** Removes pass-through nodes and merges parallel edges. */
function simplifyGraph({ nodes, edges }: PlanGraph): PlanGraph {
  const bypasses = new Map<string, string>();
  for (const { id, kind } of nodes) {
    const outgoing = edges.filter((edge) => edge.from === id && edge.kind !== "error");
    if (kind === "bookkeeping" && outgoing.length === 1 && outgoing[0].to !== END)
      bypasses.set(id, outgoing[0].to);
  }
  const merged = new Map<string, PlanGraph["edges"][number]>();
  for (const edge of edges.filter(({ from }) => !bypasses.has(from))) {
    let to = edge.to;
    for (let remaining = bypasses.size; bypasses.has(to) && remaining; remaining--) to = bypasses.get(to)!;
    const key = `${edge.from}\n${to}`;
    const labels = [...(merged.has(key) ? [merged.get(key)!.label] : []), edge.title ?? edge.label];
    // An edge that is also taken without a condition has none.
    merged.set(key, { ...edge, to, label: labels.every(Boolean) ? labels.join(", ") : "" });
  }
  return { nodes: nodes.filter(({ id }) => !bypasses.has(id)), edges: [...merged.values()] };
}

/** Returns whether the node `id` is inside the pattern that has the node `other`. */
const isInScopeOf = (id: string, other: string) =>
  id === END || id.startsWith(other.slice(0, other.lastIndexOf("/") + 1));

function traceExecution({ run, trace }: RunViewProps, { nodes, edges }: PlanGraph) {
  const nodeIds = new Map(
    nodes.flatMap(({ id, aliases = [] }) => [id, ...aliases].map((path) => [path, id])),
  );
  const edgeKeys = new Set(edges.map(({ from, to }) => `${from}\n${to}`));
  // A durable function's own code runs between its calls, and has no entry in the trace.
  const stepPaths = new Set(
    trace.lanes.flatMap(({ entries }) =>
      entries.filter(({ kind }) => kind === "step").map(({ step }) => step),
    ),
  );
  const functionIds = nodes
    .filter(({ id, kind, aliases }) => kind === "branch" && aliases && !stepPaths.has(id))
    .map(({ id }) => id);
  const [reached, takenEdges, spans] = [new Set([START]), new Set<string>(), new Map<string, Span[]>()];
  const visitCounts = new Map<string | null, number>();
  for (const lane of trace.lanes) {
    const fork = lane.fork?.entry.step;
    const steps = lane.entries.map((entry) => entry.step);
    if (lane === trace.root) steps.push(run.status === "completed" ? END : run.step);
    else if (!isFailure(lane.entries.at(-1)!) && !lane.openSpans.length) steps.push(fork ?? null);
    const forkId = nodeIds.get(fork ?? "");
    let previous = forkId ?? START;
    let hasLeft = false; // a step's other records, such as a retry, do not take its self-loop
    for (const [index, step] of steps.entries()) {
      const id = step && nodeIds.get(step);
      if (!id) continue;
      const isSameVisit = id === previous && !hasLeft;
      hasLeft = VISIT_END_KINDS.includes(lane.entries[index]?.kind);
      if (isSameVisit) continue;
      const via = functionIds.find(
        (other) =>
          isInScopeOf(id, other) && edgeKeys.has(`${previous}\n${other}`) && edgeKeys.has(`${other}\n${id}`),
      );
      // A tool's branch is drawn from the agent that called it, and not from its fork.
      if (previous === forkId && !edgeKeys.has(`${previous}\n${id}`))
        previous = edges.find(({ from, to }) => to === id && reached.has(from))?.from ?? previous;
      for (const next of via && !edgeKeys.has(`${previous}\n${id}`) ? [via, id] : [id]) {
        reached.add(next);
        takenEdges.add(`${previous}\n${next}`);
        previous = next;
      }
    }
    for (const { kind, step } of lane.entries) {
      const id = step && nodeIds.get(step);
      if (id && VISIT_END_KINDS.includes(kind) && !functionIds.includes(id))
        visitCounts.set(id, (visitCounts.get(id) ?? 0) + 1);
    }
    for (const span of lane.spans) {
      const step = nodeIds.get(span.entry.step ?? "") ?? "";
      if (!spans.has(step)) spans.set(step, []);
      spans.get(step)!.push(span);
    }
  }
  return { reached, takenEdges, spans, visitCounts };
}

export function RunGraph(props: RunViewProps & { graph: PlanGraph; selected?: string; wide: boolean }) {
  const { run, selected, wide } = props;
  const { nodes, edges } = simplifyGraph(props.graph);
  const { reached, takenEdges, spans, visitCounts } = traceExecution(props, { nodes, edges });

  const diagramNodes = nodes.map(({ id, name, kind }): DiagramNode => {
    const nodeSpans = spans.get(id) ?? [];
    const visitCount = visitCounts.get(id) ?? 0;
    const failures = nodeSpans.filter(
      ({ entry, phase }) => !phase && isFailure(entry) && entry.kind !== "retry",
    );
    const [failed, partlyFailed] = [failures.at(-1), failures.length > 0 && failures.length < visitCount];
    const current = !hasEnded(run.status) && (run.step === id || nodeSpans.some(({ open }) => open));
    const variants = [
      kind,
      reached.has(id) && "taken",
      failed && !partlyFailed && "failed",
      current && `current ${run.status}`,
    ];
    const target = failed ?? nodeSpans.at(-1);
    return {
      id,
      title: name,
      caption: partlyFailed
        ? `${formatCount(failures.length)} failed`
        : id.startsWith("!") || parseStepPath(id).parentName === name
          ? undefined
          : parseStepPath(id).parentName,
      variant: [...variants, nodeSpans.some(({ key }) => key === selected) && "selected"]
        .filter(Boolean)
        .join(" "),
      href: target && buildLinkWithQuery({ step: target.key }),
      counter: visitCount > 1 ? `×${formatCount(visitCount)}` : undefined,
    };
  });

  // One handler often covers a whole pattern, so only its first or taken error edges are drawn.
  const handlers = new Set<string>();
  const diagramEdges = edges.flatMap(({ from, to, label, kind }): DiagramEdge[] => {
    const taken = takenEdges.has(`${from}\n${to}`) || (to.startsWith("!undo") && reached.has(to));
    if (kind === "error" && !taken && handlers.has(to)) return [];
    if (kind === "error") handlers.add(to);
    return [{ from, to, label: label ?? "", variant: `${kind} ${taken ? "taken" : ""}` }];
  });
  const toolbar = (
    <a class="button small" href={buildLinkWithQuery({ wide: wide ? null : 1 })}>
      {wide ? "Shrink" : "Enlarge"}
    </a>
  );
  return <Diagram name="The path taken" {...{ nodes: diagramNodes, edges: diagramEdges, toolbar }} />;
}
