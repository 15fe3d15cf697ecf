// The diff of a turn or a session. A file's lines are drawn only once it is near the screen.

import type { CallOptions } from "@connectrpc/connect";
import { useMemo, useState } from "preact/hooks";
import type { Session } from "#api/sessions";
import { cavvy, collect } from "../api/client";
import { useQuery } from "../api/hooks";
import { Empty, Loaded } from "../parts/states";
import { useNear } from "../parts/useNear";
import { isBusy } from "../sessions/State";
import { Name } from "../text/Visible";
import { count } from "../text/words";
import { FIRST_LINES, FileDiff, Headline, Tally } from "./File";
import { body, tally } from "./lines";

/** How many files are listed before a button for more. */
const PAGE_SIZE = 500;

async function load(session: string, turn: number, options: CallOptions) {
  const changes = await collect(cavvy.diff({ session, turn }, options));
  return changes.map((change, index) => ({
    id: `file-${index}`,
    change,
    lines: body(change.diff),
  }));
}
type File = Awaited<ReturnType<typeof load>>[number];

/** Changes when a turn begins or ends, which is when the session's changes can. */
export const revisionOf = ({ updated }: Session) => `${updated?.seconds}.${updated?.nanos}`;

function FileSection({ file: { id, change, lines } }: { file: File }) {
  const [ref, isNear] = useNear<HTMLElement>();
  const style = { "--lines": Math.min(lines.length, FIRST_LINES) };
  return (
    <section ref={ref} id={id} class="file" style={style} tabIndex={-1} data-item>
      <h2>
        <Headline change={change} lines={lines} />
      </h2>
      {isNear ? <FileDiff change={change} lines={lines} /> : <div class="placeholder" />}
    </section>
  );
}

function jumpTo(id: string) {
  const section = document.getElementById(id);
  section?.focus({ preventScroll: true });
  section?.scrollIntoView();
}

function Files({ files, search }: { files: File[]; search: string }) {
  const [limit, setLimit] = useState(PAGE_SIZE);
  return useMemo(() => {
    const matching = files.filter((it) => it.change.path.toLowerCase().includes(search));
    const shown = matching.slice(0, limit);
    if (files.length === 0) return <Empty title="No files changed" />;
    if (shown.length === 0) return <Empty title="No file matches" />;
    return (
      <div class="changes">
        <nav aria-label="Files">
          <p class="spread">
            {count(matching.length, "file")}
            <Tally {...tally(matching.flatMap((file) => file.lines))} />
          </p>
          {shown.map(({ id, change, lines }) => (
            <button key={id} type="button" class="quiet" onClick={() => jumpTo(id)}>
              <span class="clip">
                <Name text={change.path} />
              </span>
              <Tally {...tally(lines)} />
            </button>
          ))}
        </nav>
        <div class="scroller">
          {shown.map((file) => (
            <FileSection key={file.id} file={file} />
          ))}
          {matching.length > limit && (
            <button type="button" onClick={() => setLimit(limit + PAGE_SIZE)}>
              {count(matching.length - limit, "more file")}
            </button>
          )}
        </div>
      </div>
    );
  }, [files, search, limit]);
}

function TurnFiles({ session, turn, search }: { session: Session; turn: number; search: string }) {
  const inputs = [turn || revisionOf(session)];
  const query = useQuery("once", (options) => load(session.id, turn, options), inputs);
  return <Loaded query={query}>{(files) => <Files files={files} search={search} />}</Loaded>;
}

export function Changes({ session, turn }: { session: Session; turn: number }) {
  const [search, setSearch] = useState("");
  const choose = (turn: string) => location.assign(`#/sessions/${session.id}/changes/${turn}`);
  return (
    <>
      <div class="filters inset">
        <select aria-label="Turn" value={turn} onChange={(it) => choose(it.currentTarget.value)}>
          <option value={0}>Whole session</option>
          {Array.from({ length: session.turns }, (_, index) => (
            <option value={index + 1}>Turn {index + 1}</option>
          ))}
        </select>
        <input
          type="search"
          aria-label="Filter"
          aria-keyshortcuts="/"
          placeholder="Filter by path"
          value={search}
          onInput={(event) => setSearch(event.currentTarget.value)}
        />
        {isBusy(session) && <span class="dim">A turn's changes are added when it ends.</span>}
      </div>
      <TurnFiles key={turn} session={session} turn={turn} search={search.toLowerCase()} />
    </>
  );
}
