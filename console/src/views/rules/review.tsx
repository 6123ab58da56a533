import type { ComponentChildren } from "preact";
import { post } from "../../lib/api";
import { capitalize, pluralize } from "../../lib/format";
import { type Json, toText } from "../../lib/json";
import { buildLinkWithQuery, navigate } from "../../lib/route";
import { Table, useShowMore } from "../../components/common";
import { Dialog } from "../../components/dialogs";
import { PublishForm, ReplayReport, RouteChangeCell } from "./publish";
import type { Finding, Replay, RouteChange, VersionProps } from "./types";

type RuleEdit = {
  rule: string;
  change: "added" | "removed" | "edited" | "moved";
  old_position: number | null;
  new_position: number | null;
  cells: { column: string; old: string; new: string }[];
};
type Review = {
  ok: boolean;
  sha256: string;
  replacing: string;
  revision: string;
  findings: Finding[];
  edits?: RuleEdit[];
  edit_count?: number;
  diff: {
    retyped: string[];
    changes: (RouteChange & { new_rule: string | null; example: Record<string, Json> })[];
    complete: boolean;
  };
  replay: Replay;
};
export type ReviewedFile = { content: Blob; query: Record<string, string>; review: Review };

export async function fetchReview(url: string, content: Blob, query: Record<string, string>) {
  return { content, query, review: await post<Review>(`${url}/review`, content, { query }) };
}

type DialogProps = { title: string; notice?: ComponentChildren; onPublished?: () => void; close: () => void };

export function ReviewDialog(props: VersionProps & ReviewedFile & DialogProps) {
  const { url, content, query, review, close } = props;
  const {
    errors = [],
    added = [],
    existing = [],
  } = Object.groupBy(review.findings, ({ severity, is_new }) =>
    severity === "error" ? "errors" : is_new === false ? "existing" : "added",
  );
  const isUnchanged = review.sha256 === review.replacing;
  async function publish(note: string, percent?: number) {
    await post(`${url}/publish`, content, { query: { ...query, note, percent, revision: review.revision } });
    props.onPublished?.();
    navigate(buildLinkWithQuery({ version: null, rule: null }));
    props.reload();
  }
  const tone = !review.ok ? "danger" : added.length ? "warning" : "success";
  return (
    <Dialog title={props.title} close={close}>
      <p class={`notice ${tone}`} tabIndex={-1} autofocus>
        {!review.ok
          ? "This table cannot be published until its errors are fixed."
          : isUnchanged
            ? "These rules are already active. A change to descriptions alone is not a new version."
            : added.length
              ? `This table can be published, but it has ${pluralize(added.length, "new warning")}.`
              : "This table has no new conflicts."}
      </p>
      {props.notice}
      <FindingList title="Errors" findings={errors} />
      {!isUnchanged && <EditList {...review} />}
      <FindingList title="New warnings" findings={added} />
      {existing.length > 0 && (
        <details>
          <summary>{pluralize(existing.length, "warning")} that the active table has too</summary>
          <FindingList title="Existing warnings" findings={existing} />
        </details>
      )}
      {!isUnchanged && <ImpactReport {...review} />}
      {review.ok && !isUnchanged ? (
        <PublishForm {...{ publish, close }} />
      ) : (
        <button onClick={close}>Close</button>
      )}
    </Dialog>
  );
}

function FindingList({ title, findings }: { title: string; findings: Finding[] }) {
  const [visible, showMoreButton] = useShowMore(findings, 5);
  if (!findings.length) return null;
  return (
    <section class="stack" aria-label={title}>
      <h3>{title}</h3>
      {visible.map(({ severity, place, message }) => (
        <p class={`notice ${severity === "error" ? "danger" : "warning"}`}>
          <strong>{place}:</strong> {message}
        </p>
      ))}
      {showMoreButton}
    </section>
  );
}

function EditList({ edits = [], edit_count = 0 }: Review) {
  const [visible, showMoreButton] = useShowMore(edits, 10);
  if (!edits.length) return null;
  return (
    <section aria-label="Changed rules">
      <h3>{pluralize(edit_count, "changed rule")}</h3>
      <Table headers={["Rule", "Old and new values"]}>
        {visible.map(({ rule, change, old_position, new_position, cells }) => (
          <tr>
            <td>
              {rule} <span class="badge">{capitalize(change)}</span>
            </td>
            <td>
              {change === "moved" && (
                <p>
                  <span class="muted">position</span> <del>{old_position}</del> → <ins>{new_position}</ins>
                </p>
              )}
              {cells.map((cell) => (
                <p>
                  <span class="muted">{cell.column}</span>{" "}
                  {change !== "added" && <del>{cell.old || "empty"}</del>}
                  {old_position && new_position && " → "}
                  {change !== "removed" && <ins>{cell.new || "empty"}</ins>}
                </p>
              ))}
            </td>
          </tr>
        ))}
      </Table>
      {showMoreButton || (edit_count > edits.length && <p class="muted">The other rules are not listed.</p>)}
    </section>
  );
}

const describeExample = (example: Record<string, Json>) =>
  Object.entries(example)
    .map(([field, value]) => `${field}: ${toText(value)}`)
    .join(" · ") || "any other input";

function ImpactReport({ diff, replay }: Review) {
  const [changes, showMoreButton] = useShowMore(diff.changes, 10);
  return (
    <>
      <h3>Decisions that change</h3>
      {diff.retyped.length > 0 && <p>Now compared as another type: {diff.retyped.join(", ")}</p>}
      {changes.length > 0 && (
        <div class="decision-changes">
          <Table headers={["Route", "By rule", "Example input"]}>
            {changes.map((change) => (
              <tr>
                <RouteChangeCell {...change} />
                <td>{change.new_rule}</td>
                <td>{describeExample(change.example)}</td>
              </tr>
            ))}
          </Table>
        </div>
      )}
      {showMoreButton}
      {diff.complete ? (
        !changes.length && <p>No input changes its route.</p>
      ) : (
        <p class="notice warning">There may be more changes than are listed.</p>
      )}
      <ReplayReport {...replay} />
    </>
  );
}
