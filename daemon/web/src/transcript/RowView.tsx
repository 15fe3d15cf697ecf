import { Action, type Started, UserSource } from "#api/events";
import { Verdict } from "#api/policies";
import { Held, subject } from "../approvals/Held";
import { FileFolds } from "../changes/File";
import { Fold } from "../parts/Fold";
import { Markdown } from "../text/Markdown";
import { Name, Output, sentence, visible } from "../text/Visible";
import { facts, word } from "../text/words";
import type { Row } from "./rows";
import { Tool } from "./Tool";
import { TurnEnd } from "./TurnEnd";

const SOURCES: Record<number, string> = {
  [UserSource.SAY]: "Said during the turn",
  [UserSource.NUDGE]: "From cavvy",
  [UserSource.CONTINUATION]: "Sent back to work",
};

function describe({ action, undoes, to, name, model, isolation }: Started) {
  if (action === Action.RUN) {
    const isWeaker = isolation.length > 0 && !isolation.includes("namespaces");
    return facts(name, model, isWeaker && "weaker isolation: landlock");
  }
  if (to !== undefined) return `${word(Action, action)} to turn ${to}`;
  return action === Action.UNDO ? `undo of turn ${undoes}` : word(Action, action);
}

export function RowView({ row }: { row: Row }) {
  switch (row.kind) {
    case "started":
      return (
        <h2 class="turn">
          <Name text={facts(`Turn ${row.turn}`, describe(row.started))} />
        </h2>
      );
    case "user": {
      const note = facts(SOURCES[row.user.source], ...row.user.images.map((it) => `with ${it}`));
      return (
        <div class="user">
          {note && <small class="dim">{visible(note, "name")}</small>}
          <p class="plain">{visible(row.user.text, "prose")}</p>
        </div>
      );
    }
    case "text":
      return <Markdown text={row.text} />;
    case "reasoning":
      return (
        <Fold
          summary={[
            <span class="label">reasoning</span>,
            <span class="clip dim">{visible(row.text.slice(0, 200), "prose")}</span>,
          ]}
        >
          {() => <Markdown text={row.text} />}
        </Fold>
      );
    case "output":
      return <Output text={row.text} />;
    case "tool":
      return <Tool {...row} />;
    case "files":
      return <FileFolds changes={row.changes} />;
    case "notice":
      return <p class={`notice plain ${row.tone}`}>{sentence(row.text)}</p>;
    case "approval": {
      // One that waits is shown with its buttons, at the transcript's end.
      const { approval, resolved } = row;
      if (!resolved) return null;
      const isRefused = [Verdict.REFUSED, Verdict.EXPIRED].includes(resolved.verdict);
      const about = facts(approval && subject(approval), `by ${resolved.by}`, resolved.reason);
      return (
        <Fold
          summary={[
            <span class={`label ${isRefused ? "bad" : "good"}`}>
              {word(Verdict, resolved.verdict)}
            </span>,
            <span class="clip dim">{visible(about, "name")}</span>,
          ]}
        >
          {() => [
            <p class="plain dim">{visible(facts(resolved.policy, resolved.reason), "prose")}</p>,
            approval && <Held approval={approval} />,
          ]}
        </Fold>
      );
    }
    case "tasks":
      return (
        <ul class="card tasks" aria-label="Tasks">
          {row.tasks.map(({ title, done, note }) => (
            <li class={done ? "dim" : undefined}>
              <span role="img" aria-label={done ? "done" : "to do"}>
                {done ? "☑" : "☐"}
              </span>{" "}
              {visible(facts(title, note), "prose")}
            </li>
          ))}
        </ul>
      );
    case "done":
      return <TurnEnd {...row} />;
  }
}
