"""Draining, and the audit trail."""

import asyncio
from datetime import datetime, timedelta, timezone

import pytest

import cavvy
from world import text


def test_a_drain_refuses_turns_until_it_is_undone_and_is_in_the_audit_trail(own_world):
    own_world.model(text("ok"), repeat=True)

    def run():
        return own_world.agent("a private prompt")

    first = run()
    seen = []
    cavvy.drain(on_progress=seen.append)
    assert seen[-1] == cavvy.DrainProgress(0, 0, [], False)
    with pytest.raises(cavvy.DaemonUnavailable, match="drain --undo") as refused:
        run()
    assert refused.value.reason == "DRAINING"
    asyncio.run(cavvy.adrain(undo=True))
    assert run().text == "ok"

    records = cavvy.audit(since=timedelta(hours=1), actor="owner")
    assert [it.details for it in records if it.action == "drain"] == [{}, {"undo": "true"}]
    assert "private" not in repr(records)
    own = asyncio.run(cavvy.aaudit(session=first.session_id))
    assert own and {it.session for it in own} == {first.session_id}
    assert cavvy.audit(since=datetime.now(timezone.utc) + timedelta(hours=1)) == []
