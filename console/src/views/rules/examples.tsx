/** Reviews and publishes an intent router's labels as a new version of its examples. */
import { useState } from "preact/hooks";
import { post } from "../../lib/api";
import { formatShare, pluralize } from "../../lib/format";
import { useAction } from "../../lib/hooks";
import { ErrorAlert, Table, useShowMore } from "../../components/common";
import { Dialog } from "../../components/dialogs";
import { PublishForm, ReplayReport } from "./publish";
import type { Replay, RouteChange, VersionProps } from "./types";

type Evaluation = { texts: number; accuracy: number; coverage: number; precision: number | null };
type Review = {
  sha256: string;
  revision: string;
  changes: (RouteChange & { text: string })[];
  omitted: { private: number; unrouted: number };
  evaluation: { active: Evaluation; candidate: Evaluation } | null;
  replay: Replay | null;
  warnings: string[];
};

const METRICS = [
  ["accuracy", "Best guess is right"],
  ["coverage", "Classified"],
  ["precision", "Right when classified"],
] as const;

export function PublishExamplesButton(props: VersionProps) {
  const action = useAction();
  const [review, setReview] = useState<Review>();
  const fetchReview = () => post<Review>(`${props.url}/review`, {}, { query: { router: props.router } });
  if (!props.canPublish) return null;
  return (
    <>
      <ErrorAlert problem={action.problem} />
      <button
        class="primary"
        aria-busy={action.busy}
        onClick={() => action.run(() => fetchReview().then(setReview))}
      >
        Review and publish labels
      </button>
      {review && <ExamplesDialog {...props} review={review} close={() => setReview(undefined)} />}
    </>
  );
}

function ExamplesDialog({
  url,
  router,
  reload,
  review,
  close,
}: VersionProps & { review: Review; close: () => void }) {
  const { sha256, revision, omitted, evaluation, replay } = review;
  const [changes, showMoreButton] = useShowMore(review.changes, 10);
  const publish = (note: string, percent?: number) =>
    post(`${url}/publish`, { note, percent, revision, reviewed: sha256 }, { query: { router } }).then(reload);
  const warnings = [
    omitted.private && `Not included: ${pluralize(omitted.private, "text")} from private fields.`,
    omitted.unrouted && `Not included: ${pluralize(omitted.unrouted, "text")} whose label has no route.`,
    ...review.warnings,
  ].filter(Boolean);
  return (
    <Dialog title="Review the examples" close={close}>
      <p class="notice" tabIndex={-1} autofocus>
        {changes.length
          ? `${pluralize(review.changes.length, "example")} will change.`
          : "The active examples have every label."}
      </p>
      {warnings.map((warning) => (
        <p class="notice warning">{warning}</p>
      ))}
      {changes.length > 0 && (
        <Table headers={["Text", "Label"]}>
          {changes.map(({ text, old_label, new_label }) => (
            <tr>
              <td class="text">{text}</td>
              <td class="nowrap">
                {old_label && <del>{old_label}</del>} {new_label && <ins>{new_label}</ins>}
              </td>
            </tr>
          ))}
        </Table>
      )}
      {showMoreButton}
      {evaluation && (
        <section aria-label="Evaluation">
          <h3>Evaluation on {pluralize(evaluation.active.texts, "held-out example")}, without the model</h3>
          <Table headers={["", "#Active", "#New"]}>
            {METRICS.map(([key, title]) => (
              <tr>
                <td>{title}</td>
                {[evaluation.active[key], evaluation.candidate[key]].map((share) => (
                  <td class="number">{formatShare(share)}</td>
                ))}
              </tr>
            ))}
          </Table>
        </section>
      )}
      {replay && <ReplayReport {...replay} noLabel="unclassified" />}
      {changes.length ? <PublishForm {...{ publish, close }} /> : <button onClick={close}>Close</button>}
    </Dialog>
  );
}
