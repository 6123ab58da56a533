import type { ComponentChildren } from "preact";
import { useEffect, useState } from "preact/hooks";
import { download, type Query } from "../lib/api";
import {
  formatDateTime,
  formatCount,
  formatRelativeTime,
  capitalize,
  parseStepPath,
  humanize,
} from "../lib/format";
import { type QueryResult, useAction } from "../lib/hooks";
import type { Problem } from "../lib/types";

export type Children = { children?: ComponentChildren };

export function Page({ title, subtitle, actions, children }: Children & PageProps) {
  useEffect(() => void (document.title = `${title} · Handrail`), [title]);
  return (
    <>
      <header class="page-header">
        <div>
          <h1>{title}</h1>
          {subtitle && <div class="subtitle">{subtitle}</div>}
        </div>
        <div class="row">{actions}</div>
      </header>
      {children}
    </>
  );
}
type PageProps = { title: string; subtitle?: ComponentChildren; actions?: ComponentChildren };

export function Card(props: Children & { title: string; actions?: ComponentChildren; flush?: boolean }) {
  return (
    <section class="card" aria-label={props.title}>
      <header>
        <h2>{props.title}</h2>
        <div class="row">{props.actions}</div>
      </header>
      <div class={props.flush ? "scrollable" : "card-body stack"}>{props.children}</div>
    </section>
  );
}

export const EmptyState = ({ title, children }: Children & { title: string }) => (
  <div class="empty">
    <strong>{title}</strong>
    <p>{children}</p>
  </div>
);

export const Status = ({ of }: { of: string }) => (
  <span class={`badge ${of}`}>{of === "needs_human" ? "Needs human" : humanize(of)}</span>
);

export const RelativeTime = ({ at }: { at: string }) => (
  <time dateTime={at} title={formatDateTime(at)}>
    {formatRelativeTime(at)}
  </time>
);

export function StepName({ path }: { path: string }) {
  const { name, parentName } = parseStepPath(path);
  return (
    <span title={path}>
      {parentName && <span class="muted">{parentName} / </span>}
      {name}
    </span>
  );
}

export function ErrorAlert({ problem, retry }: { problem?: Problem; retry?: () => void }) {
  if (!problem) return null;
  return (
    <div class="notice danger" role="alert">
      {problem.problems ? (
        <ul>
          {problem.problems.map(({ source, message }) => (
            <li>
              <strong>{source}</strong> {message}
            </li>
          ))}
        </ul>
      ) : (
        <p>{capitalize(problem.detail)}</p>
      )}
      {retry && <button onClick={retry}>Try again</button>}
    </div>
  );
}

/** Renders loading and error states. After a failed refresh, the previous data stays visible. */
export function QueryBoundary<T>({
  query,
  children,
}: {
  query: QueryResult<T>;
  children: (data: T) => ComponentChildren;
}) {
  return (
    <>
      <ErrorAlert problem={query.problem} retry={query.reload} />
      {query.data !== undefined
        ? children(query.data)
        : !query.problem && <div class="loading" role="status" aria-label="Loading" />}
    </>
  );
}

export const Tabs = ({ tabs, current }: { tabs: Tab[]; current: string }) => (
  <nav class="tabs">
    {tabs.map(([key, title, href]) => (
      <a href={href} aria-current={key === current ? "page" : undefined}>
        {title}
      </a>
    ))}
  </nav>
);
export type Tab = [key: string, title: string, href: string];

export const MetricList = ({ of }: { of: Record<string, ComponentChildren> }) => (
  <dl class="metrics">
    {Object.entries(of).map(([name, metric]) => (
      <div>
        <dt>{name}</dt>
        <dd>{metric}</dd>
      </div>
    ))}
  </dl>
);

/** A header that starts with "#" marks a numeric column. */
export const Table = ({ headers, children }: Children & { headers: string[] }) => (
  <table>
    <thead>
      <tr>
        {headers.map((header) =>
          header.startsWith("#") ? <th class="number">{header.slice(1)}</th> : <th>{header}</th>,
        )}
      </tr>
    </thead>
    <tbody>{children}</tbody>
  </table>
);

export function Select(props: {
  label: string;
  value?: string;
  options: string[][];
  onSelect: (v: string) => void;
}) {
  return (
    <label class="inline">
      {props.label}
      <select
        aria-label={props.label}
        value={props.value ?? ""}
        onChange={(event) => props.onSelect(event.currentTarget.value)}
      >
        {props.options.map(([value, title]) => (
          <option value={value}>{title ?? value}</option>
        ))}
      </select>
    </label>
  );
}

export const Checkbox = (props: {
  label: string;
  checked: boolean;
  onToggle: (checked: boolean) => void;
}) => (
  <label class="inline">
    <input type="checkbox" checked={props.checked} onChange={() => props.onToggle(!props.checked)} />
    {props.label}
  </label>
);

/** Returns the first `size` items and a button that shows more, so long lists render lazily. */
export function useShowMore<T>(items: T[], size: number): [T[], ComponentChildren] {
  const [visibleCount, setVisibleCount] = useState(size);
  const showMoreButton = items.length > visibleCount && (
    <button type="button" class="show-more" onClick={() => setVisibleCount(visibleCount * 3)}>
      Show more ({formatCount(items.length - visibleCount)} remaining)
    </button>
  );
  return [items.slice(0, visibleCount), showMoreButton];
}

export function DownloadButtons(props: { from: string; query?: Query; name: string; formats: string[] }) {
  const action = useAction();
  const saveFile = (format: string) =>
    download(props.from, { ...props.query, format }, `${props.name}.${format}`);
  return (
    <>
      <ErrorAlert problem={action.problem} />
      <span class="muted">Download</span>
      {props.formats.map((format) => (
        <button
          class="small"
          aria-label={`Download ${format.toUpperCase()}`}
          onClick={() => action.run(() => saveFile(format))}
        >
          {format.toUpperCase()}
        </button>
      ))}
    </>
  );
}
