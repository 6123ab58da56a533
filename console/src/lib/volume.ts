/** Groups the API's volume into the bars of a chart, in the user's time zone. */
import type { VolumeBar } from "../components/chart";

export type Volume = { start: string; statuses: Record<string, number> }[];

/** Every time zone's offset is a multiple of 15 minutes, so no such interval spans two bars. */
export const getIntervalSeconds = (periodHours: number) => (periodHours <= 1 ? 60 : 900);

const getBarMinutes = (periodHours: number) => (periodHours <= 1 ? 2 : periodHours <= 24 ? 60 : 1440);

function getBarStart(timestamp: number, barMinutes: number) {
  const date = new Date(timestamp);
  if (barMinutes === 1440) return date.setHours(0, 0, 0, 0);
  // Not setMinutes, which picks the first of the two equal hours when daylight saving time ends.
  return timestamp - (date.getMinutes() % barMinutes) * 60_000 - (timestamp % 60_000);
}

/** Returns a bar for each part of the period, including those without runs. */
export function buildVolumeBars(volume: Volume, periodHours: number) {
  const barMinutes = getBarMinutes(periodHours);
  const bars = new Map<number, VolumeBar>();
  const getBar = (timestamp: number) => {
    const start = getBarStart(timestamp, barMinutes);
    if (!bars.has(start)) bars.set(start, { start, total: 0, failed: 0 });
    return bars.get(start)!;
  };
  const now = Date.now();
  for (let ms = 0; ms <= periodHours * 3_600_000; ms += getIntervalSeconds(periodHours) * 1000)
    getBar(now - ms);
  for (const { start, statuses } of volume) {
    const bar = getBar(Date.parse(start));
    bar.total += Object.values(statuses).reduce((sum, count) => sum + count, 0);
    bar.failed += statuses.failed ?? 0;
  }
  return [...bars.values()].sort((a, b) => a.start - b.start);
}
