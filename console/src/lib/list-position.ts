import { useLayoutEffect } from "preact/hooks";
import { useWindowEvent } from "./hooks";

type ListPosition = { scrollY: number; rowLink: string };

const findRow = (link: string) =>
  [...document.querySelectorAll<HTMLAnchorElement>("a[data-row]")].find(({ href }) => href === link);

/**
 * Restores a list's scroll offset and focused row on Back, once `isLoaded`.
 * The browser cannot do that, because the rows arrive after it has navigated.
 */
export function useListPosition(isLoaded: boolean) {
  useWindowEvent<MouseEvent>("click", ({ target }) => {
    const row = (target as Element).closest<HTMLAnchorElement>("a[data-row]");
    if (row) history.replaceState({ scrollY, rowLink: row.href } satisfies ListPosition, "");
  });
  useLayoutEffect(() => {
    const position: ListPosition | null = history.state;
    if (!isLoaded || !position?.rowLink) return;
    scrollTo(0, position.scrollY);
    findRow(position.rowLink)?.focus();
  }, [isLoaded, location.hash]);
}
