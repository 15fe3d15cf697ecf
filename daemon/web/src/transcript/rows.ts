// Turns events into the rows of a transcript. A row that changes is replaced, never edited.

import { timestampMs } from "@bufbuild/protobuf/wkt";
import type { Done, Event, FileChange, Started, ToolCall, ToolResult, User } from "#api/events";
import { Action } from "#api/events";
import type { Approval, ApprovalResolved } from "#api/policies";
import type { Task } from "#api/supervision";

export type Row =
  | { kind: "started"; turn: number; started: Started }
  | { kind: "user"; user: User }
  | { kind: "text" | "reasoning" | "output"; text: string }
  | { kind: "tool"; call?: ToolCall; result?: ToolResult; isRunning: boolean }
  | { kind: "files"; changes: FileChange[] }
  | { kind: "notice"; text: string; tone: string }
  | { kind: "approval"; approval?: Approval; resolved?: ApprovalResolved }
  | { kind: "tasks"; tasks: Task[] }
  | { kind: "done"; event: Event; done: Done; isSaid: boolean; isRun: boolean; ms?: number };

/** How much of the agent's last words is compared with the text of a turn's end. */
const SAID_LIMIT = 1_000;
/** How many files one row holds. */
const FILES_LIMIT = 1_000;
const CALM_NOTICES = ["queued", "check_passed", "compaction", "sub_agent", "scanning"];

const newTurn = () => ({ isRun: true, began: 0, said: "", tasks: 0, decoder: new TextDecoder() });

export class Rows {
  /** By the sequence number of each row's first event, in order. */
  readonly all = new Map<number, Row>();
  private last = 0;
  /** The row that further deltas go to. File changes arrive late, so they do not end it. */
  private streaming = 0;
  /** The rows of the calls and approvals that have not ended, by id. */
  private open = new Map<string, number>();
  private turn = newTurn();

  add(event: Event) {
    const { kind, time } = event;
    const push = (row: Row) => {
      this.last = Number(event.seq);
      this.all.set(this.last, row);
      if (kind.case !== "fileChange" && kind.case !== "network") this.streaming = this.last;
      return this.last;
    };
    const previous = this.all.get(this.last);
    const append = (kind: "text" | "reasoning" | "output", text: string) => {
      const row = this.all.get(this.streaming);
      if (row?.kind === kind) this.all.set(this.streaming, { kind, text: row.text + text });
      else if (text) push({ kind, text });
    };
    const close = (id: string, change: Row) => {
      const key = this.open.get(id);
      this.open.delete(id);
      if (key) this.all.set(key, { ...this.all.get(key), ...change });
      else push(change);
    };

    switch (kind.case) {
      case "started":
        this.turn.isRun = kind.value.action === Action.RUN || kind.value.action === Action.COMPACT;
        this.turn.began = time ? timestampMs(time) : 0;
        return push({ kind: "started", turn: event.turn, started: kind.value });
      case "user":
        return this.turn.isRun && push({ kind: "user", user: kind.value });
      case "text":
        this.turn.said = (this.turn.said + kind.value.delta).slice(-2 * SAID_LIMIT);
        return append("text", kind.value.delta);
      case "reasoning":
        return append("reasoning", kind.value.delta);
      case "output":
        if (!kind.value.omitted) {
          return append("output", this.turn.decoder.decode(kind.value.data, { stream: true }));
        }
        return (
          previous?.kind !== "notice" &&
          push({ kind: "notice", text: "Some output is left out here.", tone: "warning" })
        );
      case "toolCall":
        return this.open.set(
          kind.value.id,
          push({ kind: "tool", call: kind.value, isRunning: true }),
        );
      case "toolResult":
        return close(kind.value.id, { kind: "tool", result: kind.value, isRunning: false });
      case "approval":
        return this.open.set(kind.value.id, push({ kind: "approval", approval: kind.value }));
      case "approvalResolved":
        return close(kind.value.id, { kind: "approval", resolved: kind.value });
      case "fileChange":
        if (!this.turn.isRun) return;
        if (previous?.kind !== "files" || previous.changes.length === FILES_LIMIT) {
          return push({ kind: "files", changes: [kind.value] });
        }
        return this.all.set(this.last, { ...previous, changes: [...previous.changes, kind.value] });
      case "notice": {
        const tone = CALM_NOTICES.includes(kind.value.code) ? "dim" : "warning";
        return push({ kind: "notice", text: kind.value.message, tone });
      }
      case "network": {
        const { allowed, host, port, reason } = kind.value;
        const text = allowed ? reason || `Connected to ${host}:${port}` : reason;
        return push({ kind: "notice", text, tone: allowed ? "dim" : "warning" });
      }
      case "tasks":
        this.all.delete(this.turn.tasks);
        this.turn.tasks = push({ kind: "tasks", tasks: kind.value.tasks });
        return;
      case "done": {
        for (const key of this.open.values()) {
          const row = this.all.get(key);
          if (row?.kind === "tool") this.all.set(key, { ...row, isRunning: false });
        }
        const { said, isRun, began } = this.turn;
        const isSaid = said.trimEnd().endsWith(kind.value.text.trim().slice(-SAID_LIMIT));
        const ms = began && time ? timestampMs(time) - began : undefined;
        this.open.clear();
        this.turn = newTurn();
        return push({ kind: "done", event, done: kind.value, isSaid, isRun, ms });
      }
    }
  }
}
