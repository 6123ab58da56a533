/** The attempts at a step that was retried, and the back-off after each. */
import { formatDuration } from "../../lib/format";
import { toText } from "../../lib/json";
import type { Entry } from "../../lib/types";
import { Table } from "../../components/common";
import { isFailure, type Span } from "./spans";
import type { RunViewProps } from "./types";

type Attempt = { spans: Span[]; result?: Entry };

/** Groups the spans of one step by visit, and then by attempt. A back-off belongs to the attempt before it. */
function groupAttempts(spans: Span[]) {
  const visits: Attempt[][] = [];
  for (const span of spans) {
    const last = visits.at(-1)?.at(-1);
    if (!last || (last.result && last.result.kind !== "retry")) visits.push([{ spans: [] }]);
    else if (last.result && span.phase !== "backoff") visits.at(-1)!.push({ spans: [] });
    const attempt = visits.at(-1)!.at(-1)!;
    attempt.spans.push(span);
    if (span.variant !== "wait" && span.entry.attempt) attempt.result = span.entry;
  }
  return visits;
}

const sumMs = (spans: Span[]) => spans.reduce((sum, { start, end }) => sum + end - start, 0);

export function Attempts({ trace, span }: RunViewProps & { span: Span }) {
  const { spans } = trace.lanes.find(({ name }) => name === span.entry.lane)!;
  const stepSpans = spans.filter(
    ({ entry, variant }) => entry.step === span.entry.step && entry.kind !== "paused" && variant !== "mark",
  );
  const attempts = groupAttempts(stepSpans).find((visit) => visit.some(({ spans }) => spans.includes(span)));
  if (!attempts || attempts.length < 2) return null;
  return (
    <Table headers={["Attempt", "Result", "#Duration", "#Back-off"]}>
      {attempts.map(({ spans, result }, index) => {
        const resultIndex = spans.findLastIndex(({ entry }) => entry === result);
        const backoffMs = result ? sumMs(spans.slice(resultIndex + 1)) : 0;
        return (
          <tr>
            <td>{result?.attempt ?? index + 1}</td>
            <td>{!result ? "Unfinished" : isFailure(result) ? toText(result.info.error) : "Succeeded"}</td>
            <td class="number">{formatDuration(sumMs(spans) - backoffMs)}</td>
            <td class="number">{backoffMs > 0 && formatDuration(backoffMs)}</td>
          </tr>
        );
      })}
    </Table>
  );
}
