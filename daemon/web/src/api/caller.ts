// What every page knows about the caller.

import { createContext } from "preact";
import { useContext } from "preact/hooks";
import type { PendingApproval } from "#api/policies";
import type { Query } from "./hooks";

interface Caller {
  /** False for a viewer, who gets no controls. */
  canAct: boolean;
  approvals: Query<PendingApproval[]>;
}

export const CallerContext = createContext<Caller>({ canAct: false, approvals: { isStale: true } });
export const useCaller = () => useContext(CallerContext);

export function useApprovalsOf(session: string) {
  return useCaller().approvals.data?.filter((pending) => pending.session === session) ?? [];
}
