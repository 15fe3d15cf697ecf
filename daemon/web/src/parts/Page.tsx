import type { ComponentChildren } from "preact";
import { useEffect } from "preact/hooks";
import { useCaller } from "../api/caller";
import { visibleName } from "../text/Visible";

/** Names the tab, with the number of approvals that wait. */
export function useTitle(title: string) {
  const waiting = useCaller().approvals.data?.length;
  useEffect(() => {
    document.title = `${waiting ? `(${waiting}) ` : ""}${visibleName(title)} · cavvy`;
  }, [title, waiting]);
}

interface Props {
  title: string;
  controls?: ComponentChildren;
  isNarrow?: boolean;
  children: ComponentChildren;
}

export function Page({ title, controls, isNarrow, children }: Props) {
  useTitle(title);
  return (
    <div class="scroller" tabIndex={-1}>
      <div class={isNarrow ? "page narrow" : "page"}>
        <div class="page-head">
          <h1>{title}</h1>
          {controls}
        </div>
        {children}
      </div>
    </div>
  );
}
