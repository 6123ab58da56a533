/** The errors and warnings of a draft, which the server checks after each pause in typing. */
import { useEffect, useState } from "preact/hooks";
import { post, toProblem } from "../../lib/api";
import { capitalize, pluralize } from "../../lib/format";
import type { Finding } from "./types";

const MAX_EXPANDED_WARNINGS = 2; // of one rule
export const FILE_NAME = "draft.json";
const CHECK_DELAY_MS = 400;
const CELL_ADDRESS = /draft\.json!([A-Z]+)(\d+)/g;

export const toBlob = (rows: string[][]) => new Blob([JSON.stringify(rows)]);
const parseColumnIndex = (letters: string) =>
  [...letters].reduce((total, letter) => total * 26 + letter.charCodeAt(0) - 64, 0) - 1;

/** Replaces each cell address in `text` with the rule and column that the editor shows. */
export const describeAddresses = (text: string, rows: string[][]) =>
  text
    .replace(
      CELL_ADDRESS,
      (_, letters, number) => `rule ${number - 1}, ${rows[0][parseColumnIndex(letters)]}`,
    )
    .replaceAll(FILE_NAME, "the table");

async function fetchFindings(url: string, router: string, rows: string[][]): Promise<Finding[]> {
  try {
    const query = { router, name: FILE_NAME };
    return (await post<{ findings: Finding[] }>(`${url}/check`, toBlob(rows), { query })).findings;
  } catch (error) {
    const { problems, detail } = toProblem(error);
    if (!problems) return [{ severity: "warning", place: "", message: `The check failed: ${detail}` }];
    return problems.map(({ source, message }) => ({ severity: "error", place: source, message }));
  }
}

/** Returns the findings of the latest check by "ROW:COLUMN" index, or by "" if they are not at a rule. */
export function useFindings(url: string, router: string, rows: string[][]) {
  const [checked, setChecked] = useState({ rows, findings: [] as Finding[] });
  useEffect(() => {
    let isCurrent = true;
    const timer = setTimeout(async () => {
      const findings = await fetchFindings(url, router, rows);
      if (isCurrent) setChecked({ rows, findings });
    }, CHECK_DELAY_MS);
    return () => {
      isCurrent = false;
      clearTimeout(timer);
    };
  }, [rows]);
  // Until the next check, a finding follows its row when that moves, and disappears when that is edited.
  const rowIndexes = new Map(rows.map((row, index) => [row, index]));
  return Map.groupBy(checked.findings, ({ place }) => {
    const [match] = place.matchAll(CELL_ADDRESS);
    if (!match || match[2] === "1") return "";
    return `${rowIndexes.get(checked.rows[Number(match[2]) - 1])}:${parseColumnIndex(match[1])}`;
  });
}

/** A table row below a rule, as wide as the table, since a warning is too long for a cell. */
export function WarningsRow({ messages, columnCount }: { messages: string[]; columnCount: number }) {
  const paragraphs = messages.map((message) => <p>{capitalize(message)}</p>);
  const collapsed = paragraphs.slice(MAX_EXPANDED_WARNINGS);
  return (
    messages.length > 0 && (
      <tr class="rule-warnings">
        <td />
        <td colSpan={columnCount - 1}>
          {paragraphs.slice(0, MAX_EXPANDED_WARNINGS)}
          {collapsed.length > 0 && (
            <details>
              <summary>{pluralize(collapsed.length, "more warning")}</summary>
              {collapsed}
            </details>
          )}
        </td>
      </tr>
    )
  );
}
