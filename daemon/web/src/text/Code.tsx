// Code, which is plain at first and highlighted once it is near the screen.

import { signal } from "@preact/signals";
import { useMemo } from "preact/hooks";
import { useNear } from "../parts/useNear";
import type { highlight, Span } from "./highlight";
import { visible } from "./Visible";

/** Longer code, and code with longer lines, stays plain, as highlighting blocks the page. */
const MAX_CHARACTERS = 50_000;
const MAX_LINE = 1_000;

const highlighter = signal<typeof highlight | undefined>(undefined);
let loading: Promise<unknown> | undefined;

/** The spans of each line, if the code can be highlighted yet. */
export function useHighlight(code: string, language: string, isWanted: boolean) {
  if (isWanted && language) {
    loading ??= import("./highlight.js").then(
      (module) => (highlighter.value = module.highlight),
      () => (loading = undefined),
    );
  }
  const run = isWanted ? highlighter.value : undefined;
  return useMemo(() => {
    if (!run || code.length > MAX_CHARACTERS) return undefined;
    return code.split("\n").some((line) => line.length > MAX_LINE)
      ? undefined
      : run(code, language);
  }, [run, code, language]);
}

export function spans(line: Span[]) {
  return line.map(({ text, scope }) =>
    scope ? <span class={scope}>{visible(text, "exact")}</span> : visible(text, "exact"),
  );
}

export function Code({ code, language }: { code: string; language: string }) {
  const [ref, isNear] = useNear<HTMLPreElement>();
  const lines = useHighlight(code, language, isNear);
  return (
    <pre ref={ref} class="code">
      {lines?.map((line, index) => [index > 0 && "\n", spans(line)]) ?? visible(code, "exact")}
    </pre>
  );
}
