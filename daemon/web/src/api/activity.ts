// Says when what the page shows may be out of date.
//
// A browser has six connections to an origin for all its tabs. So a tab holds the activity stream,
// and a session's stream while a turn runs there, and a hidden tab holds neither.

import { useEffect } from "preact/hooks";
import { cavvy, signOutAfter } from "./client";
import { login } from "./login";

/** The least time between two rounds of queries. */
const THROTTLE_MS = 200;
/** The activity stream leaves out closes, removals and a running turn's cost. */
const POLL_MS = 15_000;
const MAX_RETRY_MS = 3_000;

export const sleep = (ms: number) => new Promise((resolve) => setTimeout(resolve, ms));

let change = Promise.withResolvers<void>();
let throttle: Promise<unknown> = Promise.resolve();
let isScheduled = false;

/** Resolves at the next call of `refresh`. Take it before a query, so that no change is missed. */
export const nextChange = () => change.promise;

export async function refresh() {
  if (isScheduled) return;
  isScheduled = true;
  await throttle;
  isScheduled = false;
  throttle = sleep(THROTTLE_MS);
  change.resolve();
  change = Promise.withResolvers();
}

/** Runs `follow` while the tab is visible, and anew when the device changes networks. */
export function whileVisible(follow: (signal: AbortSignal) => void) {
  let current = new AbortController();
  const restart = () => {
    current.abort();
    current = new AbortController();
    if (!document.hidden) follow(current.signal);
  };
  const listeners = new AbortController();
  document.addEventListener("visibilitychange", restart, { signal: listeners.signal });
  addEventListener("online", restart, { signal: listeners.signal });
  restart();
  return () => {
    listeners.abort();
    current.abort();
  };
}

async function followActivity(signal: AbortSignal) {
  for (let delay = 250; !signal.aborted; delay = Math.min(2 * delay, MAX_RETRY_MS)) {
    const used = login.peek();
    try {
      for await (const _ of cavvy.followActivity({}, { signal, onHeader: refresh })) {
        delay = 250;
        refresh();
      }
    } catch (error) {
      // The port closes with the last login. The queries that follow show any other cause.
      signOutAfter(error, used);
    }
    if (signal.aborted) return;
    refresh();
    await sleep(delay);
  }
}

export function useActivity() {
  useEffect(() => whileVisible(followActivity), []);
  useEffect(() => {
    const poll = setInterval(refresh, POLL_MS);
    return () => clearInterval(poll);
  }, []);
}
