// An agent's Markdown, as elements. Only marked's lexer is used, so no text ever becomes HTML.

import { Lexer, type MarkedToken, type Token, type Tokens } from "marked";
import { type ComponentChildren, h } from "preact";
import { Code } from "./Code";
import { visible } from "./Visible";

/** Longer messages, and what is nested more deeply, are shown as plain text. */
const MAX_CHARACTERS = 50_000;
const MAX_DEPTH = 16;
const ENTITIES: Record<string, string> = { amp: "&", lt: "<", gt: ">", quot: '"', nbsp: "\u00a0" };

export function Markdown({ text }: { text: string }) {
  const tokens = lex(text);
  if (!tokens) return <p class="plain">{visible(text, "prose")}</p>;
  return <div class="markdown">{tokens.map((token) => element(token, 0))}</div>;
}

function lex(text: string) {
  try {
    return text.length > MAX_CHARACTERS ? undefined : Lexer.lex(text, { gfm: true, breaks: true });
  } catch {
    return undefined;
  }
}

function element(any: Token, depth: number): ComponentChildren {
  const token = any as MarkedToken;
  if (depth > MAX_DEPTH) return visible(token.raw, "prose");
  const inner = (tokens: Token[]) => tokens.map((child) => element(child, depth + 1));
  switch (token.type) {
    case "space":
    case "def":
      return null;
    case "br":
    case "hr":
      return h(token.type, null);
    case "blockquote":
    case "strong":
    case "em":
    case "del":
      return h(token.type, null, inner(token.tokens));
    case "paragraph":
      return <p>{inner(token.tokens)}</p>;
    case "heading":
      // The first two levels are the page's own.
      return h(`h${Math.min(token.depth + 2, 6)}`, null, inner(token.tokens));
    case "list": {
      const items = token.items.map((item) => <li>{inner(item.tokens)}</li>);
      return token.ordered ? <ol start={Number(token.start)}>{items}</ol> : <ul>{items}</ul>;
    }
    case "checkbox":
      return token.checked ? "☑ " : "☐ ";
    case "code":
      return <Code code={token.text} language={token.lang?.split(" ")[0] ?? ""} />;
    case "codespan":
      return <code>{visible(token.text, "exact")}</code>;
    case "table": {
      const row = (cells: Tokens.TableCell[], tag: string) => (
        <tr>{cells.map((cell) => h(tag, { class: cell.align }, inner(cell.tokens)))}</tr>
      );
      return (
        <table>
          <thead>{row(token.header, "th")}</thead>
          <tbody>{token.rows.map((cells) => row(cells, "td"))}</tbody>
        </table>
      );
    }
    case "link":
      if (!/^https?:\/\//i.test(token.href)) return visible(token.raw, "prose");
      return (
        <a href={token.href} title={token.href} target="_blank" rel="noopener noreferrer">
          {inner(token.tokens)}
        </a>
      );
    case "escape":
      return token.text;
    case "text":
      if (token.tokens) return inner(token.tokens);
      return visible(
        token.text.replace(/&(amp|lt|gt|quot|nbsp);/g, (all, name) => ENTITIES[name] ?? all),
        "prose",
      );
    case "html":
      return h(token.block ? "p" : "span", { class: "plain" }, visible(token.raw, "prose"));
    default:
      return visible(token.raw, "prose");
  }
}
