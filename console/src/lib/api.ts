import { getAccessToken } from "./auth";
import { type Json, parse } from "./json";
import type { Problem } from "./types";

export type Query = Record<string, string | number | boolean | null | undefined>;
type Options = { query?: Query; headers?: Record<string, string>; signal?: AbortSignal };

export class ApiError extends Error {
  constructor(readonly problem: Problem) {
    super(problem.detail);
  }
}

export const toProblem = (error: unknown): Problem =>
  error instanceof ApiError
    ? error.problem
    : { detail: error instanceof Error ? error.message : String(error) };

/** A template tag that escapes each part: path`/runs/${id}`. */
export const path = (literals: TemplateStringsArray, ...parts: string[]) =>
  String.raw(literals, ...parts.map(encodeURIComponent));

export function appendQuery(url: string, query: Query = {}) {
  const entries = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return entries.length ? `${url}?${new URLSearchParams(entries.map(([k, v]) => [k, String(v)]))}` : url;
}

export async function request(
  method: string,
  url: string,
  body: Json,
  { query, headers, signal }: Options = {},
) {
  const accessToken = await getAccessToken();
  const isBinary = body instanceof Blob;
  const response = await fetch(appendQuery(url, query), {
    method,
    body: isBinary ? body : JSON.stringify(body),
    signal,
    cache: "no-store",
    headers: {
      Accept: "application/json",
      ...(body !== undefined && {
        "Content-Type": isBinary ? "application/octet-stream" : "application/json",
      }),
      ...(accessToken && { Authorization: `Bearer ${accessToken}` }),
      ...headers,
    },
  }).catch(() => {
    throw new ApiError({ detail: "The server cannot be reached." });
  });
  if (response.ok) return response;
  if (response.status === 401) dispatchEvent(new Event("signedout"));
  const errorBody = await response.json().catch(() => ({}));
  throw new ApiError({
    detail: `The server answered ${response.status}.`,
    ...errorBody,
    status: response.status,
  });
}

const readJson = async <T>(response: Response) => parse((await response.text()) || "null") as T;

export const get = <T>(url: string, query?: Query, headers?: Options["headers"]) =>
  request("GET", url, undefined, { query, headers }).then(readJson<T>);
export const post = <T>(url: string, body: Json = {}, options?: Options) =>
  request("POST", url, body, options).then(readJson<T>);
export const remove = (url: string, query: Query) => request("DELETE", url, undefined, { query });

/** Downloads with fetch, because a plain link cannot send the Authorization header. */
export async function download(url: string, query: Query, name: string) {
  const href = URL.createObjectURL(await (await request("GET", url, undefined, { query })).blob());
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Uses getRandomValues because randomUUID is unavailable outside a secure context. */
export const createIdempotencyKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
