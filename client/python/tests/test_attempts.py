"""Several tries at one prompt."""

import asyncio

import pytest

import cavvy
from world import MODEL, eventually, held, shell, text


def test_attempts_are_compared_and_one_is_applied(own_world):
    world = own_world
    world.configure("host.max_running = 1\n")
    world.model(text("Nothing."), text("Still nothing."), shell("seq 3 > made"), text("Made."))
    asked = []
    failed, passed = cavvy.attempts(
        "builtin",
        "go",
        2,
        models=["gpt-5.4", MODEL],
        sandbox=cavvy.sandbox.local(world.workdir),
        until="test -e made",
        max_iterations=2,
        permissions="ask",
        on_approval=lambda approval: not asked.append(approval.session_id),
    )
    assert (failed.model, failed.check_passed, failed.files) == ("openai/gpt-5.4", False, 0)
    assert (passed.stop_reason, passed.check_passed, passed.lines_added) == ("done", True, 3)
    assert asked == [passed.session_id]
    assert not (world.workdir / "made").exists()
    cavvy.apply(passed.session_id)
    assert (world.workdir / "made").read_text() == "1\n2\n3\n"
    with pytest.raises(cavvy.InvalidRequest, match="continuation"):
        cavvy.attempts("builtin", "go", 2, **world.options(continuation=lambda answer: None))


def test_cancelling_the_task_cancels_every_attempt(world):
    model = world.model(held(text("Late.")), repeat=True)

    async def main():
        task = asyncio.create_task(cavvy.aattempts("builtin", "go", 2, **world.options()))
        await asyncio.to_thread(eventually, lambda: len(model.requests()) == 2)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    sessions = cavvy.sessions(workdir=world.workdir)
    ended = [world.describe(session.session_id)["last_stop_reason"] for session in sessions]
    assert ended == ["cancelled", "cancelled"]
