import type { CallOptions } from "@connectrpc/connect";
import { useState } from "preact/hooks";
import type { Session } from "#api/sessions";
import { useCaller } from "../api/caller";
import { cavvy } from "../api/client";
import { useQuery } from "../api/hooks";
import { Choice } from "../parts/Choice";
import { Page } from "../parts/Page";
import { Empty, Loaded } from "../parts/states";
import { Name } from "../text/Visible";
import { ago, cost, count, facts } from "../text/words";
import { State } from "./State";

const PAGE_SIZE = 50;
const MAX_PAGE_SIZE = 200;
type Scope = "all" | "own" | "waiting";

/** The latest sessions. They are read from the top each time, since use changes their order. */
async function latest(wanted: number, scope: Scope, options: CallOptions) {
  const filter = { own: scope === "own", waiting: scope === "waiting" };
  const sessions = new Map<string, Session>();
  let page = "";
  do {
    const pageSize = Math.min(wanted - sessions.size, MAX_PAGE_SIZE);
    const answer = await cavvy.listSessions({ pageSize, page, filter }, options);
    for (const session of answer.sessions) sessions.set(session.id, session);
    page = answer.nextPage;
  } while (page && sessions.size < wanted);
  return { sessions: [...sessions.values()], hasMore: page !== "" };
}

function details({ options, creator, runner, parent }: Session) {
  return facts(
    options?.repo || options?.workdir,
    options?.harness,
    options?.model,
    options?.staged && "staged",
    parent && "sub-agent",
    creator !== "owner" && creator,
    runner,
  );
}

function SessionRow({ session }: { session: Session }) {
  return (
    <a class="session" href={`#/sessions/${session.id}`} data-item>
      <span class="title">
        <Name text={session.title || "Untitled"} />
      </span>
      <State session={session} />
      <span class="details dim">
        <Name text={details(session)} />
      </span>
      <span class="numbers dim">
        {facts(cost(session.cost, session.costEstimated), ago(session.updated))}
      </span>
    </a>
  );
}

export function SessionsPage() {
  const { canAct } = useCaller();
  const [wanted, setWanted] = useState(PAGE_SIZE);
  const [scope, setScope] = useState<Scope>("all");
  const [search, setSearch] = useState("");
  const query = useQuery("live", (options) => latest(wanted, scope, options), [wanted, scope]);
  const matches = (session: Session) => {
    const text = `${session.id} ${session.title} ${details(session)}`.toLowerCase();
    return search.split(" ").every((part) => text.includes(part.toLowerCase()));
  };
  const create = canAct && (
    <a class="button primary" href="#/new" aria-keyshortcuts="n">
      New session
    </a>
  );
  return (
    <Page title="Sessions" controls={create}>
      <div class="filters">
        <input
          type="search"
          aria-label="Filter"
          aria-keyshortcuts="/"
          placeholder="Filter"
          value={search}
          onInput={(event) => setSearch(event.currentTarget.value)}
        />
        <Choice<Scope>
          label="Show"
          options={[
            ["all", "All"],
            ["own", "Mine"],
            ["waiting", "Waiting"],
          ]}
          value={scope}
          onChange={setScope}
        />
      </div>
      <Loaded query={query}>
        {({ sessions, hasMore }) => {
          const shown = sessions.filter(matches);
          return (
            <>
              {shown.length > 0 ? (
                <ul class="list">
                  {shown.map((session) => (
                    <li key={session.id}>
                      <SessionRow session={session} />
                    </li>
                  ))}
                </ul>
              ) : search || scope !== "all" ? (
                <Empty title="No session matches" />
              ) : (
                <Empty title="No sessions yet">
                  Those that start here or with <code>cavvy run</code> appear at once.
                </Empty>
              )}
              {hasMore && (
                <p class="spread dim">
                  {search ? "Searched" : "Showing"} the latest {count(sessions.length, "session")}.
                  <button type="button" onClick={() => setWanted(wanted + PAGE_SIZE)}>
                    Load older sessions
                  </button>
                </p>
              )}
            </>
          );
        }}
      </Loaded>
    </Page>
  );
}
