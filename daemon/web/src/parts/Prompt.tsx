import type { TargetedKeyboardEvent, TextareaHTMLAttributes } from "preact";

/** Enter sends where there is a real keyboard, and Ctrl+Enter everywhere. */
function sendOnEnter(event: TargetedKeyboardEvent<HTMLTextAreaElement>) {
  const isPlain = !event.shiftKey && !matchMedia("(pointer: coarse)").matches;
  if (event.key === "Enter" && !event.isComposing && (isPlain || event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    event.currentTarget.form?.requestSubmit();
  }
}

/** The box for a message to an agent. */
export function Prompt(props: TextareaHTMLAttributes<HTMLTextAreaElement>) {
  return <textarea aria-keyshortcuts="/" onKeyDown={sendOnEnter} {...props} />;
}
