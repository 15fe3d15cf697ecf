// Signs in, and starts the console.

import { signal } from "@preact/signals";
import { render } from "preact";
import { App } from "./App";
import { login, redeemLink } from "./api/login";
import { SignIn } from "./SignIn";

const route = signal<string[] | undefined>(undefined);

async function navigate() {
  await redeemLink();
  route.value = location.hash.split("/").slice(1);
}

function Root() {
  if (!route.value) return null;
  return login.value ? <App key={login.value.secret} route={route.value} /> : <SignIn />;
}

addEventListener("hashchange", navigate);
navigate();
render(<Root />, document.getElementById("app") as HTMLElement);
