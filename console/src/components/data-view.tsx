/** Displays user data. Values are always rendered as text, never as HTML. */
import { diffWordsWithSpace } from "diff";
import { createContext } from "preact";
import { useContext, useState } from "preact/hooks";
import { download, path } from "../lib/api";
import { formatCount, humanize } from "../lib/format";
import { useAction } from "../lib/hooks";
import { toText, findDifferences, type JsonObject, isJsonObject, type Json, formatJson } from "../lib/json";
import { useCurrentUser } from "../lib/session";
import { ErrorAlert, useShowMore } from "./common";

const MAX_TEXT_LENGTH = 2000;
const MAX_DEPTH = 5;
const isScalar = (value: Json) => !isJsonObject(value) && !Array.isArray(value);

const isFile = (value: Json): value is JsonObject =>
  isJsonObject(value) && Object.keys(value).sort().join() === "id,media_type,name,size";

/** The workflow that owns the uploaded files referenced in the data. */
export const FileWorkflowContext = createContext("");

/** On a callback page, the link's path, which also serves the task's files. */
export const CallbackPathContext = createContext("");

export function DataView({ value, depth = 0 }: { value: Json; depth?: number }) {
  if (isScalar(value) || depth > MAX_DEPTH) return <Scalar value={value} />;
  if (isFile(value)) return <Attachment id={toText(value.id)} name={toText(value.name)} />;
  if (!Object.keys(value as object).length) return <span class="muted">none</span>;
  return Array.isArray(value) ? (
    <ArrayView items={value} depth={depth} />
  ) : (
    <ObjectView fields={value as JsonObject} depth={depth} />
  );
}

function Scalar({ value }: { value: Json }) {
  const [expanded, setExpanded] = useState(false);
  if (value == null || value === "") return <span class="muted">{value === "" ? "empty" : "none"}</span>;
  const text = value === true ? "Yes" : value === false ? "No" : toText(value);
  if (expanded || text.length <= MAX_TEXT_LENGTH) return <bdi class="text">{text}</bdi>;
  return (
    <bdi class="text">
      {text.slice(0, MAX_TEXT_LENGTH)}…{" "}
      <button type="button" class="small" onClick={() => setExpanded(true)}>
        Show all {formatCount(text.length)} characters
      </button>
    </bdi>
  );
}

function Attachment({ id, name }: { id: string; name: string }) {
  const workflow = useContext(FileWorkflowContext);
  const callbackPath = useContext(CallbackPathContext);
  const mayDownload = useCurrentUser().hasPermission("reveal", workflow) || !!callbackPath;
  const action = useAction();
  const saveFile = () =>
    download((callbackPath || path`/workflows/${workflow}`) + path`/files/${id}`, {}, name);
  return (
    <span class="row">
      <Scalar value={name || id} />
      {mayDownload && (
        <button type="button" class="small" onClick={() => action.run(saveFile)}>
          Download
        </button>
      )}
      <ErrorAlert problem={action.problem} />
    </span>
  );
}

function ObjectView({ fields, depth }: { fields: JsonObject; depth: number }) {
  const [visible, showMoreButton] = useShowMore(Object.entries(fields), 50);
  return (
    <>
      <dl class="data">
        {visible.map(([name, value]) => (
          <div class={isScalar(value) || !Object.keys(value as object).length ? "" : "nested"}>
            <dt title={name}>{humanize(name)}</dt>
            <dd>
              <DataView value={value} depth={depth + 1} />
            </dd>
          </div>
        ))}
      </dl>
      {showMoreButton}
    </>
  );
}

function ArrayView({ items, depth }: { items: Json[]; depth: number }) {
  const [visible, showMoreButton] = useShowMore(items, 20);
  const rows = visible
    .filter(isJsonObject)
    .filter((row) => !isFile(row) && Object.values(row).every(isScalar));
  const columns = [...new Set(rows.flatMap(Object.keys))];
  return (
    <>
      {rows.length === visible.length && columns.length <= 6 ? (
        <div class="scrollable">
          <table class="data">
            <thead>
              <tr>
                {columns.map((name) => (
                  <th>{humanize(name)}</th>
                ))}
              </tr>
            </thead>
            <tbody>
              {rows.map((row) => (
                <tr>
                  {columns.map((name) => (
                    <td>
                      <Scalar value={row[name]} />
                    </td>
                  ))}
                </tr>
              ))}
            </tbody>
          </table>
        </div>
      ) : (
        <ol class="data">
          {visible.map((item) => (
            <li>
              <DataView value={item} depth={depth + 1} />
            </li>
          ))}
        </ol>
      )}
      {showMoreButton}
    </>
  );
}

/** A titled value with a toggle for raw JSON. */
export function ValueSection({ title, value }: { title: string; value: Json }) {
  const [raw, setRaw] = useState(false);
  return (
    <section class="value" aria-label={title}>
      <header>
        <h3>{title}</h3>
        <button type="button" class="ghost" aria-pressed={raw} onClick={() => setRaw(!raw)}>
          JSON
        </button>
      </header>
      {raw ? <pre>{formatJson(value)}</pre> : <DataView value={value} />}
    </section>
  );
}

export function DiffView({ before, after }: { before: Json; after: Json }) {
  const [visible, showMoreButton] = useShowMore(findDifferences(before, after), 50);
  if (!visible.length) return <p class="muted">Nothing changed.</p>;
  return (
    <>
      <dl class="data">
        {visible.map(({ path, before, after }) => (
          <div>
            <dt>
              {path.map((part) => (typeof part === "number" ? part + 1 : humanize(part))).join(" › ") ||
                "Value"}
            </dt>
            <dd class="text">
              <ValueDiff before={before} after={after} />
            </dd>
          </div>
        ))}
      </dl>
      {showMoreButton}
    </>
  );
}

function ValueDiff({ before, after }: { before: Json; after: Json }) {
  const isProse = typeof before === "string" && typeof after === "string" && /\s/.test(before);
  const parts = isProse && diffWordsWithSpace(before, after, { timeout: 100 });
  if (parts) {
    return (
      <>
        {parts.map(({ added, removed, value }) =>
          added ? <ins>{value}</ins> : removed ? <del>{value}</del> : value,
        )}
      </>
    );
  }
  return (
    <>
      <del>{toText(before ?? "none")}</del> → <ins>{toText(after ?? "none")}</ins>
    </>
  );
}
