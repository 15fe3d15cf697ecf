import { useEffect, useMemo, useRef } from "preact/hooks";
import type { Session } from "#api/sessions";
import { useApprovalsOf } from "../api/caller";
import { useAction } from "../api/hooks";
import { Questions } from "../approvals/Question";
import { Empty, Loading, Problem } from "../parts/states";
import { observeNear } from "../parts/useNear";
import { isBusy } from "../sessions/State";
import { count } from "../text/words";
import { RowView } from "./RowView";
import type { Row } from "./rows";
import { useEvents } from "./useEvents";
import { useFollowEnd } from "./useFollowEnd";

function CachedRow({ row }: { row: Row }) {
  return useMemo(() => <RowView row={row} />, [row]);
}

/** Reads earlier events when it comes near the screen, or is pressed. */
function Earlier({ left, read }: { left: number; read: () => Promise<void> }) {
  const ref = useRef<HTMLButtonElement>(null);
  const action = useAction();
  useEffect(() => observeNear(ref.current, () => ref.current?.click()), []);
  return (
    <>
      <button
        ref={ref}
        type="button"
        aria-disabled={action.isBusy}
        onClick={() => action.run(read)}
      >
        {count(left, "earlier event")}
      </button>
      <Problem error={action.error} />
    </>
  );
}

/** `sent` counts what the user has sent from this page. Each brings the end into view. */
export function Transcript({ session, sent }: { session: Session; sent: number }) {
  const log = useEvents(session);
  const { ref, isAtEnd, toEnd } = useFollowEnd(log.first);
  useEffect(toEnd, [sent]);
  const pending = useApprovalsOf(session.id);
  useEffect(() => {
    if (document.activeElement?.matches("body, main")) ref.current?.focus();
  }, []);
  const rows = log.isLoading ? [] : [...log.rows.all];
  return (
    <div class="transcript">
      {/* biome-ignore lint/a11y/noNoninteractiveTabindex: the keyboard has to scroll it */}
      <section ref={ref} class="scroller" aria-label="Transcript" tabIndex={0}>
        <div class="rows">
          {log.isLoading && !log.error && <Loading />}
          {!log.isLoading && log.first > 1 && (
            <Earlier
              key={`before ${log.first}`}
              left={log.first - 1}
              read={() => log.readEarlier()}
            />
          )}
          {session.turns === 0 && <Empty title="This session has had no turn yet" />}
          {rows.map(([key, row]) => (
            <CachedRow key={key} row={row} />
          ))}
          <Problem error={log.error} />
          <Questions pending={pending} />
          {isBusy(session) && pending.length === 0 && <p class="working">Working…</p>}
        </div>
      </section>
      {!isAtEnd && (
        <button type="button" class="to-end" onClick={toEnd}>
          Go to the end
        </button>
      )}
    </div>
  );
}
