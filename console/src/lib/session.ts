import { createContext } from "preact";
import { useContext } from "preact/hooks";
import { get, path } from "./api";
import { useQuery } from "./hooks";
import type { Definition, CurrentUser, Permission } from "./types";

export const SessionContext = createContext<CurrentUser>({ id: "", roles: [], permissions: {} });

/** The server enforces permissions. The console uses them only to hide unavailable actions. */
export function useCurrentUser() {
  const user = useContext(SessionContext);
  const hasPermission = (permission: Permission, workflow: string) =>
    !!user.permissions[workflow]?.includes(permission);
  const listWorkflows = (permission: Permission) =>
    Object.keys(user.permissions)
      .filter((name) => hasPermission(permission, name))
      .sort();
  return { ...user, hasPermission, listWorkflows };
}

export const fetchDefinition = (workflow: string) => get<Definition>(path`/workflows/${workflow}`);

export function useDefinitions() {
  const names = useCurrentUser().listWorkflows("read");
  return useQuery(() => Promise.all(names.map(fetchDefinition)), names);
}
