/** Lets a field finish reading its input, or refuse it, before its form is submitted. */
import { createContext } from "preact";
import { useContext, useLayoutEffect } from "preact/hooks";

export type FieldCheck = () => Promise<boolean>;

export const FieldChecksContext = createContext(new Set<FieldCheck>());

export function useFieldCheck(check: FieldCheck) {
  const checks = useContext(FieldChecksContext);
  useLayoutEffect(() => {
    checks.add(check);
    return () => void checks.delete(check);
  });
}

/** Returns whether all `checks` pass, once the form has rendered their values and errors. */
export async function runFieldChecks(checks: Set<FieldCheck>) {
  const results = await Promise.all([...checks].map((check) => check()));
  await new Promise((resolve) => setTimeout(resolve));
  return results.every(Boolean);
}
