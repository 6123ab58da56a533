const UNITS = [
  ["d", 86_400_000],
  ["h", 3_600_000],
  ["min", 60_000],
  ["s", 1000],
  ["ms", 1],
] as const;

export function formatDuration(ms: number, decimals = 1) {
  if (ms < 1) return "<1 ms";
  const [unit, size] = UNITS.find(([, size]) => ms >= size)!;
  return `${Number((ms / size).toFixed(ms / size < 10 && size > 1 ? decimals : 0))} ${unit}`;
}

export function formatRelativeTime(timestamp: string) {
  const ms = Date.parse(timestamp) - Date.now();
  if (Math.abs(ms) < 60_000) return ms > 5000 ? "in under a minute" : "just now";
  if (ms > 0) return `in ${formatDuration(ms, 0)}`;
  const [unit, size] = UNITS.find(([, size]) => -ms >= size)!;
  return `${Math.floor(-ms / size)} ${unit} ago`; // rounded down, so that yesterday is never "2 d ago"
}

const DATE_TIME_FORMAT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

export const formatDateTime = (timestamp: string | number) => DATE_TIME_FORMAT.format(new Date(timestamp));
export const formatCount = (number: number) => number.toLocaleString();
export const pluralize = (number: number, singular: string, plural = `${singular}s`) =>
  `${formatCount(number)} ${number === 1 ? singular : plural}`;
export const formatPercent = (ratio: number) => `${Number((ratio * 100).toFixed(1))}%`;

/** Like `formatPercent`, but "0%" and "100%" mean exactly none and all. A share of nothing is null. */
export function formatShare(ratio: number | null) {
  if (ratio === null) return "–";
  if (ratio > 0 && ratio < 0.001) return "<0.1%";
  return ratio > 0.999 && ratio < 1 ? ">99.9%" : formatPercent(ratio);
}

export const shortenHash = (hash: string) => hash.slice(0, 8);
export const capitalize = (text: string) => text.charAt(0).toUpperCase() + text.slice(1);
export const humanize = (name: string) => capitalize(name.replaceAll("_", " "));

export function formatCost(cost: number | null) {
  if (cost === null) return "unpriced";
  return `$${cost.toLocaleString("en-US", cost && cost < 1 ? { maximumSignificantDigits: 2 } : { minimumFractionDigits: 2, maximumFractionDigits: 2 })}`;
}

/** `isPartial` means that `cost` omits some calls, such as those of a model without a price. */
export const formatTotalCost = (cost: number, isPartial: boolean) =>
  isPartial ? (cost ? `${formatCost(cost)} (partial)` : "unpriced") : formatCost(cost);

/** Sums the usage of records, each of whose `cost` is null if a price is unknown. */
export function formatEntriesCost(entries: CostEntry[]): string {
  const sumPriced = ({ cost, notes = [] }: CostEntry): number =>
    cost ?? notes.reduce((sum, note) => sum + sumPriced(note), 0);
  return formatTotalCost(
    entries.reduce((sum, entry) => sum + sumPriced(entry), 0),
    entries.some(({ cost }) => cost === null),
  );
}
type CostEntry = { cost: number | null; notes?: CostEntry[] };

/** Splits a node path into the step's name and the name of its enclosing pattern. */
export function parseStepPath(path: string) {
  if (path.startsWith("!undo"))
    return { name: `compensate ${path.split("/").slice(1).at(-1) ?? ""}`, parentName: "" };
  const [name, parentName = ""] = [...new Set(path.split("/").reverse())];
  return { name, parentName };
}
