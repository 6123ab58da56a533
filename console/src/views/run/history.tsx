/** The states that an entity has been in. */
import { formatDateTime, formatDuration } from "../../lib/format";
import { toText } from "../../lib/json";
import { hasEnded } from "../../lib/types";
import { Card, Table } from "../../components/common";
import type { RunViewProps } from "./types";

export function History({ run, trace }: RunViewProps) {
  const { entries } = trace.root;
  const transitions = entries.filter(({ info }) => info.to && info.event && info.steps === undefined);
  return (
    <Card title="History" flush>
      <div class="history">
        <Table headers={["Time", "Event", "State", "Actor", "#Time in state"]}>
          {transitions.map((entry, index) => {
            const { at, info } = entry;
            // A machine is entered on behalf of whoever started the run.
            const actor = entry.actor ?? (info.from ? undefined : entries[0].actor);
            const next = transitions[index + 1];
            const isFinal = !next && hasEnded(run.status);
            return (
              <tr>
                <td class="nowrap">{formatDateTime(at)}</td>
                <td>{toText(info.event)}</td>
                <td>
                  {!!info.from && <span class="muted">{toText(info.from)} → </span>}
                  <strong>{toText(info.to)}</strong>
                </td>
                <td>
                  {actor?.id} {actor?.role && <span class="muted">as {actor.role}</span>}
                </td>
                <td class="number">
                  {!isFinal && formatDuration((next ? Date.parse(next.at) : trace.end) - Date.parse(at))}
                </td>
              </tr>
            );
          })}
        </Table>
      </div>
    </Card>
  );
}
