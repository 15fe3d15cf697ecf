import { useLayoutEffect, useRef, useState } from "preact/hooks";

/** How close to the end, in pixels, still counts as being there. */
const SLACK = 40;

/**
 * Keeps a scroller at its end until the user scrolls up. When `start` changes, because something
 * was put in at the top, what is on the screen stays in place.
 */
export function useFollowEnd(start: number) {
  const ref = useRef<HTMLElement>(null);
  const [isAtEnd, setAtEnd] = useState(true);
  const [place] = useState({ isAtEnd: true, top: 0, fromEnd: 0 });

  function measure(scroller: HTMLElement) {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    if (scrollHeight - scrollTop - clientHeight < SLACK) place.isAtEnd = true;
    else if (scrollTop < place.top) place.isAtEnd = false;
    place.top = scrollTop;
    place.fromEnd = scrollHeight - scrollTop;
    setAtEnd(place.isAtEnd);
  }

  function toEnd() {
    place.isAtEnd = true;
    ref.current?.scrollTo(0, ref.current.scrollHeight);
  }

  useLayoutEffect(() => {
    const scroller = ref.current as HTMLElement;
    const observer = new ResizeObserver(() => {
      if (place.isAtEnd) toEnd();
      measure(scroller);
    });
    for (const element of [scroller, ...scroller.children]) observer.observe(element);
    scroller.addEventListener("scroll", () => measure(scroller));
    // What the user unfolds must not scroll away.
    scroller.addEventListener("click", ({ target }) => {
      if ((target as Element).closest("summary")) place.isAtEnd = false;
    });
    return () => observer.disconnect();
  }, []);

  useLayoutEffect(() => {
    if (!place.isAtEnd) ref.current?.scrollTo(0, ref.current.scrollHeight - place.fromEnd);
  }, [start]);

  return { ref, isAtEnd, toEnd };
}
