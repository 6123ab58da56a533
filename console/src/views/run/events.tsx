/** The events that the current user may send to a run. */
import { useState } from "preact/hooks";
import { get, createIdempotencyKey, path, post } from "../../lib/api";
import { humanize } from "../../lib/format";
import { createEmptyValue } from "../../lib/schema";
import { useCurrentUser } from "../../lib/session";
import { hasEnded, type Items } from "../../lib/types";
import { Dialog, Form, showToast } from "../../components/dialogs";
import { Select, ErrorAlert } from "../../components/common";
import { SchemaEditor } from "../../components/schema-editor";
import { useRecordQuery } from "./queries";
import type { RunViewProps } from "./types";

const MAX_ROLES_TRIED = 10;

/** Returns the allowed events of the first role in `roles` that has any. */
async function fetchAllowedEvents(
  run: string,
  roles: string[],
  buildRoleHeaders: (role?: string) => Record<string, string>,
) {
  for (const role of roles.length ? roles.slice(0, MAX_ROLES_TRIED) : [undefined]) {
    const { items } = await get<Items<string>>(path`/runs/${run}/events`, {}, buildRoleHeaders(role));
    if (items.length) return { role, items };
  }
  return { role: roles[0], items: [] };
}

export function Events(props: RunViewProps) {
  const { run, trace, definition } = props;
  const { roles, hasPermission } = useCurrentUser();
  const buildRoleHeaders = (role = ""): Record<string, string> =>
    roles.length > 1 ? { "Handrail-Role": role } : {};
  const [selectedRole, setSelectedRole] = useState<string>();
  const [openEvent, setOpenEvent] = useState<string>();
  const events = useRecordQuery(
    async () =>
      hasEnded(run.status)
        ? undefined
        : fetchAllowedEvents(run.id, selectedRole ? [selectedRole] : roles, buildRoleHeaders),
    [selectedRole],
    trace.lanes,
  );
  const role = selectedRole ?? events.data?.role ?? roles[0];
  const headers = buildRoleHeaders(role);
  // A conversation's own events are sent from its messages.
  const allowed = events.data?.items.filter(
    (name) => !definition?.is_conversation || name in definition.events,
  );
  // The dialog is outside the list, so that a change of state cannot discard its input.
  const dialog = openEvent && (
    <SendEventDialog {...props} event={openEvent} headers={headers} close={() => setOpenEvent(undefined)} />
  );
  const isVisible = !hasEnded(run.status) && (!!run.state || !!allowed?.length || !!events.problem);
  return (
    <>
      {isVisible && (
        <section class="card card-body row" aria-label="Events">
          <strong>Events</strong>
          {roles.length > 1 && (
            <Select
              label="Acting as"
              value={role}
              options={roles.map((name) => [name])}
              onSelect={setSelectedRole}
            />
          )}
          <ErrorAlert problem={events.problem} retry={events.reload} />
          {allowed?.map((event) => (
            <button key={event} onClick={() => setOpenEvent(event)}>
              Send “{event}”
            </button>
          ))}
          {allowed?.length === 0 && <span class="muted">No events are available to you in this state.</span>}
          {allowed && hasPermission("send", run.workflow) && (
            <RefusedEvents {...props} allowed={allowed} role={role} />
          )}
        </section>
      )}
      {dialog}
    </>
  );
}

/** Lists the events of the current state that their guards refuse. */
function RefusedEvents({
  run,
  definition,
  allowed,
  role,
}: RunViewProps & { allowed: string[]; role?: string }) {
  const machine = definition?.machines.findLast(({ path }) => `${run.step}/`.startsWith(`${path}/`));
  const refused = (machine?.transitions ?? []).filter(
    ({ from, event, guard, timer }) => from === run.state && guard && !timer && !allowed.includes(event),
  );
  if (run.status !== "waiting" || !refused.length) return null;
  return (
    <ul class="refused-events muted">
      {[...Map.groupBy(refused, ({ event }) => event)].map(([event, transitions]) => (
        <li>
          <strong>{humanize(event)}</strong> is refused{role && ` for the role ${role}`}. It requires{" "}
          <code>{transitions.map(({ guard }) => guard).join(" or ")}</code>.
        </li>
      ))}
    </ul>
  );
}

function SendEventDialog({
  run,
  definition,
  reload,
  event,
  headers,
  close,
}: RunViewProps & { event: string; headers: Record<string, string>; close: () => void }) {
  const schema = definition?.events[event] ?? {};
  const [payload, setPayload] = useState(createEmptyValue(schema, schema));
  const [key, setKey] = useState(createIdempotencyKey);
  async function sendEvent() {
    await post(
      path`/runs/${run.id}/events`,
      { event, payload },
      { headers: { ...headers, "Idempotency-Key": key } },
    );
    close();
    showToast(`Sent “${event}”`);
    reload();
  }
  const editor = (
    <SchemaEditor
      schema={schema}
      workflow={run.workflow}
      value={payload}
      onChange={(value) => (setPayload(value), setKey(createIdempotencyKey()))}
      bodyKey="payload"
    />
  );
  return (
    <Dialog title={`Send “${event}” to ${run.id}`} close={close}>
      <Form submitLabel="Send" submit={sendEvent} cancel={close}>
        {schema.properties || (schema.type && schema.type !== "object") ? (
          editor
        ) : (
          <details>
            <summary>Add a payload</summary>
            {editor}
          </details>
        )}
      </Form>
    </Dialog>
  );
}
