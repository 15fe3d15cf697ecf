// Keyboard shortcuts. An element names its own in `aria-keyshortcuts`.

import { useEffect, useState } from "preact/hooks";
import { Dialog } from "./parts/Dialog";

const KEYS = [
  ["s a u r", "Sessions, approvals, usage, runners"],
  ["n", "New session"],
  ["t c", "A session's transcript, its changes"],
  ["j k", "Next and previous session, approval or file"],
  ["/", "The filter, or the prompt"],
  ["Enter", "Send. Shift+Enter starts a new line."],
  ["Esc", "Leave a field, or close a dialog"],
  ["?", "This list"],
];
const OFF = "keys-off";
const FIELDS = "input, textarea, select";

function step(by: number) {
  const items = [...document.querySelectorAll<HTMLElement>("[data-item]")];
  const at = items.findIndex((item) => item.contains(document.activeElement));
  const next = items[at < 0 ? 0 : at + by];
  next?.focus({ preventScroll: true });
  next?.scrollIntoView({ block: next.matches("a") ? "nearest" : "start" });
}

function onKey(event: KeyboardEvent) {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (document.querySelector("dialog[open]")) return;
  if (target instanceof HTMLElement && target.matches(FIELDS)) {
    if (key === "Escape") target.blur();
    return;
  }
  if (localStorage.getItem(OFF)) return;
  if (key === "j" || key === "k") return step(key === "j" ? 1 : -1);
  const owner = document.querySelector<HTMLElement>(`[aria-keyshortcuts="${CSS.escape(key)}"]`);
  if (!owner) return;
  event.preventDefault();
  if (owner.matches(FIELDS)) owner.focus();
  else owner.click();
}

export function Keys() {
  const [isOpen, setOpen] = useState(false);
  useEffect(() => {
    addEventListener("keydown", onKey);
    return () => removeEventListener("keydown", onKey);
  }, []);
  return (
    <>
      <button type="button" class="quiet wide" aria-keyshortcuts="?" onClick={() => setOpen(true)}>
        Shortcuts
      </button>
      {isOpen && (
        <Dialog title="Shortcuts" onClose={() => setOpen(false)}>
          <dl class="pairs">
            {KEYS.map(([keys, meaning]) => [
              <dt>
                {keys?.split(" ").map((key) => (
                  <kbd>{key}</kbd>
                ))}
              </dt>,
              <dd>{meaning}</dd>,
            ])}
          </dl>
          <label class="check">
            <input
              type="checkbox"
              defaultChecked={!localStorage.getItem(OFF)}
              onChange={(event) =>
                localStorage.setItem(OFF, event.currentTarget.checked ? "" : "1")
              }
            />
            Use the single-key shortcuts
          </label>
          <a href="licenses.txt">Licences of the libraries in this console</a>
        </Dialog>
      )}
    </>
  );
}
