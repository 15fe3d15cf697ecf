import { useState } from "preact/hooks";
import { Permissions } from "#api/events";
import type { Session } from "#api/sessions";
import { useCaller } from "../api/caller";
import { cavvy } from "../api/client";
import { reasonOf } from "../api/errors";
import { useAction, useQuery } from "../api/hooks";
import { Changes } from "../changes/Changes";
import { Confirm, type FileAction } from "../changes/Confirm";
import { Page, useTitle } from "../parts/Page";
import { Empty, Loaded, Problem } from "../parts/states";
import { Name } from "../text/Visible";
import { cost, facts, word } from "../text/words";
import { Composer } from "../transcript/Composer";
import { Transcript } from "../transcript/Transcript";
import { isBusy, State } from "./State";
import { checkUnchanged } from "./unchanged";

function details({ options, runner, ...session }: Session) {
  const permissions = options?.permissions ?? Permissions.FULL;
  return facts(
    cost(session.cost, session.costEstimated),
    options?.repo || options?.workdir,
    options?.harness,
    options?.model,
    permissions > 0 && permissions !== Permissions.FULL && word(Permissions, permissions),
    options?.staged && "staged",
    runner,
  );
}

function Controls({ session, onDone }: { session: Session; onDone: () => void }) {
  const [action, setAction] = useState<FileAction | undefined>(undefined);
  const cancel = useAction();
  async function cancelTurns() {
    await checkUnchanged(session);
    await cavvy.cancel({ session: session.id });
  }
  const button = (name: FileAction) => (
    <button type="button" onClick={() => setAction(name)}>
      {name}
    </button>
  );
  return (
    <div class="buttons">
      <Problem error={cancel.error} />
      {isBusy(session) ? (
        <button type="button" aria-disabled={cancel.isBusy} onClick={() => cancel.run(cancelTurns)}>
          {cancel.isBusy ? "Cancelling…" : "Cancel turn"}
        </button>
      ) : (
        <>
          {button("Undo")}
          {session.options?.staged && button("Discard")}
          {(session.options?.staged || session.upload) && button("Apply")}
        </>
      )}
      {action && (
        <Confirm
          action={action}
          session={session}
          onClose={() => setAction(undefined)}
          onStarted={onDone}
        />
      )}
    </div>
  );
}

/** `changesOf` is a turn, 0 for the whole session, or absent for the transcript. */
export function SessionPage({ id, changesOf }: { id: string; changesOf?: number }) {
  const { canAct } = useCaller();
  const query = useQuery("live", (options) => cavvy.getSession({ session: id }, options));
  useTitle(query.data?.title || "Session");

  const [sent, setSent] = useState(0);
  const home = `#/sessions/${id}`;
  const isTranscript = changesOf === undefined;
  const showEnd = () => {
    setSent(sent + 1);
    location.assign(home);
  };
  const tab = (label: string, href: string, isCurrent: boolean) => (
    <a
      href={href}
      aria-current={isCurrent ? "page" : undefined}
      aria-keyshortcuts={label.charAt(0).toLowerCase()}
    >
      {label}
    </a>
  );
  if (reasonOf(query.error) === "SESSION_NOT_FOUND") {
    return (
      <Page title="Session">
        <Empty title="There is no such session">
          It may have been removed, or belong to someone else.
        </Empty>
      </Page>
    );
  }
  return (
    <Loaded query={query}>
      {(session) => (
        <>
          <div class="session-head">
            <div class="spread">
              <h1>
                <Name text={session.title || "Untitled"} />
              </h1>
              <span role="status">
                <State session={session} />
              </span>
            </div>
            <p class="dim">
              <Name text={details(session)} />
              <span class="wide"> · {session.id}</span>
            </p>
            <div class="spread">
              <nav class="tabs" aria-label="Session">
                {tab("Transcript", home, isTranscript)}
                {tab("Changes", `${home}/changes`, !isTranscript)}
              </nav>
              {canAct && <Controls session={session} onDone={showEnd} />}
            </div>
          </div>
          {isTranscript ? (
            <Transcript session={session} sent={sent} />
          ) : (
            <Changes session={session} turn={changesOf} />
          )}
          {isTranscript && canAct && session.options?.harness !== "command" && (
            <Composer session={session} onSent={() => setSent(sent + 1)} />
          )}
        </>
      )}
    </Loaded>
  );
}
