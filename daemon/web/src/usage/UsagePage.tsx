import { timestampFromDate } from "@bufbuild/protobuf/wkt";
import { useState } from "preact/hooks";
import { type Budget, type GetUsageResponse, UsageGroup, type UsageRow } from "#api/usage";
import { cavvy } from "../api/client";
import { useQuery } from "../api/hooks";
import { Choice } from "../parts/Choice";
import { Page } from "../parts/Page";
import { Empty, Loaded } from "../parts/states";
import { Name } from "../text/Visible";
import { count, digits, dollars } from "../text/words";
import { Chart } from "./Chart";

const DAY_MS = 86_400_000;
const SPANS = [7, 30, 90].map((days): [number, string] => [days, `${days} days`]);
const GROUPS: [UsageGroup, string][] = [
  [UsageGroup.MODEL, "Model"],
  [UsageGroup.USER, "User"],
  [UsageGroup.SESSION, "Session"],
  [UsageGroup.DAY, "Day"],
];

function useUsage(by: UsageGroup, firstDay = "") {
  const since = timestampFromDate(new Date(firstDay));
  return useQuery("live", (options) => cavvy.getUsage({ by, since }, options), [by, firstDay]);
}

function Totals({ rows }: { rows: UsageRow[] }) {
  const sum = (field: keyof UsageRow) => rows.reduce((all, row) => all + Number(row[field]), 0);
  const totals = {
    Cost: dollars(sum("cost")),
    Turns: digits(sum("turns")),
    "Tokens in": digits(sum("inputTokens")),
    "Tokens out": digits(sum("outputTokens")),
  };
  const unpriced = sum("unpricedCalls");
  return (
    <>
      <dl class="totals">
        {Object.entries(totals).map(([label, value]) => (
          <div class="card">
            <dt class="dim">{label}</dt>
            <dd>{value}</dd>
          </div>
        ))}
      </dl>
      {unpriced > 0 && (
        <p class="notice warning">
          The cost leaves out {count(unpriced, "model call")} with no known price.
        </p>
      )}
    </>
  );
}

function BudgetCard({ budget: { holder, limit, spent } }: { budget: Budget }) {
  return (
    <div class="card stack">
      <p class="spread">
        <Name text={`Today's budget of ${holder}`} />
        <span class={spent >= limit ? "bad" : "dim"}>
          {dollars(spent)} of {dollars(limit)}
        </span>
      </p>
      <progress aria-label="Spent" value={spent} max={limit} />
    </div>
  );
}

function Table({ by, report }: { by: UsageGroup; report: GetUsageResponse }) {
  if (report.rows.length === 0) return <Empty title="No model was called in this time" />;
  return (
    <table class="table">
      {report.isCut && <caption>Further rows are left out.</caption>}
      <thead>
        <tr>
          <th>{GROUPS.find(([group]) => group === by)?.[1]}</th>
          <th>Turns</th>
          <th class="wide">Tokens in</th>
          <th class="wide">Tokens out</th>
          <th>Cost</th>
        </tr>
      </thead>
      <tbody>
        {report.rows.map(({ key, ...row }) => (
          <tr key={key}>
            <th scope="row">
              {by === UsageGroup.SESSION ? (
                <a href={`#/sessions/${key}`}>{key}</a>
              ) : (
                <Name text={key} />
              )}
            </th>
            <td>{digits(row.turns)}</td>
            <td class="wide">{digits(row.inputTokens)}</td>
            <td class="wide">{digits(row.outputTokens)}</td>
            <td>
              {row.unpricedCalls > 0 && "at least "}
              {dollars(row.cost)}
            </td>
          </tr>
        ))}
      </tbody>
    </table>
  );
}

function Breakdown({ by, firstDay }: { by: UsageGroup; firstDay?: string }) {
  const query = useUsage(by, firstDay);
  return <Loaded query={query}>{(report) => <Table by={by} report={report} />}</Loaded>;
}

export function UsagePage() {
  const [span, setSpan] = useState(30);
  const [by, setBy] = useState(UsageGroup.MODEL);
  const days = Array.from({ length: span }, (_, index) =>
    new Date(Date.now() - (span - 1 - index) * DAY_MS).toISOString().slice(0, 10),
  );
  const query = useUsage(UsageGroup.DAY, days[0]);
  const spans = <Choice label="Time" options={SPANS} value={span} onChange={setSpan} />;
  return (
    <Page title="Usage" controls={spans}>
      <Loaded query={query}>
        {({ rows, budgets }) => (
          <>
            <Totals rows={rows} />
            {budgets.map((budget) => (
              <BudgetCard budget={budget} />
            ))}
            <Chart days={days} rows={rows} />
            <Choice label="Add up by" options={GROUPS} value={by} onChange={setBy} />
            <Breakdown key={by} by={by} firstDay={days[0]} />
          </>
        )}
      </Loaded>
    </Page>
  );
}
