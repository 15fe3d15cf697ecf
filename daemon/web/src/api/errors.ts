// What a failed call means.

import { Code, ConnectError } from "@connectrpc/connect";

/** The reason of a refusal, as in errors.proto, such as `MISSING_KEY`. */
export function reasonOf(error: unknown) {
  return ConnectError.from(error).metadata.get("cavvy-reason");
}

export function codeOf(error: unknown) {
  return ConnectError.from(error).code;
}

/** Whether the server gave no answer, or is about to stop. */
export function isOffline(error: unknown) {
  const reason = reasonOf(error);
  const isSilent = [Code.Unknown, Code.Unavailable, Code.DeadlineExceeded].includes(codeOf(error));
  return reason ? reason === "SHUTTING_DOWN" : isSilent;
}

export function explain(error: unknown) {
  if (isOffline(error)) return "The server does not answer.";
  const message = ConnectError.from(error).rawMessage;
  return message.charAt(0).toUpperCase() + message.slice(1);
}
