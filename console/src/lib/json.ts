/** User data of unknown shape. */
export type Json = unknown;
export type JsonObject = Record<string, Json>;
export type Path = (string | number)[];

declare global {
  interface JSON {
    rawJSON(source: string): Json;
    isRawJSON?(value: Json): boolean;
  }
}

/** Parses JSON without losing precision in integers above 2^53, such as account numbers. */
export function parse(text: string): Json {
  return JSON.parse(text, (_key, value, context?: { source: string }) =>
    context && Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(context.source) : value,
  );
}

export const isJsonObject = (value: Json): value is JsonObject =>
  typeof value === "object" && value !== null && !Array.isArray(value) && !JSON.isRawJSON?.(value);

export const formatJson = (value: Json) => JSON.stringify(value, null, 2) ?? "";
export const toText = (value: Json) => (typeof value === "string" ? value : (JSON.stringify(value) ?? ""));
export const isJsonEqual = (a: Json, b: Json) => JSON.stringify(a) === JSON.stringify(b);

export const MASK = "********";

const REPLACE = "$replace";

/** For a list that a form has changed, each item's index in the original list. A new item has none. */
const originalIndexes = new WeakMap<Json[], (number | undefined)[]>();

/** `toSpliced` for one item, which also records where the items came from. */
export function spliceItem(items: Json[], index: number, ...replacement: Json[]) {
  const indexes = originalIndexes.get(items) ?? [...items.keys()];
  const result = items.toSpliced(index, 1, ...replacement);
  originalIndexes.set(result, indexes.toSpliced(index, 1, ...replacement.map(() => indexes[index])));
  return result;
}

/** Builds the merge patch from `before` to `after`. Nulls use $replace, since a bare null can delete a key. */
export function buildEdits(before: Json, after: Json): Json {
  if (after == null) return { [REPLACE]: null };
  if (Array.isArray(before) && Array.isArray(after) && JSON.stringify(before).includes(MASK))
    return buildIndexEdits(before, after) ?? after;
  if (!isJsonObject(after)) return after;
  if (!isJsonObject(before)) return before === MASK ? after : { [REPLACE]: after };
  if (REPLACE in after || Object.keys(before).some((key) => !Object.hasOwn(after, key)))
    return { [REPLACE]: after };
  const changed = Object.keys(after).filter((key) => !isJsonEqual(before[key], after[key]));
  return Object.fromEntries(changed.map((key) => [key, buildEdits(before[key], after[key])]));
}

/** Items may differ only in their masked fields, so they are addressed by their original index. */
function buildIndexEdits(before: Json[], after: Json[]) {
  const indexes = originalIndexes.get(after);
  if (!indexes) return undefined;
  const result: JsonObject = Object.fromEntries(before.map((_, index) => [index, null]));
  let nextIndex = before.length;
  after.forEach((item, position) => {
    const index = indexes[position] ?? nextIndex++;
    if (index < before.length && isJsonEqual(before[index], item)) delete result[index];
    else result[index] = buildEdits(before[index], item);
  });
  return result;
}

/** Applies the changes from `base` to `edited` to `newBase`, which has the shape of `base` where unmasked. */
export function rebaseEdits(base: Json, edited: Json, newBase: Json): Json {
  if (isJsonEqual(base, edited)) return newBase;
  if (isJsonObject(base) && isJsonObject(edited) && isJsonObject(newBase))
    return Object.fromEntries(
      Object.keys(edited).map((key) => [key, rebaseEdits(base[key], edited[key], newBase[key])]),
    );
  if (!Array.isArray(base) || !Array.isArray(edited) || !Array.isArray(newBase)) return edited;
  const indexes = originalIndexes.get(edited);
  if (!indexes) return edited; // typed as JSON, so the origin of each item is unknown
  const result = edited.map((item, position) => {
    const index = indexes[position];
    return index === undefined ? item : rebaseEdits(base[index], item, newBase[index]);
  });
  originalIndexes.set(result, indexes);
  return result;
}

export type Difference = { path: Path; before: Json; after: Json };

export function findDifferences(before: Json, after: Json, path: Path = []): Difference[] {
  if (isJsonEqual(before, after)) return [];
  if (Array.isArray(before) && Array.isArray(after)) {
    const longer = before.length > after.length ? before : after;
    return longer.flatMap((_, index) => findDifferences(before[index], after[index], [...path, index]));
  }
  if (!isJsonObject(before) || !isJsonObject(after)) return [{ path, before, after }];
  return Object.keys({ ...before, ...after }).flatMap((key) =>
    findDifferences(before[key], after[key], [...path, key]),
  );
}
