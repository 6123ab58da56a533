/** Starts a new run from a step or a fan-out of this one. */
import { useState } from "preact/hooks";
import { createIdempotencyKey, path, post } from "../../lib/api";
import { isJsonEqual, type Json, MASK, toText } from "../../lib/json";
import { buildLink, navigate } from "../../lib/route";
import { useCurrentUser } from "../../lib/session";
import type { Run } from "../../lib/types";
import { DialogButton } from "../../components/dialogs";
import { SchemaEditor } from "../../components/schema-editor";
import type { Span } from "./spans";
import type { Trace } from "./trace";
import type { RunViewProps } from "./types";

/** Returns the root lane's record that opened the fan-out of `span`, or the one that contains it. */
function findFanOutEntry(trace: Trace, span: Span) {
  let outermost: Span | undefined = span;
  while (outermost?.entry.lane) {
    const laneName: string = outermost.entry.lane;
    outermost = trace.lanes.find(({ name }) => name === laneName)?.fork;
  }
  const lastSeq = outermost?.branches ? outermost.entry.seq : -1;
  return trace.root.entries.findLast(({ kind, seq }) => kind === "forked" && seq <= lastSeq);
}

export function ForkButton({ run, trace, span, input }: RunViewProps & { span: Span; input: Json }) {
  const { hasPermission } = useCurrentUser();
  const [value, setValue] = useState(input);
  const [key, setKey] = useState(createIdempotencyKey); // a retry after a lost response creates no duplicate fork
  const fanOut = findFanOutEntry(trace, span);
  const start = fanOut ?? (!span.entry.lane && span.entry.ms !== undefined ? span.entry : undefined);
  if (
    !start ||
    start.step?.startsWith("!undo") ||
    run.erased ||
    !hasPermission("operate", run.workflow) ||
    !hasPermission("start", run.workflow)
  )
    return null;

  async function startFork() {
    const body = { step: String(start!.seq), value: isJsonEqual(value, input) ? undefined : value };
    const fork = await post<Run>(path`/runs/${run.id}/fork`, body, { headers: { "Idempotency-Key": key } });
    navigate(buildLink("runs", fork.id));
  }
  return (
    <DialogButton
      label={span.entry.lane ? "Fork from the fan-out" : "Fork from here"}
      variant="small"
      title={fanOut ? "Fork from this fan-out" : "Fork from this step"}
      submitLabel="Start the fork"
      submit={startFork}
    >
      <p>
        A new run keeps what came before, then runs {fanOut ? "every branch" : "this step"} and all later
        steps again, with their effects.
      </p>
      {!fanOut && (
        <SchemaEditor
          schema={null}
          value={value}
          onChange={(edited) => (setValue(edited), setKey(createIdempotencyKey()))}
          bodyKey="value"
        />
      )}
      {!fanOut && toText(value).includes(MASK) && (
        <p class="muted">A field that still shows {MASK} keeps its private value.</p>
      )}
    </DialogButton>
  );
}
