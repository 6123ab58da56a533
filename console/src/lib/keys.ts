/** Returns whether a key press is meant for the page, and not for a form, a dialog or the browser. */
export function isShortcut(event: KeyboardEvent) {
  const isTyping = (event.target as Element).closest("input:not([type=checkbox]), textarea, select, dialog");
  const hasUnsentInput = document.querySelector("form[data-edited]");
  return !isTyping && !hasUnsentInput && !event.ctrlKey && !event.metaKey && !event.altKey;
}
