import { useEffect, useRef } from "preact/hooks";
import uPlot from "uplot";
import { formatCount, formatDateTime } from "../lib/format";

const HEIGHT = 170;
// A canvas cannot use CSS variables, so these colours work in both themes.
const [TOTAL_COLOR, FAILED_COLOR, AXIS_COLOR, GRID_COLOR] = ["#6c85ec", "#e5534b", "#7d8596", "#7d859626"];
const COUNT_INCREMENTS = [0, 1, 2, 3, 4, 5, 6, 7].flatMap((power) => [1, 2, 5].map((n) => n * 10 ** power));

/** `start` is in milliseconds. */
export type VolumeBar = { start: number; total: number; failed: number };

/** Runs per interval, with the failed ones in front. Screen readers get the same figures as a list. */
export function VolumeChart({ bars }: { bars: VolumeBar[] }) {
  const container = useRef<HTMLDivElement>(null);
  useEffect(() => {
    const starts = bars.map(({ start }) => start / 1000);
    const padding = (starts[1] - starts[0]) / 2;
    const style = { paths: uPlot.paths.bars!({ size: [0.75] }), points: { show: false }, width: 0 };
    const axis = { stroke: AXIS_COLOR, grid: { stroke: GRID_COLOR, width: 1 }, ticks: { show: false } };
    // The legend shows the bar under the cursor or, without one, the whole period.
    const createLegendFormatter =
      (key: "total" | "failed"): uPlot.Series.Value =>
      (_chart, _value, _series, index) =>
        formatCount((index == null ? bars : [bars[index]]).reduce((sum, bar) => sum + bar[key], 0));
    const chart = new uPlot(
      {
        width: container.current!.clientWidth,
        height: HEIGHT,
        cursor: { y: false, drag: { x: false } },
        scales: {
          x: { range: (_chart, min, max) => [min - padding, max + padding] },
          y: { range: (_chart, _min, max) => [0, Math.max(max, 1)] },
        },
        axes: [
          { ...axis, space: 70, grid: { show: false } },
          { ...axis, size: 56, incrs: COUNT_INCREMENTS },
        ],
        series: [
          {
            label: "Time",
            value: (_chart, _value, _series, index) =>
              index == null ? "whole period" : `from ${formatDateTime(bars[index].start)}`,
          },
          { ...style, label: "Runs", fill: TOTAL_COLOR, value: createLegendFormatter("total") },
          { ...style, label: "Failed", fill: FAILED_COLOR, value: createLegendFormatter("failed") },
        ],
      },
      [starts, bars.map(({ total }) => total), bars.map(({ failed }) => failed)],
      container.current!,
    );
    const observer = new ResizeObserver(([{ contentRect }]) =>
      chart.setSize({ width: contentRect.width, height: HEIGHT }),
    );
    observer.observe(container.current!);
    return () => {
      observer.disconnect();
      chart.destroy();
    };
  }, [JSON.stringify(bars)]);
  return (
    <>
      <div ref={container} class="chart" role="img" aria-label="Runs over time" />
      <ul class="visually-hidden">
        {bars
          .filter(({ total }) => total)
          .map(({ start, total, failed }) => (
            <li>
              From {formatDateTime(start)}: {formatCount(total)} runs, {formatCount(failed)} failed
            </li>
          ))}
      </ul>
    </>
  );
}
