import type { Children } from "../../components/common";

/** Offers to undo the removal that `children` describes. */
export const UndoBar = ({ children, undo, close }: Children & { undo: () => void; close: () => void }) => (
  <div class="notice undo-bar" role="status">
    <span class="truncate">{children}</span>
    <button onClick={undo}>Undo</button>
    <button aria-label="Close" onClick={close}>
      ×
    </button>
  </div>
);
