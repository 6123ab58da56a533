/** The periods that filter runs. A key is a number of hours, or the name of a day in the user's time zone. */
export const PERIODS = [
  ["1", "Last hour"],
  ["24", "Last 24 hours"],
  ["168", "Last 7 days"],
  ["720", "Last 30 days"],
];
export const DAYS = [
  ["today", "Today"],
  ["yesterday", "Yesterday"],
];

function getMidnight(daysAgo: number) {
  const now = new Date();
  return new Date(now.getFullYear(), now.getMonth(), now.getDate() - daysAgo).toISOString();
}

/** Returns no bound for an unknown `period`. */
export function getPeriodBounds(period?: string): { since?: string; until?: string } {
  if (period === "today") return { since: getMidnight(0) };
  if (period === "yesterday") return { since: getMidnight(1), until: getMidnight(0) };
  return Number(period) ? { since: new Date(Date.now() - Number(period) * 3_600_000).toISOString() } : {};
}
