export type Router = { workflow: string; router: string };

/** `table` is the SHA-256 of the active version: a decision table, or an intent router's examples. */
export type VersionStatus = {
  table: string;
  deployed: string;
  revision: string;
  refresh: number;
  canary: { table: string; percent: number } | null;
  set_aside?: { table: string; cause: "replaced" | "incompatible"; was_canary: boolean } | null;
};
export type Rules = {
  status: VersionStatus;
  sha256: string;
  rows: string[][];
  fields: Record<string, string>;
};
export type Finding = { severity: string; place: string; message: string; is_new?: boolean };
export type RouteChange = { old_label: string | null; new_label: string | null };
export type Replay = {
  decisions: number;
  changed: number;
  moves: (RouteChange & { count: number; runs: string[] })[];
};

/** Props of the components that change a router's active version. */
export type VersionProps = {
  url: string;
  router: string;
  status: VersionStatus;
  canPublish: boolean;
  reload: () => void;
};

export const POLL_SECONDS = 5;
