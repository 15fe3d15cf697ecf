"""Following all sessions, and finding them by their tags."""

import asyncio

import pytest

import cavvy
from world import shell, text


def test_an_approval_is_heard_of_and_answered_and_a_restart_is_reported(own_world):
    world = own_world
    world.model(text("unseen"), shell("touch made"), text("ok"))
    with cavvy.events(meta={"team": "a"}) as events:
        world.agent(meta={"team": "b"})
        stream = world.agent(meta={"team": "a"}, permissions="ask", on_ask="wait", stream=True)
        started, asked = next(events), next(events)
        assert (started.type, started.title, started.meta) == ("started", "go", {"team": "a"})
        [waiting] = cavvy.sessions(waiting=True)
        assert (waiting.session_id, waiting.waiting_approvals) == (asked.session_id, 1)
        asked.approval.allow()
        assert list(stream)[-1].stop_reason == "done"
        resolved, done = next(events), next(events)
        assert (resolved.approval_id, resolved.verdict) == (asked.approval_id, "approved")
        assert (done.type, done.stop_reason, done.text) == ("done", "done", "ok")

        world.cli("shutdown")
        assert next(events).code == "interrupted"
        assert [it.meta for it in cavvy.sessions(meta={"team": "b"})] == [{"team": "b"}]
        assert next(events).code == "resumed"
    assert list(events) == []


def test_events_can_be_awaited_and_a_wrong_tag_is_refused(world):
    world.model(text("ok"))

    async def follow():
        async with cavvy.aevents(meta={"job": "7"}) as events:
            await world.aagent(meta={"job": "7"})
            return [(await anext(events)).type for _ in "ab"]

    assert asyncio.run(follow()) == ["started", "done"]
    with pytest.raises(cavvy.InvalidRequest, match="no space"), cavvy.events(meta={"a b": ""}):
        pass
