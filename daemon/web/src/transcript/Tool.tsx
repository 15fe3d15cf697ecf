import type { ToolCall } from "#api/events";
import { Fold } from "../parts/Fold";
import { Code } from "../text/Code";
import { Output, visible } from "../text/Visible";
import type { Row } from "./rows";

/** The arguments that say what a call does. */
const MAIN_ARGUMENTS = ["command", "pattern", "path", "query", "url", "description", "task"];

function parse(call: ToolCall): Record<string, unknown> {
  try {
    return { ...JSON.parse(call.inputJson) };
  } catch {
    return { input: call.inputJson };
  }
}

function summary(call: ToolCall) {
  const input = parse(call);
  const main = MAIN_ARGUMENTS.map((name) => input[name]).filter((it) => typeof it === "string");
  return (main.slice(0, 2).join(" ") || call.inputJson).slice(0, 300).replace(/\s+/g, " ");
}

function Input({ call }: { call: ToolCall }) {
  const input = parse(call);
  const { command, ...rest } = input;
  const isShell = call.name === "bash" && typeof command === "string";
  const others = isShell ? rest : input;
  return (
    <>
      {isShell && <Code code={command} language="bash" />}
      {Object.keys(others).length > 0 && (
        <Code code={JSON.stringify(others, null, 2)} language="json" />
      )}
    </>
  );
}

export function Tool({ call, result, isRunning }: Extract<Row, { kind: "tool" }>) {
  const status = result ? result.isError && "failed" : isRunning ? "running" : "no result";
  return (
    <Fold
      summary={[
        <span class="label">{visible(call?.name ?? "result", "name")}</span>,
        <code class="clip">{call && visible(summary(call), "name")}</code>,
        status && <small class={result ? "bad" : "dim"}>{status}</small>,
      ]}
    >
      {() => [
        call && <Input call={call} />,
        result && (result.output.trim() ? <Output text={result.output} /> : <p>No output.</p>),
        result?.truncated && <p class="dim">The middle of the output is left out.</p>,
      ]}
    </Fold>
  );
}
