// What a page shows in place of data: that it is loading, is empty or has failed.

import type { ComponentChildren } from "preact";
import { explain, isOffline, reasonOf } from "../api/errors";
import type { Query } from "../api/hooks";

import { sentence } from "../text/Visible";

export function Problem({ error }: { error: unknown }) {
  if (!error) return null;
  return (
    <div class="problem" role="alert">
      <p class="plain">{sentence(explain(error))}</p>
      {reasonOf(error) === "MISSING_KEY" && location.protocol === "http:" && (
        <p>
          Run <code>cavvy web</code> again in a shell that has the key. The daemon forgets a login's
          keys when it restarts.
        </p>
      )}
    </div>
  );
}

export function Empty({ title, children }: { title: string; children?: ComponentChildren }) {
  return (
    <div class="empty">
      <h2>{title}</h2>
      {children && <p>{children}</p>}
    </div>
  );
}

export function Loading() {
  return (
    <p class="loading" role="status">
      Loading…
    </p>
  );
}

/** Shows a query's data. When the server is offline, the page's banner says that it may be old. */
export function Loaded<T>(props: { query: Query<T>; children: (data: T) => ComponentChildren }) {
  const { data, error } = props.query;
  if (data === undefined) return error ? <Problem error={error} /> : <Loading />;
  return (
    <>
      {!isOffline(error) && <Problem error={error} />}
      {props.children(data)}
    </>
  );
}
