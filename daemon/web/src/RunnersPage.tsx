import { type Runner, RunnerState } from "#api/fleet";
import { collect, fleet } from "./api/client";
import { useQuery } from "./api/hooks";
import { Page } from "./parts/Page";
import { Empty, Loaded } from "./parts/states";
import { Name } from "./text/Visible";
import { ago, word } from "./text/words";

const TONES: Record<number, string> = {
  [RunnerState.ONLINE]: "good",
  [RunnerState.DRAINING]: "warning",
  [RunnerState.LOST]: "bad",
};

function pairs(map: Record<string, string> = {}, separator: string) {
  const sorted = Object.entries(map).sort();
  return sorted.map((pair) => pair.join(separator).trim()).join(", ") || "none";
}

function RunnerCard({ runner: { name, state, report, seen } }: { runner: Runner }) {
  const rows = {
    Turns: `${report?.running ?? 0} of ${report?.capacity ?? 0} running`,
    Harnesses: pairs(report?.harnesses, " "),
    Labels: pairs(report?.labels, "="),
    Isolation: report?.isolation.join(", ") || "no sandbox",
    Version: report?.version ?? "unknown",
    Seen: ago(seen),
  };
  return (
    <section class="card stack">
      <div class="spread">
        <h2>
          <Name text={name} />
        </h2>
        <span class={`state ${TONES[state]}`}>{word(RunnerState, state)}</span>
      </div>
      <progress aria-label="Load" value={report?.running ?? 0} max={report?.capacity || 1} />
      <dl class="pairs">
        {Object.entries(rows).map(([label, value]) => [
          <dt>{label}</dt>,
          <dd>
            <Name text={value} />
          </dd>,
        ])}
      </dl>
    </section>
  );
}

export function RunnersPage() {
  const query = useQuery("live", (options) => collect(fleet.listRunners({}, options)));
  return (
    <Page title="Runners">
      <Loaded query={query}>
        {(runners) =>
          runners.length === 0 ? (
            <Empty title="No runner has joined">
              <code>cavvy token join</code> makes a token for one.
            </Empty>
          ) : (
            <div class="cards">
              {runners.map((runner) => (
                <RunnerCard key={runner.name} runner={runner} />
              ))}
            </div>
          )
        }
      </Loaded>
    </Page>
  );
}
