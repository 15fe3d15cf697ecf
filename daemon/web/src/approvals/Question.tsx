import { timestampMs } from "@bufbuild/protobuf/wkt";
import type { ComponentChildren } from "preact";
import { useEffect, useState } from "preact/hooks";
import { type Approval, type PendingApproval, Verdict } from "#api/policies";
import { useCaller } from "../api/caller";
import { cavvy } from "../api/client";
import { useAction } from "../api/hooks";
import { Problem } from "../parts/states";
import { useDraft } from "../parts/useDraft";
import { visible } from "../text/Visible";
import { duration } from "../text/words";
import { Held, subject } from "./Held";

/** How long a question that has just appeared or moved ignores presses meant for another one. */
const SETTLE_MS = 400;

function Answers({ approval: { id, always }, place }: { approval: Approval; place: number }) {
  const [{ reason }, update] = useDraft(id, { reason: "" });
  const [settledAt, setSettledAt] = useState(-1);
  useEffect(() => {
    const timer = setTimeout(() => setSettledAt(place), SETTLE_MS);
    return () => clearTimeout(timer);
  }, [place]);
  const action = useAction();
  const isInert = settledAt !== place || action.isBusy;

  const answer = (verdict: Verdict) => (event: Event) => {
    event.preventDefault();
    if (isInert) return;
    action.run(async () => {
      await cavvy.answerApproval({
        id,
        verdict,
        reason: verdict === Verdict.REFUSED ? reason : "",
      });
      update(() => undefined);
    });
  };
  return (
    <form class="answers" onSubmit={answer(Verdict.REFUSED)}>
      <Problem error={action.error} />
      <input
        aria-label="Reason for refusing"
        title="With a reason, the agent is told and goes on. Without one, its turn ends."
        placeholder="Reason for refusing (optional)"
        value={reason}
        onInput={({ currentTarget: { value } }) => update(() => ({ reason: value }))}
      />
      <button type="submit" aria-disabled={isInert}>
        Refuse
      </button>
      {always && (
        <button type="button" aria-disabled={isInert} onClick={answer(Verdict.APPROVED_ALWAYS)}>
          Always
        </button>
      )}
      <button
        type="button"
        class="primary"
        aria-disabled={isInert}
        onClick={answer(Verdict.APPROVED)}
      >
        Approve
      </button>
    </form>
  );
}

function Facts({ approval: { reason, policy, agent, always, expires } }: { approval: Approval }) {
  const rows = {
    Reason: reason,
    Policy: policy,
    "Sub-agent": agent,
    "Always covers": always,
    Expires: expires && `in ${duration(timestampMs(expires) - Date.now())}`,
  };
  return (
    <dl class="pairs">
      {Object.entries(rows).map(
        ([label, value]) =>
          value && [<dt>{label}</dt>, <dd class="plain">{visible(value, "exact")}</dd>],
      )}
    </dl>
  );
}

interface Props {
  pending: PendingApproval[];
  /** Says which session a question comes from. */
  origin?: (session: string) => ComponentChildren;
}

/** Approvals that wait. The buttons come after all that they approve. */
export function Questions({ pending, origin }: Props) {
  const { canAct } = useCaller();
  return pending.map(
    ({ session, approval }, place) =>
      approval && (
        <article key={approval.id} class="card question stack" tabIndex={-1} data-item>
          <h2>Allow {visible(subject(approval), "name")}?</h2>
          {origin?.(session)}
          <Held approval={approval} />
          <Facts approval={approval} />
          {canAct && <Answers approval={approval} place={place} />}
        </article>
      ),
  );
}
