import type { Definition, Run } from "../../lib/types";
import type { Trace } from "./trace";

/** Props shared by the components of the run page. */
export type RunViewProps = {
  run: Run;
  trace: Trace;
  definition?: Definition;
  reveal: boolean;
  reload: () => void;
};
