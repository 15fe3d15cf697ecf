import { useEffect, useRef, useState } from "preact/hooks";

/** Calls `onNear` when the element comes within a screen of what its `.scroller` shows. */
export function observeNear(element: Element | null, onNear: () => void) {
  const observer = new IntersectionObserver(
    (entries) => entries.some((entry) => entry.isIntersecting) && onNear(),
    { root: element?.closest(".scroller"), rootMargin: "100% 0px" },
  );
  if (element) observer.observe(element);
  return () => observer.disconnect();
}

/** A ref, and whether its element has ever been near the screen. */
export function useNear<T extends Element>() {
  const ref = useRef<T>(null);
  const [isNear, setNear] = useState(false);
  useEffect(() => (isNear ? undefined : observeNear(ref.current, () => setNear(true))), [isNear]);
  return [ref, isNear] as const;
}
