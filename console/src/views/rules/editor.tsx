/** Edits a table's cells. */
import { Fragment } from "preact";
import { useEffect, useState } from "preact/hooks";
import { capitalize, pluralize, shortenHash } from "../../lib/format";
import { useAction } from "../../lib/hooks";
import { Card, ErrorAlert, useShowMore } from "../../components/common";
import { DialogButton } from "../../components/dialogs";
import { describeAddresses, FILE_NAME, toBlob, useFindings, WarningsRow } from "./findings";
import { fetchReview, ReviewDialog, type ReviewedFile } from "./review";
import type { VersionProps } from "./types";
import { UndoBar } from "./undo-bar";

/** `rows` starts with the header. `activeSha256` is the version that was active when editing began. */
export type Draft = { activeSha256: string; rows: string[][] };

function createRule([header, ...rules]: string[][]) {
  const ids = new Set(rules.map(([id]) => id));
  let number = rules.length + 1;
  while (ids.has(`rule_${number}`)) number++;
  return header.map((_, index) => (index ? "" : `rule_${number}`));
}

export function TableEditor(props: VersionProps & { draft: Draft; setDraft: (draft?: Draft) => void }) {
  const { url, router, status, draft, setDraft } = props;
  const { rows } = draft;
  const [header] = rows;
  const actionIndex = header.lastIndexOf("action");
  const setRows = (changed: string[][]) => setDraft({ ...draft, rows: changed });
  const findings = useFindings(url, router, rows);
  const errorKeys = [...findings.keys()].filter(
    (key) => !key.startsWith("undefined") && findings.get(key)!.some(({ severity }) => severity === "error"),
  );
  const action = useAction();
  const [reviewed, setReviewed] = useState<ReviewedFile>();
  const [filter, setFilter] = useState("");
  const [focus, setFocus] = useState<{ rowIndex: number; label?: string }>();
  const [lastRemoved, setLastRemoved] = useState<{ rowIndex: number; row: string[] }>();
  const matching = [...rows.keys()].filter(
    (index) => index && rows[index].some((cell) => cell.toLowerCase().includes(filter.toLowerCase())),
  );
  const [firstPage, showMoreButton] = useShowMore(matching, 50);
  const visible = [...new Set([...firstPage, ...errorKeys.map((key) => parseInt(key)), focus?.rowIndex ?? 0])]
    .filter((index) => index && index < rows.length)
    .sort((a, b) => a - b);
  useEffect(() => {
    if (focus?.label) document.querySelector<HTMLElement>(`[aria-label="${focus.label}"]`)?.focus();
  }, [focus]);

  function insertRule(rowIndex: number) {
    setRows(rows.toSpliced(rowIndex, 0, createRule(rows)));
    setFocus({ rowIndex, label: `Rule ${rowIndex}, id` });
  }
  function moveRule(from: number, direction: "up" | "down") {
    const rowIndex = from + (direction === "up" ? -1 : 1);
    setRows(rows.with(from, rows[rowIndex]).with(rowIndex, rows[from]));
    setFocus({ rowIndex, label: `Move rule ${rowIndex} ${direction}` });
  }
  function removeRule(rowIndex: number) {
    setRows(rows.toSpliced(rowIndex, 1));
    setLastRemoved({ rowIndex, row: rows[rowIndex] });
  }
  function restoreRule({ rowIndex, row }: { rowIndex: number; row: string[] }) {
    setRows(rows.toSpliced(rowIndex, 0, row));
    setLastRemoved(undefined);
  }
  async function addField({ field }: Record<string, string>) {
    // The prefix keeps a field named like "priority" from being read as that column.
    const title = /^(id|priority|action|description|notes?|comments?)$/i.test(field.trim())
      ? `$.${field.trim()}`
      : field.trim();
    if (header.includes(title)) throw new Error(`The table already has the column "${title}".`);
    setRows(rows.map((row, index) => row.toSpliced(actionIndex, 0, index ? "" : title)));
    setLastRemoved(undefined); // it lacks the column
  }
  async function review() {
    const file = await fetchReview(url, toBlob(rows), { router, name: FILE_NAME });
    const described = file.review.findings.map((finding) => ({
      ...finding,
      place: describeAddresses(finding.place, rows),
      message: describeAddresses(finding.message, rows),
    }));
    setReviewed({ ...file, review: { ...file.review, findings: described } });
  }
  const isDefault = (row: string[]) => row.slice(2, actionIndex).every((cell) => !cell.trim());
  const conflictNotice = draft.activeSha256 !== status.table && (
    <p class="notice warning">
      Someone activated version {shortenHash(status.table)} while you were editing. Publishing this draft
      replaces it: the review lists every difference.
    </p>
  );
  // The problems of a rejected table are shown at their cells.
  const problem = action.problem?.problems
    ? errorKeys.length && { detail: "Fix the marked cells first." }
    : action.problem;

  const listMessages = (rowIndex: number, columnIndex: number, severity: string) =>
    (findings.get(`${rowIndex}:${columnIndex}`) ?? [])
      .filter((finding) => finding.severity === severity)
      .map(({ message }) => describeAddresses(message, rows));

  function renderCell(rowIndex: number, columnIndex: number) {
    const errors = listMessages(rowIndex, columnIndex, "error");
    const descriptionId = `findings-${rowIndex}-${columnIndex}`;
    const isCondition = columnIndex > 1 && columnIndex < actionIndex;
    const inputProps = {
      autocomplete: "off",
      spellcheck: false,
      "aria-label": `Rule ${rowIndex}, ${header[columnIndex]}`,
      "aria-invalid": errors.length > 0,
      "aria-describedby": descriptionId,
      value: rows[rowIndex][columnIndex],
      onFocus: () => setFocus({ rowIndex }),
      onInput: ({ currentTarget }: { currentTarget: { value: string } }) =>
        setRows(rows.with(rowIndex, rows[rowIndex].with(columnIndex, currentTarget.value))),
    };
    return (
      <td data-title={header[columnIndex]} class={columnIndex === 1 ? "priority" : ""}>
        {columnIndex === actionIndex ? (
          <input {...inputProps} type="text" autocapitalize="off" list="rule-actions" />
        ) : (
          // A textarea grows with its content, so a long condition stays readable.
          <textarea
            {...inputProps}
            rows={1}
            class={isCondition ? "line code" : "line"}
            autocapitalize="off"
            placeholder={isCondition ? "any" : undefined}
            onKeyDown={(event) => event.key === "Enter" && event.preventDefault()}
          />
        )}
        <div id={descriptionId}>
          {errors.map((message) => (
            <p class="field-error">{capitalize(message)}</p>
          ))}
        </div>
      </td>
    );
  }
  const renderButton = (label: string, symbol: string, onClick: () => void, disabled = false) => (
    <button class="small" aria-label={label} title={label} {...{ onClick, disabled }}>
      {symbol}
    </button>
  );

  return (
    <Card
      title={`Draft of ${pluralize(rows.length - 1, "rule")}`}
      flush
      actions={
        (rows.length > 15 || filter) && (
          <input
            type="search"
            aria-label="Find a rule"
            placeholder="Find a rule"
            onInput={({ currentTarget }) => setFilter(currentTarget.value)}
          />
        )
      }
    >
      <div class="scrollable">
        <table class="rule-editor">
          <thead>
            <tr>
              <th />
              {header.map((title) => (
                <th>{title}</th>
              ))}
              <th />
            </tr>
          </thead>
          <tbody>
            {visible.map((index) => (
              <Fragment key={index}>
                <tr>
                  <th scope="row">{index}</th>
                  {header.map((_, columnIndex) => renderCell(index, columnIndex))}
                  <td class="rule-buttons">
                    {renderButton(`Move rule ${index} up`, "↑", () => moveRule(index, "up"), index === 1)}
                    {renderButton(
                      `Move rule ${index} down`,
                      "↓",
                      () => moveRule(index, "down"),
                      index === rows.length - 1,
                    )}
                    {renderButton(`Insert a rule above rule ${index}`, "+", () => insertRule(index))}
                    {renderButton(`Remove rule ${index}`, "×", () => removeRule(index))}
                  </td>
                </tr>
                <WarningsRow
                  messages={header.flatMap((_, columnIndex) => listMessages(index, columnIndex, "warning"))}
                  columnCount={header.length + 2}
                />
              </Fragment>
            ))}
          </tbody>
        </table>
      </div>
      {showMoreButton}
      <datalist id="rule-actions">
        {[...new Set(rows.slice(1).map((row) => row[actionIndex]))].slice(0, 200).map((label) => (
          <option value={label} />
        ))}
      </datalist>
      <div class="card-body stack">
        <p class="muted">
          The first matching rule wins; a higher priority goes first. A condition is a value, a list{" "}
          <code>a, b</code>, a comparison <code>&gt;= 5000</code>, a range <code>[1..5]</code> or{" "}
          <code>not(a)</code>.
        </p>
        {conflictNotice}
        {findings.get("")?.map(({ severity, message }) => (
          <p class={`notice ${severity === "error" ? "danger" : "warning"}`}>
            {describeAddresses(message, rows)}
          </p>
        ))}
        <ErrorAlert problem={problem || undefined} />
        <div class="row space-between">
          <div class="row">
            <button
              onClick={() => insertRule(rows.length - Number(rows.length > 1 && isDefault(rows.at(-1)!)))}
            >
              Add a rule
            </button>
            <DialogButton label="Add a field" title="Test another field" submitLabel="Add" submit={addField}>
              <label class="field">
                <span>Field of the input</span>
                <input type="text" name="field" required pattern=".*\S.*" autocomplete="off" />
              </label>
            </DialogButton>
          </div>
          <div class="row">
            <DialogButton
              label="Discard"
              title="Discard this draft?"
              submitLabel="Discard"
              danger
              submit={async () => setDraft(undefined)}
            />
            <button class="primary" aria-busy={action.busy} onClick={() => action.run(review)}>
              Review
            </button>
          </div>
        </div>
      </div>
      {lastRemoved && (
        <UndoBar undo={() => restoreRule(lastRemoved)} close={() => setLastRemoved(undefined)}>
          Removed rule “{lastRemoved.row[0]}”
        </UndoBar>
      )}
      {reviewed && (
        <ReviewDialog
          {...props}
          {...reviewed}
          title="Review the changes"
          notice={conflictNotice}
          onPublished={() => setDraft(undefined)}
          close={() => setReviewed(undefined)}
        />
      )}
    </Card>
  );
}
