// The browser's secret, and how it gets one. It is not a cookie, since ports share those.

import { signal } from "@preact/signals";

interface Login {
  secret: string;
  /** Whether the user pasted a token, which signing out must not end. */
  isToken: boolean;
}

const KEY = "login";

function stored(): Login | null {
  return JSON.parse(localStorage.getItem(KEY) ?? "null");
}

export const login = signal(stored());
/** Why the user is signed out, if there is a cause to name. */
export const loginProblem = signal("");

addEventListener("storage", () => {
  if (stored()?.secret !== login.value?.secret) login.value = stored();
});

export function signIn(granted: Login) {
  localStorage.setItem(KEY, JSON.stringify(granted));
  loginProblem.value = "";
  login.value = granted;
}

export function forgetLogin(problem = "") {
  localStorage.removeItem(KEY);
  loginProblem.value ||= problem;
  login.value = null;
}

/** Takes a link's code out of the address, and trades it for a secret. */
export async function redeemLink() {
  const code = location.hash.match(/^#login=(.*)/)?.[1];
  if (code === undefined) return;
  history.replaceState(null, "", "#/");
  try {
    const headers = { "content-type": "application/json" };
    const body = JSON.stringify({ code });
    const response = await fetch("/login", { method: "POST", headers, body });
    const answer = await response.json();
    if (response.ok) signIn({ secret: answer.secret, isToken: false });
    else loginProblem.value = `The link did not work: ${answer.message}`;
  } catch {
    loginProblem.value = "The link could not be checked, because the server does not answer.";
  }
}
