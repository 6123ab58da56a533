import { useState } from "preact/hooks";
import { useAction } from "../../lib/hooks";
import { Card, ErrorAlert } from "../../components/common";
import { fetchReview, ReviewDialog, type ReviewedFile } from "./review";
import type { VersionProps } from "./types";

export function Upload(props: VersionProps) {
  const action = useAction();
  const [sheet, setSheet] = useState("");
  const [reviewed, setReviewed] = useState<ReviewedFile>();
  async function review(input: HTMLInputElement) {
    const file = input.files![0];
    // A copy, so that what is published is what was reviewed even if the file is saved again.
    const content = new Blob([await file.arrayBuffer()]);
    const query = { router: props.router, name: file.name, sheet };
    input.value = "";
    setReviewed(await fetchReview(props.url, content, query));
  }
  return (
    <Card title="Upload a table">
      <p class="muted">
        Download the table, edit it, and upload it here. You see its conflicts and its effect before anything
        is published.
      </p>
      <div class="stack">
        <label class="field">
          <span>Spreadsheet or rules file</span>
          <input
            type="file"
            accept=".xlsx,.csv,.tsv,.yaml,.yml,.json"
            onChange={({ currentTarget }) => action.run(() => review(currentTarget))}
          />
        </label>
        <label class="field">
          <span>
            Sheet <small>if the workbook has several</small>
          </span>
          <input type="text" value={sheet} onInput={(event) => setSheet(event.currentTarget.value)} />
        </label>
      </div>
      {action.busy && <div class="loading" role="status" aria-label="Checking" />}
      <ErrorAlert problem={action.problem} />
      {reviewed && (
        <ReviewDialog
          {...props}
          {...reviewed}
          title={`Review ${reviewed.query.name}`}
          close={() => setReviewed(undefined)}
        />
      )}
    </Card>
  );
}
