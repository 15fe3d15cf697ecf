// Calls of the API as the state of a component.

import type { CallOptions } from "@connectrpc/connect";
import { useEffect, useState } from "preact/hooks";
import { nextChange, refresh } from "./activity";

const LIVE_TIMEOUT_MS = 30_000;

export interface Query<T> {
  /** The latest answer. It stays while the next one loads, and if that fails. */
  data?: T;
  error?: unknown;
  /** Whether `data` belongs to other inputs than the current ones. */
  isStale: boolean;
}

/**
 * Calls `load` whenever `inputs` differ as JSON. A `live` query is repeated after every change on
 * the server, and the other kind only until it succeeds.
 */
export function useQuery<T>(
  kind: "live" | "once",
  load: (options: CallOptions) => Promise<T>,
  inputs: unknown[] = [],
): Query<T> {
  const key = JSON.stringify(inputs);
  const [state, setState] = useState<{ data?: T; error?: unknown; key?: string }>({});
  useEffect(() => {
    const stop = new AbortController();
    const { signal } = stop;
    const timeoutMs = kind === "live" ? LIVE_TIMEOUT_MS : undefined;
    (async () => {
      while (!signal.aborted) {
        const changed = nextChange();
        try {
          const data = await load({ signal, timeoutMs });
          if (!signal.aborted) setState({ data, key });
          if (kind === "once") return;
        } catch (error) {
          if (!signal.aborted) setState((old) => ({ ...old, error }));
        }
        await changed;
      }
    })();
    return () => stop.abort();
  }, [key]);
  return { data: state.data, error: state.error, isStale: state.key !== key };
}

/** Runs what the user asked for, one call at a time, and then refreshes the page. */
export function useAction() {
  const [state, setState] = useState<{ isBusy: boolean; error?: unknown }>({ isBusy: false });
  async function run(action: () => Promise<unknown>) {
    if (state.isBusy) return;
    setState({ isBusy: true });
    try {
      await action();
      setState({ isBusy: false });
    } catch (error) {
      setState({ isBusy: false, error });
    }
    refresh();
  }
  return { ...state, run };
}
