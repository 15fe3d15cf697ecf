// Shows what an apply, a discard or an undo would do, and starts it once the user agrees.

import type { CallOptions } from "@connectrpc/connect";
import { useState } from "preact/hooks";
import type { PlannedChange } from "#api/files";
import type { Session } from "#api/sessions";
import { cavvy, collect, startTurn } from "../api/client";
import { reasonOf } from "../api/errors";
import { useAction, useQuery } from "../api/hooks";
import { Dialog } from "../parts/Dialog";
import { Loaded, Problem } from "../parts/states";
import { changed, checkUnchanged } from "../sessions/unchanged";
import { Name, visible } from "../text/Visible";
import { count } from "../text/words";
import { revisionOf } from "./Changes";
import { Kind } from "./File";

export type FileAction = "Apply" | "Discard" | "Undo";

/** Conflicts come first, so those are among the files that are listed. */
const MAX_LISTED = 500;
const EFFECTS = {
  Apply: "This writes the staged changes to the folder. It can be undone.",
  Discard: "This drops the staged changes below. The folder stays as it is.",
  Undo: "This takes back the last turn that changed files. A second undo brings it back.",
};

interface Props {
  action: FileAction;
  session: Session;
  onClose: () => void;
  onStarted: () => void;
}

const isConflict = (change: PlannedChange) => change.conflict !== "" || change.unrestorable;

async function plan(action: FileAction, session: string, options: CallOptions) {
  const request = { case: action === "Undo" ? "undo" : "apply", value: { session } } as const;
  const all = await collect(cavvy.preview({ request }, options));
  // A discard drops what an apply would write, and nothing is in its way.
  const clear = { conflict: "", unrestorable: false, merged: false, hunks: "", leftOut: false };
  if (action === "Discard") return all.map((change) => ({ ...change, ...clear }));
  return all.sort((one, other) => Number(isConflict(other)) - Number(isConflict(one)));
}

function start(action: FileAction, session: string, force: boolean, options: CallOptions) {
  if (action === "Discard") return cavvy.discard({ session }, options);
  return cavvy[action === "Undo" ? "undo" : "apply"]({ session, force }, options);
}

function Planned({ change }: { change: PlannedChange }) {
  const { path, kind, conflict, unrestorable, leftOut, merged, hunks } = change;
  return (
    <li>
      <div class="headline">
        {kind ? <Kind kind={kind} /> : <span class="label">folder</span>}
        <code class="path">
          <Name text={path} />
        </code>
        {leftOut && <small class="dim">left out</small>}
        {merged && <small class="dim">merged with other edits</small>}
      </div>
      {conflict && <p class="bad">Conflict: {visible(conflict, "name")}</p>}
      {unrestorable && <p class="bad">It cannot be restored, and would stay as it is.</p>}
      {hunks && <pre class="code">{visible(hunks, "exact")}</pre>}
    </li>
  );
}

function Preview({ action, session, onClose, onStarted }: Props) {
  // The user agrees to overwrite the conflicts of one plan, and not those of a later one.
  const [forced, setForced] = useState<unknown>(undefined);
  const starting = useAction();
  // A refusal may come from a conflict that has arisen since, so the plan is read again.
  const inputs = [revisionOf(session), `${starting.error}`];
  const query = useQuery("once", (options) => plan(action, session.id, options), inputs);
  const conflicts = query.data?.filter(isConflict).length ?? 0;
  const force = conflicts > 0 && forced === query.data;
  const isPlanned = !query.isStale && !!query.data?.length && (force || conflicts === 0);
  // A stage that cannot be applied can still be dropped.
  const refusal = reasonOf(query.error);
  const isUnplannable = action === "Discard" && !!refusal && refusal !== "SESSION_BUSY";
  const isReady = isPlanned || isUnplannable;

  async function confirm() {
    // The folder can change without the page hearing of it.
    if (
      isPlanned &&
      JSON.stringify(await plan(action, session.id, {})) !== JSON.stringify(query.data)
    ) {
      throw changed();
    }
    await checkUnchanged(session);
    await startTurn((options) => start(action, session.id, force, options));
    onClose();
    onStarted();
  }

  const button = (
    <button
      type="button"
      class={force || action === "Discard" ? "danger" : "primary"}
      disabled={!isReady || starting.isBusy}
      onClick={() => starting.run(confirm)}
    >
      {force ? `${action} anyway` : action}
    </button>
  );
  return (
    <Dialog title={`${action} the changes?`} onClose={onClose} actions={button}>
      <p>
        {action === "Undo" && session.upload
          ? "This takes back the last turn that changed files, in the runner's copy only."
          : EFFECTS[action]}
      </p>
      <Loaded query={query}>
        {(changes) => (
          <ul class="list plan">
            {changes.length === 0 && <li>There is nothing to {action.toLowerCase()}.</li>}
            {changes.slice(0, MAX_LISTED).map((change) => (
              <Planned change={change} />
            ))}
            {changes.length > MAX_LISTED && (
              <li>And {count(changes.length - MAX_LISTED, "more file")}.</li>
            )}
          </ul>
        )}
      </Loaded>
      {conflicts > 0 && (
        <label class="check">
          <input
            type="checkbox"
            checked={force}
            onChange={(event) => setForced(event.currentTarget.checked && query.data)}
          />
          Go ahead despite {count(conflicts, "conflict")}. What is overwritten is saved for undo.
        </label>
      )}
      <Problem error={starting.error} />
    </Dialog>
  );
}

export function Confirm(props: Props) {
  if (props.action !== "Apply" || !props.session.upload) return <Preview {...props} />;
  return (
    <Dialog title="Apply from your terminal" onClose={props.onClose}>
      <p>This session works in an uploaded copy. Only the command line can write to your folder:</p>
      <pre class="code">cavvy apply {props.session.id}</pre>
    </Dialog>
  );
}
