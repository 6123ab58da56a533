import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { toProblem } from "./api";
import type { Problem } from "./types";

export type QueryResult<T> = { data?: T; problem?: Problem; reload: () => void };

/** Calls `fetchData` when `keys` change. `getPollSeconds` returns the poll interval, or 0 to stop. */
export function useQuery<T>(
  fetchData: () => Promise<T>,
  keys: unknown[],
  getPollSeconds?: (data: T) => number,
): QueryResult<T> {
  const key = JSON.stringify(keys);
  const [state, setState] = useState<{ key?: string; data?: T; problem?: Problem }>({});
  const [reloads, setReloads] = useState(0);
  useEffect(() => {
    let isActive = true;
    let timer: number | undefined;
    let seconds = 0;
    async function refresh() {
      if (!seconds || !document.hidden) {
        try {
          const data = await fetchData();
          seconds = getPollSeconds?.(data) ?? 0;
          if (isActive) setState({ key, data });
        } catch (error) {
          const problem = toProblem(error);
          if (isActive)
            setState((previous) => ({
              key,
              problem,
              data: previous.key === key ? previous.data : undefined,
            }));
        }
      }
      if (isActive && seconds) timer = setTimeout(refresh, seconds * 1000);
    }
    refresh();
    return () => {
      isActive = false;
      clearTimeout(timer);
    };
  }, [key, reloads]);
  return { ...(state.key === key && state), reload: () => setReloads((count) => count + 1) };
}

/** Tracks a user-triggered action: ignores calls while one is pending, and stores its error. */
export function useAction() {
  const [state, setState] = useState<{ busy?: boolean; problem?: Problem }>({});
  const running = useRef(false);
  async function run(action: () => Promise<unknown>) {
    if (running.current) return;
    running.current = true;
    setState({ busy: true });
    try {
      await action();
      setState({});
    } catch (error) {
      setState({ problem: toProblem(error) });
    }
    running.current = false;
  }
  return { ...state, run };
}

export function useWindowEvent<E extends Event>(name: string, handler: (event: E) => void) {
  const latest = useRef(handler);
  latest.current = handler;
  // A layout effect subscribes before the first paint, so no early key press is missed.
  useLayoutEffect(() => {
    const listener = (event: Event) => latest.current(event as E);
    addEventListener(name, listener);
    return () => removeEventListener(name, listener);
  }, [name]);
}
