"""pictures.py FOLDER: every screen of a real run, on a desktop and a phone, light and dark."""

import sys
from pathlib import Path

from chromium import chromium
from console import DEFAULTS, DESKTOP, PHONE, Console, clean_world, cli, link, start
from world import MODEL, call, shell, start_fleet, text

RETRY = '''"""Retries calls that fail for a while."""

import time


def retry(call, attempts=5):
    for attempt in range(attempts):
        try:
            return call()
        except ConnectionError:
            time.sleep(1)
'''
BACKOFF = """if attempt == attempts - 1:
                raise
            time.sleep(min(2**attempt, 30))"""
TEST = """import unittest
from retry import retry


class Retry(unittest.TestCase):
    def test_the_last_error_is_raised(self):
        def fail():
            raise ConnectionError("refused")

        self.assertRaises(ConnectionError, retry, fail, attempts=1)
"""
ANSWER = """`retry` returned `None` after its last attempt, which hid the error. It now:

- **raises** the last `ConnectionError`
- waits twice as long each time, up to 30 seconds

```python
retry(fetch_invoices, attempts=3)  # waits 1 s, then 2 s, then raises
```"""
THOUGHT = {"reasoning": {"text": "The loop ends without raising anything.", "sealed": "a"}}
EDIT = call("edit", path="retry.py", old_string="time.sleep(1)", new_string=BACKOFF)
FIX = [
    call("read", path="retry.py"),
    {"items": [THOUGHT, *EDIT["items"]]},
    call("write", path="test_retry.py", content=TEST),
    shell("python3 -B -m unittest"),
    text(ANSWER),
]
TITLE = "Find out why failed uploads are lost, and fix it"
# The scratch folder differs from run to run, and says nothing.
RENAME = """folder => {
    const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    while (texts.nextNode())
        texts.currentNode.data = texts.currentNode.data.replaceAll(folder, '/home/ada/billing');
}"""


def take(world, consoles, name, route, ready, *buttons):
    for device, console in consoles.items():
        page = console.page
        page.goto("about:blank")
        console.go(route)
        for button in buttons:
            page.locator("button, summary", has_text=button).first.click()
        page.locator(ready).first.wait_for()
        page.evaluate(RENAME, str(world.workdir))
        for scheme in ["light", "dark"]:
            page.emulate_media(color_scheme=scheme)
            page.screenshot(path=Path(sys.argv[1], f"{name}-{device}-{scheme}.png"))


def open_consoles(world, browser, *arguments):
    consoles = {}
    for name, device in {"desktop": DESKTOP, "phone": PHONE}.items():
        console = Console(browser, link(world, *arguments), device)
        consoles[name] = world.cleanup.enter_context(console)
        console.shows("Sign out")
    return consoles


def daemon(world, browser):
    world.configure(DEFAULTS)
    world.model(text("It has two modules."), *FIX, EDIT, shell("git push origin main"))
    consoles = open_consoles(world, browser)
    take(world, consoles, "empty", "", ".empty")
    source = world.workdir / "retry.py"
    source.write_text(RETRY)
    cli(world, "run", "Explain how this service is laid out")
    session = "sessions/" + cli(world, "run", "--staged", TITLE)[0]["session"]
    for prompt in ["Make the retries back off", "Publish the fix"]:
        asking = start(world, "--permissions", "ask", prompt)
        world.cleanup.callback(cli, world, "cancel", asking)
        consoles["desktop"].page.locator(".session", has_text=prompt).get_by_text(
            "waits"
        ).wait_for()
    take(world, consoles, "sessions", "", ".state.warning")
    take(world, consoles, "new", "new", "form")
    take(world, consoles, "transcript", session, ".hljs-comment", "modified")
    take(world, consoles, "tool", session, ".output", "unittest")
    take(world, consoles, "changes", f"{session}/changes", ".hljs-keyword")
    take(world, consoles, "asking", f"sessions/{asking}", ".answers [aria-disabled=false]")
    take(world, consoles, "approvals", "approvals", ".answers [aria-disabled=false]")
    source.write_text(RETRY.replace("sleep(1)", "sleep(5)"))
    take(world, consoles, "conflict", session, "dialog pre", "Apply")
    take(world, consoles, "missing", "sessions/ffff", ".empty")
    take(world, {"desktop": consoles["desktop"]}, "shortcuts", "", "dialog", "Shortcuts")


def hub(world, browser):
    start_fleet(world, world.model(text("Hello.")), '[runner]\nlabels = { region = "eu" }\n')
    cli(world, "run", "--upload", "--harness", "builtin", "--model", MODEL, "Say hello")
    consoles = open_consoles(world, browser, "--remote")
    take(world, consoles, "runners", "runners", ".cards")
    take(world, consoles, "usage", "usage", "table")
    take(world, consoles, "sign-in", "", ".sign-in", "Sign out")


Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
with chromium() as browser:
    for scene in [daemon, hub]:
        with clean_world() as world:
            scene(world, browser)
