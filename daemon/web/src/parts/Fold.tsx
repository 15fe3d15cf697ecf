import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";

interface Props {
  summary: ComponentChildren;
  startsOpen?: boolean;
  /** It is rendered only while the fold is open. */
  children: () => ComponentChildren;
}

export function Fold({ summary, startsOpen = false, children }: Props) {
  const [choice, choose] = useState<boolean | undefined>(undefined);
  const isOpen = choice ?? startsOpen;
  return (
    <details class="fold" open={isOpen} onToggle={(event) => choose(event.currentTarget.open)}>
      <summary>{summary}</summary>
      {isOpen && <div class="fold-body">{children()}</div>}
    </details>
  );
}
