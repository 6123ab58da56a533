/** All shareable UI state is in the URL fragment: #/section/id?key=value. */
import { useState } from "preact/hooks";
import { type Query, appendQuery } from "./api";
import { useWindowEvent } from "./hooks";

export type Route = { section: string; id?: string; query: Record<string, string | undefined> };

export function getCurrentRoute(): Route {
  const url = new URL(location.hash.slice(1).replace(/^\/*/, "/"), location.origin);
  const [, section, id] = url.pathname.split("/");
  // URLSearchParams decodes a malformed escape where decodeURIComponent would throw.
  const decoded = id && new URLSearchParams(`id=${id.replaceAll("+", "%2B")}`).get("id");
  return {
    section: section || "inbox",
    id: decoded || undefined,
    query: Object.fromEntries(url.searchParams),
  };
}

export function useRoute() {
  const [, setHash] = useState(location.hash);
  useWindowEvent("hashchange", () => setHash(location.hash));
  return getCurrentRoute();
}

export const buildLink = (section: string, id?: string, query?: Query) =>
  appendQuery(`#/${section}${id ? `/${encodeURIComponent(id)}` : ""}`, query);

/** Returns the current route's link with `changes` merged into its query. */
export function buildLinkWithQuery(changes: Query) {
  const { section, id, query } = getCurrentRoute();
  return buildLink(section, id, { ...query, ...changes });
}

export const navigate = (url: string) => location.assign(url);
