// Reads a session's latest events, follows new ones, and reads earlier ones on request.

import { useEffect, useState } from "preact/hooks";
import { Follow } from "#api/cavvy";
import type { Event } from "#api/events";
import type { Session } from "#api/sessions";
import { nextChange, refresh, whileVisible } from "../api/activity";
import { cavvy } from "../api/client";
import { isOffline, reasonOf } from "../api/errors";
import { Rows } from "./rows";

/** How many events are read at first, and at each step back. */
const WINDOW = 1_000;
/** Events are drawn at most this often. */
const BATCH_MS = 40;

class Log {
  rows = new Rows();
  error: unknown;
  private events: Event[] = [];
  private readonly id: string;
  private readonly storedAtFirst: number;
  /** The sequence number of `events[0]`. */
  first: number;
  private next: number;
  private timer: ReturnType<typeof setTimeout> | undefined;

  constructor(
    session: Session,
    private readonly draw: () => void,
  ) {
    this.id = session.id;
    this.storedAtFirst = Number(session.lastSeq);
    this.first = Math.max(1, this.storedAtFirst - WINDOW + 1);
    this.next = this.first;
  }

  get isLoading() {
    return this.next <= this.storedAtFirst;
  }

  /** Each call of Attach ends with the running turn, so an idle session holds no connection. */
  async follow(signal: AbortSignal) {
    while (!signal.aborted) {
      const changed = nextChange();
      const from = this.next;
      let error: unknown;
      try {
        const request = { session: this.id, fromSeq: BigInt(from) };
        for await (const event of cavvy.attach(request, { signal })) this.add(event);
      } catch (failure) {
        if (reasonOf(failure) && !isOffline(failure)) error = failure;
      }
      if (error || this.error) {
        this.error = error;
        this.draw();
      }
      if (this.next === from) await changed;
    }
  }

  private add(event: Event) {
    if (event.seq < this.next) return;
    this.next = Number(event.seq) + 1;
    this.error = undefined;
    this.events.push(event);
    this.rows.add(event);
    if (Number(event.seq) === this.storedAtFirst) this.draw();
    if (Number(event.seq) <= this.storedAtFirst) return;
    if (["approval", "approvalResolved", "done"].includes(event.kind.case ?? "")) refresh();
    this.timer ??= setTimeout(() => {
      this.timer = undefined;
      this.draw();
    }, BATCH_MS);
  }

  async readEarlier() {
    const end = this.first;
    const from = Math.max(1, end - WINDOW);
    const request = { session: this.id, fromSeq: BigInt(from), follow: Follow.NONE };
    const stop = new AbortController();
    const earlier: Event[] = [];
    for await (const event of cavvy.attach(request, { signal: stop.signal })) {
      if (event.seq >= end) break;
      earlier.push(event);
    }
    stop.abort();
    if (this.first !== end) return;
    this.first = from;
    this.events = earlier.concat(this.events);
    this.rows = new Rows();
    for (const event of this.events) this.rows.add(event);
    this.draw();
  }
}

export function useEvents(session: Session) {
  const [, redraw] = useState({});
  const [log] = useState(() => new Log(session, () => redraw({})));
  useEffect(() => whileVisible((signal) => log.follow(signal)), [log]);
  return log;
}
