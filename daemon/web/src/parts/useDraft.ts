import { useState } from "preact/hooks";

/** Typed input that outlasts a reload and a new sign-in. Setting `undefined` drops it. */
export function useDraft<T>(name: string, empty: T) {
  const key = `draft:${name}`;
  const stored = (): T => ({ ...empty, ...JSON.parse(localStorage.getItem(key) ?? "{}") });
  const [current] = useState(() => ({ draft: stored() }));
  const [, redraw] = useState({});
  function update(change: (draft: T) => T | undefined) {
    const draft = change(current.draft);
    current.draft = draft ?? empty;
    redraw({});
    if (draft) localStorage.setItem(key, JSON.stringify(draft));
    else localStorage.removeItem(key);
  }
  return [current.draft, update] as const;
}
