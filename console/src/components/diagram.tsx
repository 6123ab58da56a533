/** A directed graph, laid out by dagre and rendered as SVG. */
import { graphlib, layout } from "@dagrejs/dagre";
import type { ComponentChildren } from "preact";
import { useEffect, useMemo, useRef, useState } from "preact/hooks";

export type DiagramNode = {
  id: string;
  title: string;
  caption?: string;
  variant: string;
  href?: string;
  counter?: string;
};
export type DiagramEdge = { from: string; to: string; label: string; variant: string; tooltip?: string };
type Point = { x: number; y: number };
type Props = {
  name: string;
  nodes: DiagramNode[];
  edges: DiagramEdge[];
  horizontal?: boolean;
  toolbar?: ComponentChildren;
};

const MAX_LABEL_LENGTH = 28;
const COUNTER_OVERHANG = 7;
const LABEL_HEIGHT = 14;
const LOOP_SIZE = 22;
const MIN_SCALE = 0.6;
const truncateLabel = (text = "") =>
  text.length > MAX_LABEL_LENGTH ? `${text.slice(0, MAX_LABEL_LENGTH - 1)}…` : text;
const getLabelWidth = (label: string) => truncateLabel(label).length * 6.2;
const getCounterWidth = (counter = "") => counter.length * 6.5 + 12;

function computeLayout({ nodes, edges, horizontal }: Props) {
  const graph = new graphlib.Graph({ multigraph: true });
  graph.setGraph({
    rankdir: horizontal ? "LR" : "TB",
    nodesep: 14,
    edgesep: 14,
    ranksep: horizontal ? 50 : 22,
    marginx: 16,
    marginy: 16,
  });
  for (const { id, title, caption, variant, counter } of nodes) {
    const width = Math.max(truncateLabel(title).length * 7.4, truncateLabel(caption).length * 5.8) + 22;
    graph.setNode(id, {
      width: variant.includes("terminal") ? width : Math.max(width, 80, 2.6 * getCounterWidth(counter)),
      height: caption ? 42 : 30,
    });
  }
  edges.forEach(({ from, to, label }, index) => {
    const size = { width: getLabelWidth(label), height: label ? LABEL_HEIGHT : 4, labelpos: "c" };
    if (from === to) size[horizontal ? "height" : "width"] += LOOP_SIZE;
    graph.setEdge(from, to, size, String(index));
  });
  layout(graph);
  return graph;
}

/** Returns a smooth SVG path with dagre's edge points as control points. */
function buildCurvePath(points: Point[]) {
  const segments = points.slice(1, -1).map((point, index) => {
    const next = points[index + 2];
    const end = index + 3 === points.length ? next : { x: (point.x + next.x) / 2, y: (point.y + next.y) / 2 };
    return `Q${point.x},${point.y} ${end.x},${end.y}`;
  });
  return `M${points[0].x},${points[0].y}${segments.join("")}`;
}

/** Returns a loop at the side of `node` where dagre reserves space for it. Its own points miss the node. */
function placeSelfLoop(node: Point & { width: number; height: number }, label: string, horizontal?: boolean) {
  const reach = LOOP_SIZE * 1.3; // a cubic curve extends three quarters of the way to its control points
  if (horizontal) {
    const [x, y] = [node.x, node.y + node.height / 2];
    const path = `M${x - 9},${y}C${x - 24},${y + reach} ${x + 24},${y + reach} ${x + 9},${y}`;
    return { path, x, y: y + LOOP_SIZE + LABEL_HEIGHT / 2 + 2 };
  }
  const [x, y] = [node.x + node.width / 2, node.y + 5];
  const path = `M${x},${y + 6}C${x + reach},${y + 18} ${x + reach},${y - 18} ${x},${y - 6}`;
  return { path, x: x + LOOP_SIZE + getLabelWidth(label) / 2 + 4, y };
}

/** Gives each node at most one self-loop, with the labels of all. */
function mergeSelfLoops(edges: DiagramEdge[]) {
  const groups = Map.groupBy(edges, (edge) => (edge.from === edge.to ? edge.from : edge));
  return [...groups.values()].map((group) => ({
    ...(group.find(({ variant }) => variant.includes("taken")) ?? group[0]),
    label: [...new Set(group.map(({ label }) => label).filter(Boolean))].join(", "),
    tooltip: group.map(({ tooltip, label }) => tooltip ?? label).join("\n"),
  }));
}

export function Diagram(props: Props) {
  const { name, nodes } = props;
  const edges = mergeSelfLoops(props.edges);
  const [zoom, setZoom] = useState(1);
  const layoutKey = JSON.stringify([
    nodes.map((b) => [b.id, b.caption, b.counter?.length]),
    edges.map((a) => [a.from, a.to, a.label]),
  ]);
  const graph = useMemo(() => computeLayout({ ...props, edges }), [layoutKey]);
  const placements = edges.map(({ from, to, label }, index) => {
    if (from === to) return placeSelfLoop(graph.node(from), label, props.horizontal);
    const { points, x = 0, y = 0 } = graph.edge(from, to, String(index));
    return { path: buildCurvePath(points), x, y };
  });
  const width = Math.max(
    graph.graph().width ?? 0,
    ...placements.map(({ x }, index) => x + getLabelWidth(edges[index].label) / 2 + 8),
  );
  const height = Math.max(graph.graph().height ?? 0, ...placements.map(({ y }) => y + LABEL_HEIGHT));
  const canvas = useRef<HTMLDivElement>(null);
  const focusedId = nodes.findLast(({ variant }) => /current|failed/.test(variant))?.id;
  useEffect(() => {
    if (!focusedId) return;
    const view = canvas.current!;
    const { x, y } = graph.node(focusedId);
    view.scrollTo(
      (x / width) * view.scrollWidth - view.clientWidth / 2,
      (y / height) * view.scrollHeight - view.clientHeight / 2,
    );
  }, [focusedId, zoom]);
  return (
    <div class="diagram">
      <div class="zoom">
        {props.toolbar}
        <button class="small" aria-label="Zoom out" onClick={() => setZoom(Math.max(zoom / 1.25, 0.3))}>
          −
        </button>
        <button class="small" aria-label="Zoom in" onClick={() => setZoom(Math.min(zoom * 1.25, 4))}>
          +
        </button>
      </div>
      <div class="canvas" ref={canvas}>
        <svg
          role="group"
          aria-label={name}
          viewBox={`0 0 ${width} ${height}`}
          style={{
            width: `calc(clamp(${width * MIN_SCALE}px, 100%, ${width * (props.horizontal ? 1.2 : 1)}px) * ${zoom})`,
          }}
        >
          {["plain", "taken"].map((id) => (
            <marker
              id={id}
              viewBox="0 0 8 8"
              refX="7"
              refY="4"
              markerWidth="8"
              markerHeight="8"
              markerUnits="userSpaceOnUse"
              orient="auto"
            >
              <path d="M0 0.500 8 4 0 7.500z" />
            </marker>
          ))}
          {edges.map(({ from, to, label, variant, tooltip }, index) => {
            const { path, x, y } = placements[index];
            return (
              <g class={`edge ${variant} ${from === to ? "self-loop" : ""}`}>
                <title>{tooltip}</title>
                <path d={path} marker-end={`url(#${variant.includes("taken") ? "taken" : "plain"})`} />
                {label && (
                  <text x={x} y={y}>
                    {truncateLabel(label)}
                  </text>
                )}
              </g>
            );
          })}
          {nodes.map((node) => (
            <NodeView key={node.id} box={node} {...graph.node(node.id)} />
          ))}
        </svg>
      </div>
    </div>
  );
}

function NodeView({
  box: node,
  x,
  y,
  width,
  height,
}: Point & { box: DiagramNode; width: number; height: number }) {
  const counterWidth = getCounterWidth(node.counter);
  const element = (
    <g class={`node ${node.variant}`} data-id={node.id} transform={`translate(${x},${y})`}>
      <title>{node.id}</title>
      <rect
        x={-width / 2}
        y={-height / 2}
        width={width}
        height={height}
        rx={/terminal|branch/.test(node.variant) ? 15 : 7}
      />
      <text y={node.caption ? -7 : 0}>{truncateLabel(node.title)}</text>
      {node.caption && (
        <text class="note" y={9}>
          {truncateLabel(node.caption)}
        </text>
      )}
      {node.counter && (
        <g
          class="counter"
          transform={`translate(${(width - counterWidth) / 2 + COUNTER_OVERHANG},${-height / 2})`}
        >
          <rect x={-counterWidth / 2} y={-9} width={counterWidth} height={18} rx={9} />
          <text>{node.counter}</text>
        </g>
      )}
    </g>
  );
  return node.href ? <a href={node.href}>{element}</a> : element;
}
