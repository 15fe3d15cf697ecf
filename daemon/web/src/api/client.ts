// The API, over gRPC-Web on the page's own origin.

import { type CallOptions, Code, createClient, type Interceptor } from "@connectrpc/connect";
import { createGrpcWebTransport } from "@connectrpc/connect-web";
import { signal } from "@preact/signals";
import { Cavvy } from "#api/cavvy";
import type { Event } from "#api/events";
import { Fleet } from "#api/fleet";
import { codeOf, isOffline } from "./errors";
import { forgetLogin, login } from "./login";

/** Whether the latest call was answered. */
export const online = signal(true);

/** Forgets the login with which a call has failed, if that login was the cause. */
export function signOutAfter(error: unknown, used: typeof login.value) {
  if (codeOf(error) === Code.Unauthenticated && used && used === login.peek()) {
    forgetLogin(used.isToken ? "The token is not valid." : "This browser was signed out.");
  }
}

const authorize: Interceptor = (next) => async (request) => {
  const used = login.peek();
  request.header.set("authorization", `Bearer ${used?.secret}`);
  try {
    const response = await next(request);
    online.value = true;
    return response;
  } catch (error) {
    if (codeOf(error) !== Code.Canceled) online.value = !isOffline(error);
    signOutAfter(error, used);
    throw error;
  }
};

const transport = createGrpcWebTransport({ baseUrl: location.origin, interceptors: [authorize] });
export const cavvy = createClient(Cavvy, transport);
export const fleet = createClient(Fleet, transport);

export async function collect<T>(stream: AsyncIterable<T>) {
  const all: T[] = [];
  for await (const item of stream) all.push(item);
  return all;
}

/** Starts a turn, returns its first event and frees the connection. The turn goes on. */
export async function startTurn(call: (options: CallOptions) => AsyncIterable<Event>) {
  const stop = new AbortController();
  try {
    for await (const event of call({ signal: stop.signal })) return event;
    throw new Error("the turn has no events");
  } finally {
    stop.abort();
  }
}
