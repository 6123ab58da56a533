/** Sends the answer to a task, and finds out what became of it. */
import { get, path, post } from "../../lib/api";
import type { JsonObject } from "../../lib/json";
import type { Items, Run, Task } from "../../lib/types";
import { describeAnswer } from "../task";

const SUPPLY_WAIT_SECONDS = 5;

/** `reopenedId` is the task that replaces `task` when a supplied value fails again. */
export type AnswerResult = { message: string; reopenedId?: string };

const fetchOpenTasks = async (runId: string) => (await get<Items<Task>>("/tasks", { run_id: runId })).items;

export async function sendAnswer(task: Task, name: string, body: JsonObject): Promise<AnswerResult> {
  const url = path`/tasks/${task.id}/${name}`;
  if (name !== "supply" || task.kind !== "needs_human") {
    await post(url, body);
    return { message: describeAnswer(task, name, body) };
  }
  const knownIds = (await fetchOpenTasks(task.run_id)).map(({ id }) => id);
  const run = await post<Run>(url, body, { query: { wait: SUPPLY_WAIT_SECONDS } });
  const openTasks = await fetchOpenTasks(task.run_id).catch(() => []); // the answer is already recorded
  const reopened = openTasks.find(({ id, kind }) => kind === "needs_human" && !knownIds.includes(id));
  if (reopened) return { message: `The run stopped again: ${reopened.why}`, reopenedId: reopened.id };
  if (run.status === "failed")
    return { message: `The run failed with this result. ${run.error?.message ?? ""}` };
  if (run.status === "running") return { message: "Sent. The run is still working with this result." };
  return { message: describeAnswer(task, name, body) };
}
