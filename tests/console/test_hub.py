"""The console on a hub's remote listener, from a phone."""

import os

from playwright.sync_api import expect

from console import PHONE, Console, link, start
from world import MODEL, shell, start_fleet, text


def test_a_phone_approves_and_sees_runners_and_usage(hub, browser):
    model = hub.model(shell("echo new > notes"), text("Written."))
    where = start_fleet(hub, model, '[runner]\nlabels = { gpu = "yes" }\n')
    start(hub, "--upload", "--harness", "builtin", "--model", MODEL, "--permissions", "ask", "Note")
    viewer = hub.cli("token", "create", "viewer", "--view").strip()

    with Console(browser, link(hub, "--remote"), PHONE) as console:
        page = console.page
        assert console.origin == where["server"]
        console.shows("waits for an answer")
        assert console.fits()

        with Console(browser, console.origin + "/#/approvals", PHONE) as other:
            for token, answer in [("wrong", "The token is not valid."), (viewer, "echo new")]:
                other.page.get_by_label("Or paste a token").fill(token)
                other.button("Sign in").tap()
                other.shows(answer)
            other.follow("Note")
            other.shows("echo new > notes", within=".rows .question")
            expect(other.page.locator("main :is(button, textarea, input)")).to_have_count(0)

        console.follow("Approvals")
        console.button("Approve").tap()
        console.shows("Nothing waits")
        console.follow("Sessions")
        console.follow("Note")
        console.has_ended(1)
        console.button("Apply").tap()
        console.shows("cavvy apply", within="dialog")
        assert console.fits() and os.listdir(hub.workdir) == []
        console.button("Close").tap()

        console.follow("Runners")
        console.shows("one", "online", "gpu=yes", within=".cards")
        assert console.fits()

        console.follow("Usage")
        console.shows("$0.40", within=".totals")
        expect(page.locator(".bars div div")).to_have_count(1)
        console.shows(MODEL, "$0.40", within="table")
        console.button("User").tap()
        console.shows("owner", within="table")
        assert console.fits()
