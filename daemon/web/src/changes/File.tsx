// One changed file: its headline, and its diff.

import { useMemo, useState } from "preact/hooks";
import { ChangeKind, type FileChange } from "#api/events";
import { Fold } from "../parts/Fold";
import { Name } from "../text/Visible";
import { count, digits, word } from "../text/words";
import { Diff } from "./Diff";
import { body, type Line, tally } from "./lines";

/** How many lines of a diff, and files of a transcript's row, are shown before a button for more. */
export const FIRST_LINES = 400;
const FIRST_FILES = 8;

const OMISSIONS: Record<string, string> = {
  binary: "the file is binary",
  too_large: "the file or its diff is too large",
  unreadable: "the file could not be read",
  limit: "the turn passed a limit on diffs",
  hidden: "the file is hidden or a secret",
  evicted: "retention has removed it",
};

export function Kind({ kind }: { kind: ChangeKind }) {
  const tone = kind === ChangeKind.CREATED ? "good" : kind === ChangeKind.DELETED ? "bad" : "";
  return <span class={`label ${tone}`}>{word(ChangeKind, kind)}</span>;
}

export function Tally({ added, removed }: ReturnType<typeof tally>) {
  return (
    <small class="tally">
      {added > 0 && <span class="good">+{digits(added)}</span>}{" "}
      {removed > 0 && <span class="bad">−{digits(removed)}</span>}
    </small>
  );
}

export function Headline({ change, lines }: { change: FileChange; lines: Line[] }) {
  return (
    <>
      <Kind kind={change.kind} />
      <code class="path">
        {change.from !== undefined && [<Name text={change.from} />, " → "]}
        <Name text={change.path} />
      </code>
      <Tally {...tally(lines)} />
    </>
  );
}

export function FileDiff({ change, lines }: { change: FileChange; lines: Line[] }) {
  const [limit, setLimit] = useState(FIRST_LINES);
  const { diffOmitted: omitted, path } = change;
  if (omitted) return <p class="no-diff">No diff: {OMISSIONS[omitted] ?? omitted}.</p>;
  if (lines.length === 0) return <p class="no-diff">No line has changed.</p>;
  return (
    <>
      <Diff lines={lines.slice(0, limit)} path={path} />
      {lines.length > limit && (
        <button type="button" class="quiet" onClick={() => setLimit(lines.length)}>
          Show {count(lines.length - limit, "more line")}
        </button>
      )}
    </>
  );
}

function FileFold({ change }: { change: FileChange }) {
  const lines = useMemo(() => body(change.diff), [change]);
  return (
    <Fold summary={<Headline change={change} lines={lines} />}>
      {() => <FileDiff change={change} lines={lines} />}
    </Fold>
  );
}

/** Files in a transcript, each of which unfolds to its diff. */
export function FileFolds({ changes }: { changes: FileChange[] }) {
  const [limit, setLimit] = useState(FIRST_FILES);
  return (
    <>
      {changes.slice(0, limit).map((change) => (
        <FileFold change={change} />
      ))}
      {changes.length > limit && (
        <button type="button" class="quiet" onClick={() => setLimit(10 * limit)}>
          {count(changes.length - limit, "more file")}
        </button>
      )}
    </>
  );
}
