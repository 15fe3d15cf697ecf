// Runs one turn over HTTP, and prints its events. It needs no package, only Node.js 22.18 or later:
//
//   export CAVVY_SERVER=https://build.example.com:7443 CAVVY_TOKEN=… NODE_EXTRA_CA_CERTS=ca.pem
//   node run-turn.mts /srv/project "Fix the failing test"

import { createInterface } from "node:readline";
import { Readable } from "node:stream";
import type { ReadableStream } from "node:stream/web";

/** The parts of an event that are used here. events.proto has the rest. */
interface Line {
  text?: { delta?: string };
  toolCall?: { name: string; inputJson: string };
  fileChange?: { path: string };
  done?: { stopReason: string; text?: string; cost?: number };
  error?: { reason: string; message: string };
}

/** Keeps an agent's text from sending commands to the terminal. */
const print = (text: string) => process.stdout.write(text.replace(/[^\P{Cc}\n\t]/gu, "\uFFFD"));

const [workdir, prompt] = process.argv.slice(2);
const response = await fetch(`${process.env.CAVVY_SERVER}/cavvy.v1.Cavvy/Run`, {
  method: "POST",
  headers: {
    authorization: `Bearer ${process.env.CAVVY_TOKEN}`,
    "content-type": "application/json",
  },
  body: JSON.stringify({ prompt, options: { workdir, onAsk: "ON_ASK_DENY" } }),
});
if (!response.ok) throw new Error(await response.text());

// A stream that breaks has no `done`.
process.exitCode = 1;
const input = Readable.fromWeb(response.body as ReadableStream);
for await (const line of createInterface({ input })) {
  const { text, toolCall, fileChange, done, error }: Line = JSON.parse(line);
  if (error) throw new Error(`${error.reason}: ${error.message}`);
  if (text) print(text.delta ?? "");
  if (toolCall) print(`\n${toolCall.name} ${toolCall.inputJson}\n`);
  if (fileChange) print(`changed ${fileChange.path}\n`);
  if (done) {
    print(`\n${done.stopReason}, cost ${done.cost ?? "unknown"}\n`);
    if (done.stopReason === "STOP_REASON_DONE") process.exitCode = 0;
    else print(`${done.text}\n`);
  }
}
