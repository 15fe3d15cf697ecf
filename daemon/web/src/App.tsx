// The frame around every page, and which page an address shows.

import { Code } from "@connectrpc/connect";
import { useEffect, useRef } from "preact/hooks";
import { useActivity } from "./api/activity";
import { CallerContext } from "./api/caller";
import { cavvy, collect, fleet, online } from "./api/client";
import { codeOf } from "./api/errors";
import { useAction, useQuery } from "./api/hooks";
import { forgetLogin, login, loginProblem } from "./api/login";
import { ApprovalsPage } from "./approvals/ApprovalsPage";
import { Keys } from "./Keys";
import { Page } from "./parts/Page";
import { Empty } from "./parts/states";
import { RunnersPage } from "./RunnersPage";
import { NewSessionPage } from "./sessions/NewSessionPage";
import { SessionPage } from "./sessions/SessionPage";
import { SessionsPage } from "./sessions/SessionsPage";
import { UsagePage } from "./usage/UsagePage";

const SIGN_OUT_TIMEOUT_MS = 5_000;

function page([name = "", id, view, turn]: string[]) {
  if (name === "") return <SessionsPage />;
  if (name === "new") return <NewSessionPage />;
  if (name === "approvals") return <ApprovalsPage />;
  if (name === "usage") return <UsagePage />;
  if (name === "runners") return <RunnersPage />;
  if (name === "sessions" && id) {
    const changesOf = view === "changes" ? Number.parseInt(turn ?? "", 10) || 0 : undefined;
    return <SessionPage key={id} id={id} changesOf={changesOf} />;
  }
  return (
    <Page title="Not found">
      <Empty title="There is no such page" />
    </Page>
  );
}

async function signOut() {
  loginProblem.value = "";
  try {
    if (!login.value?.isToken) await cavvy.endLogins({}, { timeoutMs: SIGN_OUT_TIMEOUT_MS });
  } catch {
    loginProblem.value = "This browser has forgotten its login, but the server was not told.";
  }
  localStorage.clear();
  forgetLogin();
}

export function App({ route }: { route: string[] }) {
  useActivity();
  const identity = useQuery("once", (options) => cavvy.getIdentity({}, options)).data;
  const approvals = useQuery("live", (options) => collect(cavvy.listApprovals({}, options)));
  const isHub = useQuery("once", (options) =>
    collect(fleet.listRunners({}, options)).then(
      () => true,
      (error) => (codeOf(error) === Code.Unimplemented ? false : Promise.reject(error)),
    ),
  ).data;
  const leaving = useAction();

  // A screen reader starts at the new page, and the arrow keys scroll it.
  const main = useRef<HTMLElement>(null);
  const [name = "", id] = route;
  useEffect(() => {
    if (main.current?.contains(document.activeElement)) return;
    (main.current?.querySelector<HTMLElement>(".scroller") ?? main.current)?.focus();
  }, [name, id]);

  const section = name === "new" || name === "sessions" ? "" : name;
  const link = (to: string, label: string, badge?: number) => (
    <a
      href={`#/${to}`}
      aria-current={section === to ? "page" : undefined}
      aria-keyshortcuts={label.charAt(0).toLowerCase()}
    >
      {label} {badge ? <span class="badge">{badge}</span> : null}
    </a>
  );
  return (
    <CallerContext.Provider value={{ canAct: identity?.viewOnly === false, approvals }}>
      <header class="bar">
        <span class="brand wide">
          <img src="icon.svg" alt="" width="22" height="22" />
          cavvy
        </span>
        <nav class="tabs" aria-label="Pages">
          {link("", "Sessions")}
          {link("approvals", "Approvals", approvals.data?.length)}
          {link("usage", "Usage")}
          {isHub && link("runners", "Runners")}
        </nav>
        <span class="dim wide" title={identity && `cavvy ${identity.version}`}>
          {identity?.name}
          {identity?.viewOnly && " (view only)"}
        </span>
        <Keys />
        <button type="button" class="quiet" onClick={() => leaving.run(signOut)}>
          Sign out
        </button>
      </header>
      <div role="status">
        {!online.value && (
          <p class="offline">
            Offline, and reconnecting. What you see may be old.{" "}
            {location.protocol === "http:" && (
              <>
                If the daemon has stopped, run <code>cavvy web</code>.
              </>
            )}
          </p>
        )}
      </div>
      <main ref={main} tabIndex={-1}>
        {page(route)}
      </main>
    </CallerContext.Provider>
  );
}
