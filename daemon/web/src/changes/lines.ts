// Reads a unified diff in git's format.

export interface Line {
  kind: "header" | "hunk" | "added" | "removed" | "same" | "note";
  /** Without its sign. A CR stays in it, since that may be all that changed. */
  text: string;
  before?: number;
  after?: number;
}

export function parse(diff: string): Line[] {
  let [isInHunks, before, after] = [false, Number.NaN, Number.NaN];
  return (diff ? diff.replace(/\n$/, "").split("\n") : []).map((line) => {
    isInHunks = (isInHunks || line.startsWith("@@")) && !line.startsWith("diff --git ");
    if (!isInHunks) return { kind: "header", text: line };
    const text = line.slice(1);
    switch (line[0]) {
      case "+":
        return { kind: "added", text, after: after++ };
      case "-":
        return { kind: "removed", text, before: before++ };
      case " ":
        return { kind: "same", text, before: before++, after: after++ };
      case "@": {
        // An approval's hunk may have a cause in place of the numbers.
        const numbers = line.match(/^@@ -(\d+)\S* \+(\d+)/);
        [before, after] = [Number(numbers?.[1]), Number(numbers?.[2])];
        return { kind: "hunk", text: line };
      }
      default:
        return { kind: "note", text: line };
    }
  });
}

/** The lines of one file's diff, without the headers that repeat its name. */
export function body(diff = "") {
  return parse(diff).filter(({ kind, text }) => kind !== "header" || /^(old|new) mode /.test(text));
}

export function tally(lines: Line[]) {
  const of = (kind: Line["kind"]) => lines.filter((line) => line.kind === kind).length;
  return { added: of("added"), removed: of("removed") };
}
