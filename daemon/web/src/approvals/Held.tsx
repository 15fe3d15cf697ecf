import { useMemo } from "preact/hooks";
import { type Approval, Phase } from "#api/policies";
import { Diff } from "../changes/Diff";
import { parse } from "../changes/lines";
import { visible } from "../text/Visible";

export function subject({ phase, tool }: Approval) {
  const subjects: Record<number, string> = {
    [Phase.INPUT]: "a message to the model",
    [Phase.TOOL_CALL]: `a call of ${tool}`,
    [Phase.TOOL_RESULT]: `the result of ${tool}`,
    [Phase.OUTPUT]: "the agent's reply",
    [Phase.FILES]: "changes to the folder",
    [Phase.NETWORK]: "a connection",
  };
  return subjects[phase] ?? "a request";
}

/** What an approval holds. Nothing is cut, folded or put into a box that scrolls. */
export function Held({ approval: { diff, preview } }: { approval: Approval }) {
  return useMemo(() => {
    if (!diff) return preview ? <pre class="code">{visible(preview, "exact")}</pre> : null;
    const lines = parse(diff);
    const paths = lines.filter(({ kind, text }) => kind === "header" && text.startsWith("+++ "));
    return <Diff lines={lines} path={paths.length === 1 ? paths[0]?.text : undefined} />;
  }, [diff, preview]);
}
