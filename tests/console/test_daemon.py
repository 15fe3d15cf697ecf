"""The console on a daemon's loopback port."""

import os
import signal

from playwright.sync_api import expect

import cavvy
from console import Console, cli, link, start
from world import call, eventually, held, shell, text

MARKUP = "<img src=x onerror=report(1)>"
COLOURED = r"printf '\033[31mred\033[0m\n'; exit 3"


def paused(before, *after):
    """A reply that stops in the middle, until `Model.release`."""
    return {"items": [{"text": before}, {"gate": "held"}, *after]}


def test_a_turn_is_started_followed_steered_and_cancelled_by_keyboard(world, browser):
    model = world.model(
        paused("Looking **closely**.", {"shell": "echo $((6 * 7))"}),
        text("All good."),
        {"items": [{"text": "Thinking on."}, "stall"]},
    )
    with Console(browser, link(world)) as console:
        page, keyboard = console.page, console.page.keyboard
        console.shows("No sessions yet", "New session")
        assert "login" not in page.url
        expect(page.get_by_role("link", name="Runners")).to_have_count(0)

        keyboard.press("n")
        page.get_by_label("Folder", exact=True).fill(f"{world.workdir}/missing")
        keyboard.press("Shift+Tab")
        keyboard.type("Check it\n")
        console.shows("missing", within="[role=alert]")
        page.get_by_label("Folder", exact=True).fill(str(world.workdir))
        keyboard.press("Enter")
        expect(page.locator(".markdown strong")).to_have_text("closely")
        console.shows("running", within=".session-head")

        keyboard.press("/")
        keyboard.type("Mind the tests\n")
        expect(page.get_by_label("Message")).to_have_value("")
        model.release()
        console.has_ended(1)
        console.shows("Check it", "Mind the tests", "All good.", "$0.40", within=".rows")
        assert model.heard("Mind the tests")
        page.locator("summary", has_text="echo").press("Enter")
        expect(page.locator(".output")).to_contain_text("42")

        console.send("Go on")
        console.shows("Thinking on.")
        console.button("Cancel turn").press("Enter")
        console.has_ended(2, "cancelled")

        keyboard.press("?")
        console.shows("New session", within="dialog")
        keyboard.press("Escape")
        expect(page.locator("dialog")).to_have_count(0)
        keyboard.press("s")
        console.shows("Check it", "cancelled", within=".list")
        keyboard.press("j")
        keyboard.press("Enter")
        console.has_ended(2, "cancelled")


def test_approvals_are_answered_on_their_page_and_in_the_transcript(world, browser):
    model = world.model(
        shell("mkdir approved # \u202eecila \x1b[2K"),
        shell("mkdir refused"),
        shell("mkdir always"),
        shell("mkdir unasked"),
        text("Finished."),
    )
    with Console(browser, link(world)) as console:
        console.shows("No sessions yet")
        cli(world, "exec", "--", "true")
        console.shows("true", within=".list")
        console.button("Waiting").click()
        console.shows("No session matches")
        start(world, "--permissions", "ask", "Make folders")
        console.shows("Make folders", "waits for an answer", within=".list")
        expect(console.page).to_have_title("(1) Sessions · cavvy")

        console.follow("Approvals")
        console.shows("mkdir approved # ", "ecila", "[2K", within=".question")
        expect(console.page.locator(".control")).to_contain_text(["U+202E", "U+001B"])
        console.button("Approve").click()
        console.shows("mkdir refused")
        console.follow("Make folders")
        console.shows("approved", within=".rows")
        console.page.get_by_label("Reason for refusing").fill("Not that name")
        console.button("Refuse").click()
        console.shows("mkdir always", within=".question")
        assert model.heard("Not that name")
        console.button("Always").click()
        console.has_ended(1)
    assert sorted(os.listdir(world.workdir)) == ["always", "approved", "unasked"]


def test_changes_are_read_applied_undone_and_discarded(world, browser):
    main = world.workdir / "main.py"
    main.write_text("def answer():\n    return 1\n")
    world.model(shell("sed -i s/1/42/ main.py"), text("Done."), shell("touch more"), text("More."))
    session = cli(world, "run", "--staged", "Edit")[0]["session"]
    with Console(browser, link(world)) as console:
        page = console.page
        console.follow("Edit")
        console.follow("1 file changed")
        expect(page.locator(".diff .removed code")).to_have_text("return 1")
        expect(page.locator(".diff .added .hljs-number")).to_have_text("42")

        main.write_text("def answer():\n    return 7\n")
        console.button("Apply").click()
        console.shows("Conflict", "<<<<<<<", "return 7", within="dialog")
        expect(page.get_by_role("dialog").get_by_role("button", name="Apply")).to_be_disabled()
        page.get_by_label("Go ahead despite 1 conflict").check()
        main.write_text("def answer():\n    return 7  # not shown yet\n")
        page.get_by_role("dialog").get_by_role("button", name="Apply anyway").click()
        console.shows("Nothing was done", "not shown yet", within="dialog")
        page.get_by_label("Go ahead despite 1 conflict").check()
        console.confirm("Apply anyway")
        console.has_ended(2)
        assert "return 42" in main.read_text()

        console.button("Undo").click()
        console.shows("main.py", within="dialog")
        console.confirm("Undo")
        console.has_ended(3)
        assert "return 7" in main.read_text()

        console.send("More")
        console.has_ended(4)
        console.button("Discard").click()
        console.shows("more", within="dialog")
        console.confirm("Discard")
        console.has_ended(5)
    assert cli(world, "apply", "--dry-run", session) == []
    assert os.listdir(world.workdir) == ["main.py"]


def test_a_restart_of_the_daemon_loses_and_repeats_nothing(world, browser):
    world.model(paused("Before the crash."), text("After it."))
    session = start(world, "First")
    with Console(browser, link(world)) as console:
        page = console.page
        console.follow("First")
        console.shows("Before the crash.")
        pid = world.daemon_pid()
        os.kill(pid, signal.SIGKILL)
        console.shows("Offline")
        console.send("Second", "Say")
        console.shows("does not answer", within=".composer")

        world.cli("ls")
        console.has_ended(1, "interrupted")
        expect(page.locator(".offline")).to_have_count(0)
        console.button("Send").click()
        console.shows("Run cavvy web again", within=".composer")

        # The new link arrives in the same tab.
        page.goto(link(world))
        console.follow("First")
        expect(page.get_by_label("Message")).to_have_value("Second")
        console.button("Send").click()
        console.has_ended(2)
        expect(page.locator(".user, .markdown")).to_have_text(
            ["First", "Before the crash.", "Second", "After it."]
        )
    assert world.describe(session)["turns"] == 2


def test_a_prompt_whose_answer_was_lost_runs_once(world, browser):
    model = world.model(text("One."), held(text("Two.")))
    session = cli(world, "run", "First")[0]["session"]

    def lose_answer(route):
        route.fetch()
        route.abort()

    with Console(browser, link(world)) as console:
        console.follow("First")
        console.page.route("**/SendTurn", lose_answer, times=1)
        console.send("Second")
        console.shows("does not answer", "running")
        console.button("Send").click()
        expect(console.page.get_by_label("Message")).to_have_value("")
        model.release()
        console.has_ended(2)
        expect(console.page.locator(".user")).to_have_text(["First", "Second"])
    assert world.describe(session)["turns"] == 2


def test_a_hidden_tab_holds_no_stream_and_catches_up(world, browser):
    model = world.model(paused("Half ", {"text": "and half."}))
    session = start(world, "Speak")
    with Console(browser, link(world)) as console:
        page = console.page

        def hide(is_hidden):
            # A headless browser never hides a tab.
            page.evaluate(
                """value => {
                    Object.defineProperty(document, 'hidden', {value, configurable: true});
                    document.dispatchEvent(new Event('visibilitychange'));
                }""",
                is_hidden,
            )

        console.follow("Speak")
        console.shows("Half")
        assert console.streams() == {"Attach", "FollowActivity"}
        hide(True)
        eventually(lambda: not console.streams())
        model.release()
        cli(world, "attach", session)
        hide(False)
        console.has_ended(1)
        expect(page.locator(".markdown")).to_have_text("Half and half.")
        eventually(lambda: console.streams() == {"FollowActivity"})


def test_an_agents_markup_stays_text(world, browser):
    links = "[bad](javascript:report(2)) ![picture](/picture.png) [good](https://example.com/)"
    world.model(
        call("write", path=f"{MARKUP}.html", content=f"<script>report(3)</script>{MARKUP}\n"),
        text(f"{MARKUP}\n\nInline <iframe src=/></iframe> {links}\n\n```html\n{MARKUP}\n```"),
    )
    start(world, "--permissions", "ask", MARKUP)
    with Console(browser, link(world)) as console:
        page = console.page

        def shows_as_text(*texts, within):
            console.shows(*texts, within=within)
            expect(page.locator("main :is(img, script, iframe)")).to_have_count(0)

        shows_as_text(MARKUP, within=".list")
        console.follow(MARKUP)
        shows_as_text(f"{MARKUP}.html", "<script>report(3)</script>", within=".question")
        console.button("Approve").click()
        console.has_ended(1)
        expect(page.locator(".markdown .hljs-name")).to_have_text("img")
        shows_as_text(MARKUP, "<iframe src=/>", "[bad](java", "![picture]", within=".markdown")
        expect(page.locator(".markdown a")).to_have_attribute("href", "https://example.com/")
        expect(page.locator(".markdown a")).to_have_attribute("rel", "noopener noreferrer")
        console.follow("Changes")
        shows_as_text(f"{MARKUP}.html", "<script>report(3)</script>", within=".file")


def test_tasks_a_commands_output_and_a_failure_are_shown(world, browser):
    world.model(
        call("save_task_list", tasks=[{"title": "Read"}, {"title": "Mend"}]),
        call("update_task", index=0, done=True),
        call("finish", status="blocked", summary="There is no glue."),
        text("Sorry."),
    )
    session = start(world, "--goal", "Mend it")
    with Console(browser, link(world)) as console:
        console.follow("Mend it")
        console.has_ended(1, "blocked")
        console.shows("There is no glue.", within=".rows")
        expect(console.page.locator(".tasks li")).to_have_text(["☑ Read", "☐ Mend"])
        world.cli("exec", "--session", session, "--", "sh", "-c", COLOURED, check=False)
        console.has_ended(2)
        expect(console.page.locator(".output")).to_have_text("red")
        console.shows("exit code 3")


def test_long_sessions_and_lists_are_read_in_steps(world, browser):
    words = [f"word{number} " for number in range(2500)]
    world.model(
        shell("for n in $(seq 100); do seq 30 > file$n; done"),
        {"items": [{"text": word} for word in words]},
    )
    assert cli(world, "run", "Long")[-1]["seq"] > 2500
    for _ in range(50):
        with world.session():
            pass
    eventually(lambda: len(cavvy.sessions(60)) == 51)
    with Console(browser, link(world)) as console:
        page = console.page
        expect(page.locator(".session")).to_have_count(50)
        page.get_by_label("Filter").fill("long")
        console.shows("No session matches", "Searched the latest 50 sessions")
        console.button("Load older sessions").click()
        console.follow("Long")
        expect(page.locator(".turn-end")).to_be_in_viewport()
        expect(page.locator(".user")).to_have_count(0)

        def reaches_start():
            page.locator(".transcript .scroller").evaluate("it => it.scrollTo(0, 0)")
            return page.locator(".user").count()

        eventually(reaches_start)
        assert page.locator(".markdown").inner_text().split() == "".join(words).split()

        console.follow("Changes")
        expect(page.locator(".file")).to_have_count(100)
        last = page.locator(".file", has_text="file99").locator(".diff")
        expect(last).to_have_count(0)
        page.get_by_role("button", name="file99").click()
        expect(last).to_be_in_viewport()


def test_a_link_signs_in_once_and_signing_out_ends_that_login(world, browser):
    url = link(world)
    with Console(browser, url) as first:
        first.shows("No sessions yet")
        first.page.goto("about:blank")
        first.page.goto(url)
        first.shows("No sessions yet")

        with Console(browser, url) as second:
            second.shows("Sign in to cavvy", "The link did not work")
            expect(second.page.get_by_label("token")).to_have_count(0)
            second.page.goto(link(world))
            second.shows("No sessions yet")

            stored = second.page.evaluate("localStorage.login")
            second.button("Sign out").click()
            second.shows("Sign in to cavvy")
            assert second.page.evaluate("localStorage.length") == 0
            second.page.evaluate("stored => localStorage.login = stored", stored)
            second.page.reload()
            second.shows("This browser was signed out.")
        first.page.reload()
        first.shows("No sessions yet")
        cli(world, "web", "--logout")
        first.shows("This browser was signed out.")
