/** Pauses, resumes, upgrades and cancels a run. */
import { path, post } from "../../lib/api";
import { capitalize } from "../../lib/format";
import { useAction, useQuery } from "../../lib/hooks";
import { fetchDefinition } from "../../lib/session";
import { hasEnded } from "../../lib/types";
import { ErrorAlert } from "../../components/common";
import { DialogButton, TextAreaField } from "../../components/dialogs";
import type { RunViewProps } from "./types";

export function Controls({ run, trace, reload }: RunViewProps) {
  const action = useAction();
  const currentPlan = useQuery(() => fetchDefinition(run.workflow), [run.workflow]).data?.plan;
  const sendOperation = (operation: string, body = {}) =>
    post(path`/runs/${run.id}/${operation}`, body).then(reload);
  const isResumable =
    run.interrupted ||
    run.status === "paused" ||
    (run.status === "failed" && !run.compensated && !run.erased);
  const runPlan = trace.root.entries.findLast(({ version }) => version?.plan)?.version?.plan;
  const isOutdated = !!currentPlan && !!runPlan && currentPlan !== runPlan;
  const isWaiting = run.status === "waiting" || run.status === "needs_human";
  const operation = isResumable ? "resume" : hasEnded(run.status) ? undefined : "pause";
  return (
    <>
      <ErrorAlert problem={action.problem} />
      {operation && (
        <button aria-busy={action.busy} onClick={() => action.run(() => sendOperation(operation))}>
          {capitalize(operation)}
        </button>
      )}
      {/* A release that only fixes a step's code has the same plan, so any stopped run may need it. */}
      {(isResumable || (isWaiting && isOutdated)) && (
        <DialogButton
          label="Resume with upgrade"
          title="Move this run to the current version?"
          submitLabel="Upgrade and resume"
          submit={() => sendOperation("resume", { upgrade: true })}
        >
          <p>
            The run keeps its finished steps and its open tasks, and continues on the workflow's current code.
            If its data no longer fits, nothing changes.
          </p>
        </DialogButton>
      )}
      {!hasEnded(run.status) && (
        <DialogButton
          label="Cancel run"
          title="Cancel this run?"
          submitLabel="Cancel the run"
          danger
          submit={({ reason }) => sendOperation("cancel", { reason: reason.trim() || undefined })}
        >
          <p>The run ends permanently, and its tasks are closed.</p>
          <TextAreaField name="reason" label="Reason" />
        </DialogButton>
      )}
    </>
  );
}
