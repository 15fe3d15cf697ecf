import { type Done, StopReason } from "#api/events";
import { FileFolds } from "../changes/File";
import { toneOf } from "../sessions/State";
import { Code } from "../text/Code";
import { Markdown } from "../text/Markdown";
import { visible } from "../text/Visible";
import { cost, count, digits, duration, facts, word } from "../text/words";
import type { Row } from "./rows";

const MAX_NAMES = 20;

/** What the turn's list of files does not show. */
function caveats(done: Done, isRun: boolean) {
  const list = (label: string, names: string[]) => {
    const more = names.length > MAX_NAMES ? `, and ${digits(names.length - MAX_NAMES)} more` : "";
    return names.length > 0 && `${label}: ${names.slice(0, MAX_NAMES).join(", ")}${more}`;
  };
  const folders = done.folders.map(
    (it) => `${it.path}/ (${count(it.created + it.modified + it.deleted, "file")})`,
  );
  return [
    list("Also changed, and not listed", folders),
    list("Someone else meanwhile changed", done.outside),
    done.overlapped && "Someone else changed some of the same files, so a diff may hold both.",
    list(isRun ? "Undo will not be able to restore" : "Cannot be restored", done.unrestorable),
  ];
}

export function TurnEnd({ event, done, isSaid, isRun, ms }: Extract<Row, { kind: "done" }>) {
  const { stopReason, usage, files, exitCode } = done;
  const isSuccess = stopReason === StopReason.DONE;
  const spent = usage?.calls
    ? facts(
        cost(done.cost, done.costEstimated),
        `${digits(usage.inputTokens)} tokens in, ${digits(usage.outputTokens)} out`,
      )
    : undefined;
  return (
    <>
      {isSuccess && isRun && !isSaid && <Markdown text={done.text} />}
      {done.outputJson && <Code code={done.outputJson} language="json" />}
      {!isRun && <FileFolds changes={files} />}
      {!isSuccess && !isSaid && (
        <p class={`notice plain ${toneOf(stopReason)}`}>{visible(done.text, "prose")}</p>
      )}
      {caveats(done, isRun).map(
        (text) => text && <p class="notice warning">{visible(text, "name")}</p>,
      )}
      <p class="turn-end">
        <span class={`state ${exitCode ? "bad" : toneOf(stopReason)}`}>
          {exitCode ? `exit code ${exitCode}` : word(StopReason, stopReason)}
        </span>
        {files.length > 0 && (
          <a href={`#/sessions/${event.session}/changes/${event.turn}`}>
            {done.nextFilesPage && "over "}
            {count(files.length, "file")} changed
          </a>
        )}
        <span class="dim">{facts(spent, ms !== undefined && duration(ms))}</span>
      </p>
    </>
  );
}
