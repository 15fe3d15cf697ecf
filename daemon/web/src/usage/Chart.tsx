import type { UsageRow } from "#api/usage";
import { count, dollars } from "../text/words";

/** The least of 1, 2 and 5 times a power of ten that is not below `amount`. */
function roundUp(amount: number) {
  const power = 10 ** Math.floor(Math.log10(amount));
  return power * ([1, 2, 5].find((step) => step * power >= amount) ?? 10);
}

/** The cost of each day. The table by day has the same figures for screen readers. */
export function Chart({ days, rows }: { days: string[]; rows: UsageRow[] }) {
  const byDay = new Map(rows.map((row) => [row.key, row]));
  const most = Math.max(0, ...rows.map((row) => row.cost));
  const top = most > 0 ? roundUp(most) : 1;
  const label = `Cost by day, ${days[0]} to ${days.at(-1)}. The most in a day is ${dollars(most)}.`;
  return (
    <div class="card chart" role="img" aria-label={label}>
      <div class="scale">
        {[top, top / 2, 0].map((amount) => (
          <span>{dollars(amount)}</span>
        ))}
      </div>
      <div class="bars">
        {days.map((day) => {
          const { cost = 0, turns = 0 } = byDay.get(day) ?? {};
          return (
            <div title={`${day}: ${dollars(cost)}, ${count(turns, "turn")}`}>
              {cost > 0 && <div style={{ height: `${(100 * cost) / top}%` }} />}
            </div>
          );
        })}
      </div>
      <div class="days spread">
        <span>{days[0]}</span>
        <span>today (UTC)</span>
      </div>
    </div>
  );
}
