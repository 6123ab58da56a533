import { useState } from "preact/hooks";
import { get, post } from "../../lib/api";
import {
  formatDateTime,
  formatCount,
  formatDuration,
  formatShare,
  capitalize,
  pluralize,
  shortenHash,
} from "../../lib/format";
import { useQuery } from "../../lib/hooks";
import { buildLinkWithQuery } from "../../lib/route";
import type { Items } from "../../lib/types";
import { DialogButton, TextAreaField, showToast } from "../../components/dialogs";
import { Card, QueryBoundary, Status, Table, useShowMore } from "../../components/common";
import { POLL_SECONDS, type VersionProps } from "./types";

type Publication = { action: string; table: string; actor?: { id: string }; at?: string; note?: string };
type CanaryArm = {
  runs: number;
  statuses: Record<string, number>;
  labels: Record<string, number>;
  p95_seconds: number | null;
};

const CANARY_ACTION = /^canary (at|stopped$)/; // these name a version that they did not activate

/** Keeps the revision at which its dialog was opened, even if the page reloads behind the dialog. */
function RevisionInput({ revision }: { revision: string }) {
  const [initialRevision] = useState(revision);
  return <input type="hidden" name="revision" value={initialRevision} />;
}

function ChangeButton(
  props: VersionProps & {
    label: string;
    title: string;
    operation: string;
    confirmation: string;
    to?: string;
  },
) {
  const { url, router, operation, to, label, title } = props;
  async function submit({ note, revision }: Record<string, string>) {
    await post(`${url}/${operation}`, { to, note, revision }, { query: { router } });
    showToast(props.confirmation);
    props.reload();
  }
  if (!props.canPublish) return null;
  return (
    <DialogButton variant="small" label={label} title={title} submitLabel={label} submit={submit}>
      <RevisionInput revision={props.status.revision} />
      <TextAreaField name="note" label="Why this change?" />
    </DialogButton>
  );
}

export function SetAsideNotice(props: VersionProps) {
  const setAside = props.status.set_aside;
  if (!setAside) return null;
  const version = shortenHash(setAside.table);
  return (
    <div class="notice warning row space-between" role="status">
      <p>
        A deploy has set {setAside.was_canary ? "the canary" : "published"} version {version} aside:{" "}
        {setAside.cause === "replaced"
          ? "the code came with different rules."
          : "it needs a route or field that the code no longer has."}{" "}
        Runs use version {shortenHash(props.status.table)}.
      </p>
      {setAside.cause === "replaced" && !setAside.was_canary && (
        <div>
          <ChangeButton
            {...props}
            label="Activate it again"
            title={`Activate version ${version}?`}
            operation="rollback"
            to={setAside.table}
            confirmation="Activated"
          />
        </div>
      )}
    </div>
  );
}

/** With `hasLinks`, each version links to the page that shows it. */
export function Publications(props: VersionProps & { hasLinks?: boolean }) {
  const { url, router, status } = props;
  // Reloads under a constant key, so that the rows and any dialog opened from one stay mounted.
  const history = useQuery(
    () => get<Items<Publication>>(`${url}/history`, { router }),
    [],
    () => 60,
  );
  const [loadedRevision, setLoadedRevision] = useState(status.revision);
  if (loadedRevision !== status.revision) {
    setLoadedRevision(status.revision);
    history.reload();
  }
  const deployed: Publication = { action: "deployed with the code", table: status.deployed };
  const publications = [...(history.data?.items ?? []), deployed];
  const active = publications.find(
    ({ table, action }) => table === status.table && !CANARY_ACTION.test(action),
  );
  const [visible, showMoreButton] = useShowMore(publications, 20);
  return (
    <Card title="Versions" flush>
      <QueryBoundary query={history}>
        {() => (
          <div class="versions">
            <Table headers={["Version", "Action", "Actor", "Time", "Note", ""]}>
              {visible.map((publication) => {
                const { table, action, actor, at, note } = publication;
                return (
                  <tr key={at ?? ""}>
                    <td class="id">
                      {props.hasLinks ? (
                        <a href={buildLinkWithQuery({ version: table, rule: null })}>{shortenHash(table)}</a>
                      ) : (
                        shortenHash(table)
                      )}
                    </td>
                    <td>{capitalize(action)}</td>
                    <td>{actor?.id}</td>
                    <td class="nowrap">{at && formatDateTime(at)}</td>
                    <td>{note}</td>
                    <td class="number">
                      {publication === active && <span class="badge completed">Active</span>}
                      {table !== status.table && table !== status.canary?.table && (
                        <ChangeButton
                          {...props}
                          label={CANARY_ACTION.test(action) ? "Activate" : "Roll back"}
                          title={`Activate version ${shortenHash(table)}?`}
                          operation="rollback"
                          to={table}
                          confirmation={CANARY_ACTION.test(action) ? "Activated" : "Rolled back"}
                        />
                      )}
                    </td>
                  </tr>
                );
              })}
            </Table>
            {showMoreButton}
          </div>
        )}
      </QueryBoundary>
    </Card>
  );
}

function ArmSummary({ title, arm }: { title: string; arm: CanaryArm }) {
  const sortByCount = (counts: Record<string, number>) =>
    Object.entries(counts).sort(([, a], [, b]) => b - a);
  const formatRuns = (count: number) => `${formatCount(count)} (${formatShare(count / arm.runs)})`;
  return (
    <section class="stack" aria-label={title}>
      <h3>
        {title}: {pluralize(arm.runs, "run")}
      </h3>
      <ul>
        {sortByCount(arm.statuses).map(([status, count]) => (
          <li>
            <Status of={status} /> {formatRuns(count)}
          </li>
        ))}
      </ul>
      <small>{arm.runs ? "Routes" : "No run has reached this version yet."}</small>
      <ul>
        {sortByCount(arm.labels).map(([label, count]) => (
          <li>
            <span>{label}</span> {formatRuns(count)}
          </li>
        ))}
      </ul>
      {arm.p95_seconds !== null && (
        <small>P95 of completed runs: {formatDuration(arm.p95_seconds * 1000)}</small>
      )}
    </section>
  );
}

export function Canary(props: VersionProps) {
  const canary = props.status.canary!;
  const arms = useQuery(
    () => get<Record<string, CanaryArm>>(`${props.url}/canary`, { router: props.router }),
    [canary.table],
    () => 3 * POLL_SECONDS,
  );
  return (
    <Card
      title={`Canary: version ${shortenHash(canary.table)} takes ${canary.percent}% of runs`}
      flush
      actions={
        <>
          <ChangeButton
            {...props}
            label="Promote"
            title="Route all runs to the canary?"
            operation="promote"
            confirmation="Promoted"
          />
          <ChangeButton
            {...props}
            label="Stop the canary"
            title="Stop the canary?"
            operation="rollback"
            confirmation="Canary stopped"
          />
        </>
      }
    >
      <QueryBoundary query={arms}>
        {(loaded) => (
          <div class="two-columns canary-arms">
            <ArmSummary title="Active version" arm={loaded.stable} />
            <ArmSummary title="Canary version" arm={loaded.canary} />
          </div>
        )}
      </QueryBoundary>
      <small class="canary-caption">Runs since the canary started, among the workflow's newest 1,000.</small>
    </Card>
  );
}
