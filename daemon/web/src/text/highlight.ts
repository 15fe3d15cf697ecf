// Syntax highlighting. This is a bundle of its own, which is loaded when code comes into view.

import { common, createLowlight } from "lowlight";

const lowlight = createLowlight(common);
type Node = ReturnType<typeof lowlight.highlight>["children"][number];

export interface Span {
  text: string;
  scope: string;
}

/** The spans of each line. `language` is a name or a file's extension. */
export function highlight(code: string, language: string): Span[][] | undefined {
  if (!lowlight.registered(language)) return undefined;
  const lines: Span[][] = [[]];
  function add(node: Node, scope: string) {
    if (node.type === "element") {
      const [name] = node.properties.className as string[];
      for (const child of node.children) add(child, name ?? scope);
    } else if (node.type === "text") {
      node.value.split("\n").forEach((text, index) => {
        if (index > 0) lines.push([]);
        lines.at(-1)?.push({ text, scope });
      });
    }
  }
  for (const node of lowlight.highlight(language, code).children) add(node, "");
  return lines;
}
