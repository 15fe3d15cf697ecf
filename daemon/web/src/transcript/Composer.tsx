import type { Session } from "#api/sessions";
import { cavvy } from "../api/client";
import { isOffline, reasonOf } from "../api/errors";
import { useAction } from "../api/hooks";
import { Prompt } from "../parts/Prompt";
import { Problem } from "../parts/states";
import { useDraft } from "../parts/useDraft";
import { isBusy } from "../sessions/State";

/**
 * A draft has a key once it has been sent as a prompt. If the answer is lost, the running turn may
 * be the draft's own, so a retry has to repeat that request and not go into the turn.
 */
const EMPTY = { text: "", idempotencyKey: "" };

/** The prompt box. A message goes into the running turn if there is one, and else starts a turn. */
export function Composer({ session, onSent }: { session: Session; onSent: () => void }) {
  const [draft, update] = useDraft(session.id, EMPTY);
  const action = useAction();
  const isSay = isBusy(session) && !draft.idempotencyKey;

  async function deliver(text: string) {
    try {
      if (isSay) return await cavvy.say({ session: session.id, text });
    } catch (error) {
      if (reasonOf(error) !== "NO_RUNNING_TURN") throw error;
    }
    const idempotencyKey = draft.idempotencyKey || crypto.randomUUID();
    update((now) => (now.text === text ? { text, idempotencyKey } : now));
    return cavvy.sendTurn({ session: session.id, prompt: text, idempotencyKey });
  }

  function submit(event: Event) {
    event.preventDefault();
    const sent = draft.text;
    if (!sent.trim()) return;
    action.run(async () => {
      await deliver(sent);
      onSent();
      update(({ text }) => {
        const typedSince = text.startsWith(sent) ? text.slice(sent.length) : text;
        return typedSince ? { ...EMPTY, text: typedSince } : undefined;
      });
    });
  }

  return (
    <form class="composer stack" onSubmit={submit}>
      <Problem error={action.error} />
      {!!action.error && isOffline(action.error) && !draft.idempotencyKey && (
        <p class="dim">Look whether the message has arrived before you send it again.</p>
      )}
      <div class="box">
        <Prompt
          aria-label="Message"
          rows={1}
          placeholder={isSay ? "Tell the running agent something" : "Send another prompt"}
          value={draft.text}
          onInput={({ currentTarget: { value } }) =>
            update(() => (value ? { ...EMPTY, text: value } : undefined))
          }
        />
        <button type="submit" class="primary" aria-disabled={action.isBusy || !draft.text.trim()}>
          {action.isBusy ? "Sending…" : isSay ? "Say" : "Send"}
        </button>
      </div>
    </form>
  );
}
