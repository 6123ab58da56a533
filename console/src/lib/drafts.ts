/** Keeps unsent edits in memory, so that they survive a refresh of their data and a visit to another page. */
import { useState } from "preact/hooks";
import { isJsonEqual, type Json, rebaseEdits } from "./json";

const drafts = new Map<string, { base: Json; value: Json }>();

addEventListener("beforeunload", (event) => drafts.size > 0 && event.preventDefault());

export const hasDraft = (key: string) => drafts.has(key);
export const discardDraft = (key: string) => void drafts.delete(key);

/** Returns the edited copy of `base` and its setter. When `base` changes, the edits are applied to it. */
export function useDraft(key: string, base: Json): [Json, (value: Json) => void] {
  const [, setRevision] = useState(0);
  const draft = drafts.get(key);
  if (draft && !isJsonEqual(draft.base, base))
    Object.assign(draft, { base, value: rebaseEdits(draft.base, draft.value, base) });
  function setValue(value: Json) {
    if (isJsonEqual(value, base)) drafts.delete(key);
    else drafts.set(key, { base, value });
    setRevision((revision) => revision + 1);
  }
  return [draft ? draft.value : base, setValue];
}
