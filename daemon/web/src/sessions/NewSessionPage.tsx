import type { TargetedEvent } from "preact";
import { Permissions } from "#api/events";
import { cavvy, startTurn } from "../api/client";
import { useAction, useQuery } from "../api/hooks";
import { Page } from "../parts/Page";
import { Prompt } from "../parts/Prompt";
import { Problem } from "../parts/states";
import { useDraft } from "../parts/useDraft";

const EMPTY = {
  prompt: "",
  workdir: "",
  harness: "",
  model: "",
  permissions: `${Permissions.UNSPECIFIED}`,
  staged: false,
  /** It changes with every edit, so only a plain retry repeats the request. */
  idempotencyKey: "",
};
type Draft = typeof EMPTY;

const PERMISSIONS = [
  [Permissions.UNSPECIFIED, "Default"],
  [Permissions.READ_ONLY, "Read only"],
  [Permissions.ASK, "Ask before edits and commands"],
  [Permissions.EDIT, "Edit, and ask before commands"],
  [Permissions.FULL, "Anything in the sandbox"],
] as const;

function start({ prompt, idempotencyKey, ...draft }: Draft) {
  const options = {
    workdir: draft.workdir.trim(),
    harness: draft.harness,
    model: draft.model.trim(),
    permissions: Number(draft.permissions),
    staged: draft.staged || undefined,
  };
  return startTurn((call) => cavvy.run({ prompt, options, idempotencyKey, keep: true }, call));
}

function Suggestions({ id, values }: { id: string; values: (string | undefined)[] }) {
  return (
    <datalist id={id}>
      {[...new Set(values)].map((value) => value && <option value={value} />)}
    </datalist>
  );
}

export function NewSessionPage() {
  const [draft, update] = useDraft("new", EMPTY);
  const action = useAction();
  const harnesses = useQuery("once", (options) => cavvy.listHarnesses({}, options)).data?.harnesses;
  const recent = useQuery("once", (options) => cavvy.listSessions({}, options)).data?.sessions;
  const earlier = recent?.filter((it) => !it.upload && !it.options?.repo) ?? [];

  const edit = (change: Partial<Draft>) =>
    update((old) => ({ ...old, ...change, idempotencyKey: crypto.randomUUID() }));
  const field = (name: Exclude<keyof Draft, "staged">) => ({
    value: draft[name],
    onInput: (event: TargetedEvent<HTMLInputElement | HTMLSelectElement | HTMLTextAreaElement>) =>
      edit({ [name]: event.currentTarget.value }),
  });
  const literal = { spellcheck: false, autocapitalize: "off" } as const;

  function submit(event: Event) {
    event.preventDefault();
    action.run(async () => {
      const { session } = await start(draft);
      // The settings stay, for the next session.
      update((now) => (now.prompt === draft.prompt ? { ...now, prompt: "" } : now));
      location.hash = `#/sessions/${session}`;
    });
  }

  return (
    <Page title="New session" isNarrow>
      <form class="card stack" onSubmit={submit}>
        <label class="field" for="prompt">
          Prompt
          <Prompt id="prompt" rows={6} required {...field("prompt")} />
        </label>
        <label class="field">
          Folder
          <input
            list="folders"
            placeholder="Absolute path, on the server"
            required
            {...literal}
            {...field("workdir")}
          />
        </label>
        <div class="fields">
          <label class="field">
            Harness
            <select {...field("harness")}>
              <option value="">Default</option>
              {harnesses?.map((it) => it.capabilities?.model && <option>{it.name}</option>)}
            </select>
          </label>
          <label class="field">
            Model
            <input list="models" placeholder="Default" {...literal} {...field("model")} />
          </label>
          <label class="field">
            Permissions
            <select {...field("permissions")}>
              {PERMISSIONS.map(([value, label]) => (
                <option value={value}>{label}</option>
              ))}
            </select>
          </label>
        </div>
        <label class="check">
          <input
            type="checkbox"
            checked={draft.staged}
            onChange={(event) => edit({ staged: event.currentTarget.checked })}
          />
          Staged: the folder stays untouched until you apply the changes
        </label>
        <Suggestions id="folders" values={earlier.map((it) => it.options?.workdir)} />
        <Suggestions
          id="models"
          values={[
            ...earlier.map((it) => it.options?.model),
            ...(harnesses ?? []).map((it) => it.defaultModel),
          ]}
        />
        <Problem error={action.error} />
        <div class="buttons">
          <button type="submit" class="primary" aria-disabled={action.isBusy}>
            {action.isBusy ? "Starting…" : "Start"}
          </button>
        </div>
      </form>
    </Page>
  );
}
