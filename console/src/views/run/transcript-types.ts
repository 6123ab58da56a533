/** The response of `GET /runs/{id}/transcript`. */
import type { Json } from "../../lib/json";

export type WaitReason = "throttling" | "backoff" | "limit" | "paused" | "person" | "failed" | "interrupted";
export type Activity = "model" | "tools" | "other" | WaitReason;
export type TranscriptUsage = {
  input_tokens: number;
  output_tokens: number;
  cache_read_tokens: number;
  cache_write_tokens: number;
  cost: number;
  is_cost_partial: boolean;
};
export type ModelCall = {
  kind: "model_call";
  ms: number;
  model: string | null;
  attempt: number;
  text: string;
  stop: string | null;
  fault: string | null;
  error: string | null;
  is_rejected: boolean;
  usage: TranscriptUsage;
};
export type ToolCall = {
  name: string;
  arguments: Json;
  status: "pending" | "succeeded" | "failed" | "skipped" | "unfinished";
  result: Json;
  ms: number | null;
  is_estimate: boolean;
};
export type Part =
  | ModelCall
  | { kind: "message"; role: "system" | "user"; text: string }
  | { kind: "tools"; ms: number; calls: ToolCall[] }
  | { kind: "wait"; ms: number; reason: WaitReason; detail: string | null }
  | { kind: "error"; type: string; message: string }
  | { kind: "checkpoint"; name: string; value: Json };
export type Turn = {
  index: number;
  first_seq: number;
  last_seq: number;
  ms: number;
  other_ms: number;
  parts: Part[];
};
export type Transcript = {
  kind: "agent" | "conversation" | "step";
  ms: number;
  time: Partial<Record<Activity, number>>;
  usage: TranscriptUsage;
  is_erased: boolean;
  turn_count: number;
  turns: Turn[];
};
