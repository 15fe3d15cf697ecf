// Untrusted text, with the characters that could hide or reorder it shown by their numbers.

const PATTERNS = {
  /** Joiners and variation selectors stay, since emoji and many scripts need them. */
  prose: /((?:(?![\n\t])[\p{Cc}\p{Bidi_Control}]){1,256})/u,
  /** Code, and whatever is being approved. */
  exact: /((?:(?![\n\t ])[\p{Cc}\p{Cf}\p{Z}\p{Default_Ignorable_Code_Point}]){1,256})/u,
  /** Names, in which a line break is a control too. */
  name: /((?:(?! )[\p{Cc}\p{Cf}\p{Z}\p{Default_Ignorable_Code_Point}]){1,256})/u,
};

function number(character: string) {
  return `‹U+${character.codePointAt(0)?.toString(16).toUpperCase().padStart(4, "0")}›`;
}

const numbers = (run: string) => [...run].map(number).join("");

export function visible(text: string, kind: keyof typeof PATTERNS) {
  const mark = (run: string) => <span class="control">{numbers(run)}</span>;
  return text.split(PATTERNS[kind]).map((part, index) => (index % 2 ? mark(part) : part));
}

/** A name, for places that take no elements. */
export function visibleName(text: string) {
  return text.replace(new RegExp(PATTERNS.name, "gu"), numbers);
}

/** A message from the daemon, which puts commands and options between backticks. */
export function sentence(text: string) {
  return text
    .split(/`([^`\n]+)`/)
    .map((part, index) =>
      index % 2 ? <code>{visible(part, "exact")}</code> : visible(part, "prose"),
    );
}

export function Name({ text }: { text: string }) {
  return <bdi>{visible(text, "name")}</bdi>;
}

/** A program's output, without its colours and with its line ends as a terminal shows them. */
export function Output({ text }: { text: string }) {
  // biome-ignore lint/suspicious/noControlCharactersInRegex: it matches the escape character
  const plain = text.replace(/\x1b\[[\d;]*[mK]/g, "").replace(/\r\n?/g, "\n");
  return <pre class="output">{visible(plain.trimEnd(), "prose")}</pre>;
}
