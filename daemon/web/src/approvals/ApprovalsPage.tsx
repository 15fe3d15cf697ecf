import { useCaller } from "../api/caller";
import { cavvy } from "../api/client";
import { useQuery } from "../api/hooks";
import { Page } from "../parts/Page";
import { Empty, Loaded } from "../parts/states";
import { Name } from "../text/Visible";
import { facts } from "../text/words";
import { Questions } from "./Question";

function Origin({ id }: { id: string }) {
  const session = useQuery("once", (options) => cavvy.getSession({ session: id }, options)).data;
  return (
    <p>
      <a href={`#/sessions/${id}`}>
        <Name text={session?.title || id} />
      </a>
      <br />
      <small class="dim">
        <Name text={facts(session?.options?.workdir, session?.creator, session?.runner) || "…"} />
      </small>
    </p>
  );
}

export function ApprovalsPage() {
  return (
    <Page title="Approvals" isNarrow>
      <Loaded query={useCaller().approvals}>
        {(pending) =>
          pending.length === 0 ? (
            <Empty title="Nothing waits for an answer">
              When a policy asks, its question appears here.
            </Empty>
          ) : (
            <Questions pending={pending} origin={(id) => <Origin id={id} />} />
          )
        }
      </Loaded>
    </Page>
  );
}
