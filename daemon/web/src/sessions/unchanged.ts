import { Code, ConnectError } from "@connectrpc/connect";
import type { Session } from "#api/sessions";
import { cavvy } from "../api/client";

const CHANGED = "nothing was done, because this has changed since it was shown; look again";

export const changed = () => new ConnectError(CHANGED, Code.Aborted);

/** Fails if the session has had a turn that the page does not show yet. */
export async function checkUnchanged(shown: Session) {
  const current = await cavvy.getSession({ session: shown.id });
  if (current.turns !== shown.turns) throw changed();
}
