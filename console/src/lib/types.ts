/** The HTTP API response fields that the console reads. /openapi.json has the full schemas. */
import type { JsonObject, Json, Path } from "./json";
import type { Schema } from "./schema";

export type Items<T> = { items: T[] };
export type SearchScan = { count: number; since: string | null; is_complete: boolean };
export type ListPage<T> = Items<T> & { next: string | null; scan?: SearchScan | null };
export type Permission = "start" | "read" | "send" | "operate" | "approve" | "publish" | "reveal";
export type CurrentUser = { id: string; roles: string[]; permissions: Record<string, Permission[]> };
export type Config = { auth: string; issuer?: string; client_id?: string; scope?: string; audience?: string };

export type FieldError = { path: Path; message: string };
export type Problem = {
  status?: number;
  detail: string;
  cause?: string;
  errors?: FieldError[];
  problems?: { source: string; message: string }[];
};

export const STATUSES = ["running", "waiting", "needs_human", "paused", "completed", "failed", "cancelled"];
export const hasEnded = (status: string) => ["completed", "failed", "cancelled"].includes(status);

export type Failure = {
  type: string;
  message: string;
  step?: string;
  traceback?: string;
  details?: JsonObject;
};
export type RunSummary = {
  id: string;
  workflow: string;
  status: string;
  created: string;
  interrupted: boolean;
};
export type RunDetails = {
  fields: Record<string, string>;
  seconds: number | null;
  tokens: number | null;
  cost: number | null;
  is_cost_partial: boolean;
  is_partial: boolean;
  is_damaged: boolean;
  error: { step: string | null; type: string; message: string } | null;
};
export type BackfillRound = {
  lane: string;
  seq: number;
  run_id: string;
  status: string;
  missing: number | null;
};
export type Run = RunSummary & {
  output: Json;
  error: Failure | null;
  step: string | null;
  state: string | null;
  compensated: boolean;
  forked_from: string | null;
  backfill_of: string | null;
  erased: boolean;
  updated: string;
};

export type Usage = { model: string; input_tokens: number; output_tokens: number; cost: number | null };
export type Entry = {
  lane: string;
  partition?: string | null;
  seq: number;
  kind: string;
  step: string | null;
  at: string;
  ms?: number;
  attempt?: number;
  label?: string;
  signal?: string;
  actor?: { id: string; role?: string };
  info: JsonObject & { usage?: Usage };
  tokens: number;
  cost: number | null;
  copied: boolean;
  notes?: Entry[];
  version?: { plan?: string };
  backfills?: BackfillRound[]; // see `attachBackfills`
};
export type EntryData = { input?: Json; output?: Json };
export type Timeline = Items<Entry> & {
  count: number;
  totals: { steps: number; tokens: number; cost: number | null };
};

export type Task = {
  id: string;
  run_id: string;
  workflow: string;
  kind: string;
  step: string | null;
  created: string;
  deadline: string | null;
  why: string;
  terms: { name?: string; requesters?: string[]; approved_by?: string[]; needed?: number };
  data: Json;
  evidence: (Partial<Failure> & { approvals?: JsonObject[]; edited_by?: Json; before_edit?: Json }) | null;
};
export type TaskSummary = Task & { fields: Record<string, string> };
export type TaskForm = Task & {
  answers: string[];
  schema: Schema | null;
  may_answer?: boolean;
  acting_user?: string;
  acting_role?: string | null;
  editable?: string[];
};

export type PlanGraph = {
  nodes: { id: string; name: string; kind: string; aliases?: string[] }[];
  edges: { from: string; to: string; label: string | null; title?: string; kind: string }[];
};
export type Machine = {
  name: string;
  path: string;
  states: { name: string; initial: boolean; final: boolean }[];
  transitions: { from: string; to: string; event: string; guard: string | null; timer: Json }[];
};
export type Definition = {
  name: string;
  input_schema: Schema;
  plan: string;
  approvals?: string[];
  is_conversation?: boolean;
  budgets?: Json[];
  graph: PlanGraph;
  tables: { path: string; name: string; input_schema: Schema }[];
  machines: Machine[];
  events: Record<string, Schema | null>;
};

export type StateOccupancy = { run_id: string; status: string; since: string; seconds: number };
export type StateCount = { state: string; count: number; longest: StateOccupancy | null };
