import type { TargetedSubmitEvent } from "preact";
import { useEffect } from "preact/hooks";
import { loginProblem, signIn } from "./api/login";

import { sentence } from "./text/Visible";

function submitToken(event: TargetedSubmitEvent<HTMLFormElement>) {
  event.preventDefault();
  const secret = `${new FormData(event.currentTarget).get("token")}`.trim();
  if (/^[!-~]+$/.test(secret)) signIn({ secret, isToken: true });
  else loginProblem.value = "That is not a token.";
}

export function SignIn() {
  const isRemote = location.protocol === "https:";
  useEffect(() => {
    document.title = "Sign in · cavvy";
  }, []);
  return (
    <main class="sign-in stack">
      <img src="icon.svg" alt="" width="44" height="44" />
      <h1>Sign in to cavvy</h1>
      {loginProblem.value && (
        <p class="problem" role="alert">
          {sentence(loginProblem.value)}
        </p>
      )}
      <p>Run this in a terminal. It gives a link that signs this browser in.</p>
      <pre class="code">cavvy web{isRemote && " --remote"}</pre>
      {isRemote && (
        <form class="stack" onSubmit={submitToken}>
          <label class="field">
            Or paste a token
            <input name="token" type="password" autocomplete="off" required />
          </label>
          <button type="submit" class="primary">
            Sign in
          </button>
        </form>
      )}
    </main>
  );
}
