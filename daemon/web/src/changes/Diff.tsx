import { spans, useHighlight } from "../text/Code";
import { visible } from "../text/Visible";
import type { Line } from "./lines";

const SIGNS: Partial<Record<Line["kind"], string>> = { added: "+", removed: "−" };

/** The old or the new side is highlighted as one text, so that strings and comments span lines. */
function useSide(lines: Line[], own: Line["kind"], language: string) {
  const side = lines.filter(({ kind }) => kind === own || kind === "same");
  const highlighted = useHighlight(side.map(({ text }) => text).join("\n"), language, true);
  return new Map(side.map((line, index) => [line, highlighted?.[index]]));
}

export function Diff({ lines, path = "" }: { lines: Line[]; path?: string }) {
  const language = path.split(/[./]/).at(-1)?.toLowerCase() ?? "";
  const [before, after] = [useSide(lines, "removed", language), useSide(lines, "added", language)];
  return (
    <div class="diff">
      {lines.map((line) => {
        const highlighted = after.get(line) ?? before.get(line);
        return (
          <div class={line.kind}>
            <span class="number wide" aria-hidden="true">
              {line.before || ""}
            </span>
            <span class="number" aria-hidden="true">
              {line.after || ""}
            </span>
            <span class="sign">{SIGNS[line.kind]}</span>
            <code>{highlighted ? spans(highlighted) : visible(line.text, "exact")}</code>
          </div>
        );
      })}
    </div>
  );
}
