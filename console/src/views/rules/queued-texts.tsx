/** One page of the texts that an intent router could not classify. */
import { useState } from "preact/hooks";
import { get, path, post, remove } from "../../lib/api";
import { pluralize } from "../../lib/format";
import { useAction, useQuery } from "../../lib/hooks";
import { useListPosition } from "../../lib/list-position";
import { buildLink, buildLinkWithQuery } from "../../lib/route";
import { useCurrentUser } from "../../lib/session";
import type { ListPage } from "../../lib/types";
import { showToast } from "../../components/dialogs";
import {
  Card,
  Checkbox,
  DownloadButtons,
  EmptyState,
  ErrorAlert,
  QueryBoundary,
  RelativeTime,
  type Tab,
  Tabs,
} from "../../components/common";
import { Pager } from "../../components/lists";
import { POLL_SECONDS, type Router } from "./types";
import { UndoBar } from "./undo-bar";

type QueuedText = {
  id: string;
  run_id: string;
  at: string;
  text: string;
  count: number;
  guess: string | null;
  label: string | null;
  labelled_by: string | null;
  dismissed: boolean;
};
export type TextListProps = Router & { labels: string[]; list?: string; cursor?: string };

const PAGE_SIZE = 50;
const LISTS = {
  unlabelled: { title: "To label", empty: "Nothing to label" },
  labelled: { title: "Labelled", empty: "No text has a label yet" },
  dismissed: { title: "Dismissed", empty: "No text is dismissed" },
};

export function TextList({ workflow, router, labels, cursor, ...props }: TextListProps) {
  const user = useCurrentUser();
  const list = props.list === "labelled" || props.list === "dismissed" ? props.list : "unlabelled";
  const url = path`/workflows/${workflow}/intents`;
  const [reveal, setReveal] = useState(false);
  const [lastDismissed, setLastDismissed] = useState<QueuedText>();
  // By text id. They are kept here, since a row unmounts when a refresh moves it to another page.
  const [unsavedLabels, setUnsavedLabels] = useState<Record<string, string | undefined>>({});
  const query = { router, reveal, labelled: list === "labelled", dismissed: list === "dismissed" };
  const texts = useQuery(
    () => get<ListPage<QueuedText>>(`${url}/texts`, { ...query, cursor, limit: PAGE_SIZE }),
    [list, cursor, reveal],
    () => (reveal ? 0 : POLL_SECONDS), // each reveal adds a record to the audit trails
  );
  useListPosition(!!texts.data);
  const undoAction = useAction();

  const buildUrl = ({ id }: QueuedText) => url + path`/texts/${id}`;
  const chooseLabel = ({ id }: QueuedText, label?: string) =>
    setUnsavedLabels((previous) => ({ ...previous, [id]: label }));
  async function saveLabel(text: QueuedText, label: string) {
    await post(buildUrl(text), { label }, { query: { router } }).finally(texts.reload);
    chooseLabel(text, undefined);
    showToast(`Labelled as ${label}`);
  }
  async function dismissText(text: QueuedText) {
    await remove(buildUrl(text), { router }).finally(texts.reload);
    setLastDismissed(text);
  }
  async function restoreText(text: QueuedText) {
    await post(`${buildUrl(text)}/restore`, {}, { query: { router } }).finally(texts.reload);
    setLastDismissed(undefined);
    showToast("Restored");
  }
  const tabs = Object.entries(LISTS).map(([name, { title }]): Tab => [
    name,
    title,
    buildLinkWithQuery({ list: name, cursor: null }),
  ]);

  return (
    <Card
      title="Texts that the router could not classify"
      flush
      actions={
        <>
          {user.hasPermission("reveal", workflow) && (
            <Checkbox label="Show private texts" checked={reveal} onToggle={setReveal} />
          )}
          {list === "labelled" && (
            <DownloadButtons
              from={`${url}/examples`}
              query={{ router, reveal }}
              name={router}
              formats={["csv", "yaml"]}
            />
          )}
        </>
      }
    >
      <div class="queue-header stack">
        <Tabs tabs={tabs} current={list} />
        <ErrorAlert problem={undoAction.problem} />
      </div>
      <QueryBoundary query={texts}>
        {({ items, next }) => (
          <>
            {items.length ? (
              <ul class="queued-texts">
                {items.map((text) => (
                  <TextRow
                    key={text.id}
                    {...{ text, labels, chooseLabel, saveLabel, dismissText, restoreText }}
                    chosenLabel={unsavedLabels[text.id] ?? text.label ?? text.guess ?? ""}
                    canEdit={user.hasPermission("publish", workflow)}
                  />
                ))}
              </ul>
            ) : (
              <EmptyState title={cursor ? "No older texts" : LISTS[list].empty} />
            )}
            <Pager cursor={cursor} next={next} firstLabel="Newest" nextLabel="Older" />
          </>
        )}
      </QueryBoundary>
      {lastDismissed && (
        <UndoBar
          undo={() => undoAction.run(() => restoreText(lastDismissed))}
          close={() => setLastDismissed(undefined)}
        >
          Dismissed “{lastDismissed.text}”
        </UndoBar>
      )}
    </Card>
  );
}

/** Has its own action, so that a pending request for another text does not make it ignore a click. */
function TextRow(props: {
  text: QueuedText;
  labels: string[];
  chosenLabel: string;
  canEdit: boolean;
  chooseLabel: (text: QueuedText, label: string) => void;
  saveLabel: (text: QueuedText, label: string) => Promise<void>;
  dismissText: (text: QueuedText) => Promise<void>;
  restoreText: (text: QueuedText) => Promise<void>;
}) {
  const { text, chosenLabel } = props;
  const action = useAction();
  function onSubmit(event: Event) {
    event.preventDefault();
    action.run(() => props.saveLabel(text, chosenLabel));
  }
  return (
    <li>
      <div>
        <p class="text">{text.text}</p>
        <small>
          {text.count > 1 && <span class="badge">{pluralize(text.count, "time")}</span>}{" "}
          <a data-row href={buildLink("runs", text.run_id)} title={`Run ${text.run_id}`}>
            <RelativeTime at={text.at} />
          </a>
          {text.labelled_by && ` · labelled by ${text.labelled_by}`}
        </small>
        <ErrorAlert problem={action.problem} />
      </div>
      {!props.canEdit ? (
        text.label && <span class="badge">{text.label}</span>
      ) : text.dismissed ? (
        <button onClick={() => action.run(() => props.restoreText(text))}>Restore</button>
      ) : (
        <form onSubmit={onSubmit}>
          <select
            aria-label="Label"
            required
            value={chosenLabel}
            onChange={({ currentTarget }) => props.chooseLabel(text, currentTarget.value)}
          >
            <option value="">Label…</option>
            {props.labels.map((name) => (
              <option value={name}>{name}</option>
            ))}
          </select>
          <button class="primary" aria-busy={action.busy}>
            Save
          </button>
          <button type="button" onClick={() => action.run(() => props.dismissText(text))}>
            Dismiss
          </button>
        </form>
      )}
    </li>
  );
}
