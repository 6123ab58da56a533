import { formatDateTime, formatDuration, formatTotalCost } from "../lib/format";
import { buildLink } from "../lib/route";
import type { RunDetails, RunSummary } from "../lib/types";
import { RelativeTime, Status, Table } from "../components/common";
import { formatFields } from "../components/lists";

export type RunRow = RunSummary & { details: RunDetails };

export const RunTable = ({ runs }: { runs: RunRow[] }) => (
  <div class="run-table">
    <Table headers={["Run", "Workflow", "Status", "Started", "#Duration", "#Cost"]}>
      {runs.map((run) => (
        <Row key={run.id} {...run} />
      ))}
    </Table>
  </div>
);

function Row({ id, workflow, status, interrupted, created, details }: RunRow) {
  const { fields, error, seconds, tokens, cost } = details;
  const summary = formatFields(fields);
  return (
    <tr class="clickable">
      <td class="run-summary">
        {summary && <div class="input-summary">{summary}</div>}
        <a data-row class="id" href={buildLink("runs", id)}>
          {id}
        </a>
        {error && (
          <div class="run-error">
            <strong>{error.type}</strong>
            {error.step && ` in ${error.step}`}: {error.message}
          </div>
        )}
      </td>
      <td>{workflow}</td>
      <td class="run-status">
        <Status of={interrupted ? "interrupted" : status} />
        {details.is_partial && <span class="badge waiting">Partial result</span>}
        {details.is_damaged && <span class="badge failed">Damaged record</span>}
      </td>
      <td class="nowrap">
        <RelativeTime at={created} />
        <small class="exact-time">{formatDateTime(created)}</small>
      </td>
      <td class="number">{seconds !== null && formatDuration(seconds * 1000)}</td>
      <td class="number">{!!tokens && formatTotalCost(cost!, details.is_cost_partial)}</td>
    </tr>
  );
}
