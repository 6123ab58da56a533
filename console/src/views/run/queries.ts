import { useEffect, useRef } from "preact/hooks";
import { useQuery } from "../../lib/hooks";
import type { Lane } from "./trace";

/** Like `useQuery`, but refreshes when one of `lanes` has a new record. Its data stays meanwhile. */
export function useRecordQuery<T>(fetchData: () => Promise<T>, keys: unknown[], lanes: Lane[]) {
  const query = useQuery(fetchData, keys);
  const revision = lanes.reduce((sum, { entries }) => sum + entries.at(-1)!.seq + 1, 0);
  const fetchedRevision = useRef(revision);
  useEffect(() => {
    if (fetchedRevision.current !== revision) query.reload();
    fetchedRevision.current = revision;
  }, [revision]);
  return query;
}
