import { get, path } from "../../lib/api";
import { formatDateTime, pluralize, capitalize } from "../../lib/format";
import { useQuery } from "../../lib/hooks";
import type { Items } from "../../lib/types";
import { Card, DownloadButtons, QueryBoundary, Table, useShowMore } from "../../components/common";

type VerificationResult = {
  ok: boolean;
  records: number;
  erased: number;
  heads: Record<string, string>;
  finding: { message: string } | null;
};
type Row = Record<"lane" | "hash", string> &
  Record<"time" | "step" | "from" | "to" | "event" | "actor" | "role", string | null> & { seq: number };

export function Audit({ id, updated }: { id: string; updated?: string }) {
  const verification = useQuery(
    () => get<VerificationResult>(path`/runs/${id}/audit/verification`),
    [updated],
  );
  const trail = useQuery(() => get<Items<Row>>(path`/runs/${id}/audit`), [updated]);
  return (
    <>
      <QueryBoundary query={verification}>
        {({ ok, records, erased, heads, finding }) =>
          ok ? (
            <div class="notice success">
              <p>
                <strong>Verified.</strong> The hash chain is intact across {pluralize(records, "record")}.
                {erased > 0 && ` The data of ${erased} was erased.`}
              </p>
              <p>
                Last hash: <code>{heads[""]}</code>
              </p>
            </div>
          ) : (
            <p class="notice danger" role="alert">
              <strong>Verification failed.</strong> {capitalize(finding!.message)}
            </p>
          )
        }
      </QueryBoundary>
      <Card
        title="Audit trail"
        flush
        actions={<DownloadButtons from={path`/runs/${id}/audit`} name={id} formats={["csv", "jsonl"]} />}
      >
        <QueryBoundary query={trail}>{({ items }) => <Rows rows={items} />}</QueryBoundary>
      </Card>
    </>
  );
}

function Rows({ rows }: { rows: Row[] }) {
  const [visible, showMoreButton] = useShowMore(rows, 100);
  return (
    <>
      <Table headers={["#Record", "Time", "Step", "Event", "Change", "Actor", "Hash"]}>
        {visible.map((row) => (
          <tr>
            <td class="number muted">
              {row.lane} {row.seq}
            </td>
            <td class="nowrap">{row.time && formatDateTime(row.time)}</td>
            <td>{row.step}</td>
            <td>{row.event}</td>
            <td>{row.from !== row.to && [row.from, row.to].filter(Boolean).join(" → ")}</td>
            <td>
              {row.actor} {row.role && <span class="muted">as {row.role}</span>}
            </td>
            <td>
              <code title={row.hash}>{row.hash.slice(0, 8)}</code>
            </td>
          </tr>
        ))}
      </Table>
      {showMoreButton}
    </>
  );
}
