import { StopReason } from "#api/events";
import { type Session, SessionState } from "#api/sessions";
import { useApprovalsOf } from "../api/caller";
import { word } from "../text/words";

export function isBusy({ state }: Session) {
  return state === SessionState.RUNNING || state === SessionState.QUEUED;
}

export function toneOf(reason: StopReason) {
  if (reason === StopReason.DONE) return "good";
  return reason === StopReason.CANCELLED ? "" : "bad";
}

/** What a session is doing, or else how its last turn ended. */
export function State({ session }: { session: Session }) {
  const { state, lastStopReason: reason } = session;
  const isWaiting = useApprovalsOf(session.id).length > 0;
  if (isWaiting) return <span class="state warning">waits for an answer</span>;
  if (isBusy(session)) return <span class="state busy">{word(SessionState, state)}</span>;
  if (!reason) return <span class="state">new</span>;
  return <span class={`state ${toneOf(reason)}`}>{word(StopReason, reason)}</span>;
}
