"""A browser tab on the console of a world's daemon."""

import contextlib
import json
import os
import subprocess
from urllib.parse import urlsplit

from playwright.sync_api import expect

from world import BUILT, DEADLINE, MODEL, World

DESKTOP = {"viewport": {"width": 1280, "height": 900}}
PHONE = {"viewport": {"width": 390, "height": 780}, "is_mobile": True, "has_touch": True}
DEFAULTS = f'[defaults]\nharness = "builtin"\nmodel = "{MODEL}"\n'
WAIT_MS = 60_000
expect.set_options(timeout=WAIT_MS)


@contextlib.contextmanager
def clean_world():
    """A world whose variables are all that this process has."""
    saved = os.environ.copy()
    os.environ.clear()
    try:
        with World() as world, world.entered():
            yield world
    finally:
        os.environ.clear()
        os.environ.update(saved)


def cli(world, *arguments):
    """Runs the CLI in the workdir, with the model's key, and returns the objects that it prints."""
    command = [BUILT / "cavvy", "--json", *arguments]
    done = subprocess.run(
        command, cwd=world.workdir, capture_output=True, text=True, timeout=DEADLINE
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def start(world, *arguments):
    """Starts a turn that goes on by itself, and returns its session."""
    return cli(world, "run", "--detach", *arguments)[0]["session"]


def link(world, *arguments):
    return cli(world, "web", "--no-open", *arguments)[0]["url"]


class Console:
    """It fails at its end if a script threw, the page broke its policy or asked another origin."""

    def __init__(self, browser, url, device=DESKTOP):
        self.origin = "{}://{}".format(*urlsplit(url))
        self.faults, self._unfinished = [], set()
        # A hub's certificate is from the CA that it has just made.
        self.context = browser.new_context(ignore_https_errors=True, **device)
        self.context.set_default_timeout(WAIT_MS)
        self.page = self.context.new_page()
        self.page.on("pageerror", lambda error: self.faults.append(error.stack))
        self.page.on("request", self._check_request)
        for end in ["requestfinished", "requestfailed"]:
            self.page.on(end, lambda request: self._unfinished.discard(request))
        self.page.expose_function("report", lambda fault: self.faults.append(fault))
        self.page.add_init_script(
            "addEventListener('securitypolicyviolation', it => report(it.violatedDirective))"
        )
        # The page's slow poll would hide a fault of the activity stream.
        self.page.add_init_script("window.setInterval = () => 0")
        self.page.goto(url)

    def __enter__(self):
        return self

    def __exit__(self, failure, *details):
        if failure:
            print(self.page.locator("body").inner_text())
        self.context.close()
        assert self.faults == []

    def _check_request(self, request):
        self._unfinished.add(request)
        if not request.url.startswith(self.origin + "/"):
            self.faults.append(request.url)

    def streams(self):
        """The long streams that the tab holds."""
        # Playwright delivers events only during a call.
        self.page.title()
        calls = {request.url.rpartition("/")[2] for request in self._unfinished}
        return calls & {"Attach", "FollowActivity"}

    def go(self, route):
        self.page.goto(f"{self.origin}/#/{route}")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def follow(self, name):
        self.page.get_by_role("link", name=name).first.click()

    def confirm(self, name):
        self.page.get_by_role("dialog").get_by_role("button", name=name, exact=True).click()
        expect(self.page.get_by_role("dialog")).to_have_count(0)

    def send(self, message, button="Send"):
        self.page.get_by_label("Message").fill(message)
        self.button(button).click()

    def shows(self, *texts, within="body"):
        for text in texts:
            expect(self.page.locator(within)).to_contain_text(text)

    def has_ended(self, turns, state="done"):
        """Waits until the transcript has this many turns, and the session is in this state."""
        expect(self.page.locator(".turn-end")).to_have_count(turns)
        expect(self.page.locator(".session-head .state")).to_have_text(state)

    def fits(self):
        """Whether nothing reaches beyond the screen's sides."""
        return self.page.evaluate(
            """[...document.querySelectorAll('html, .bar, .scroller, dialog')]
                .every(it => it.scrollWidth <= it.clientWidth)"""
        )
