"""A hub with one runner."""

import asyncio
import json
import os
from pathlib import Path

import pytest

import cavvy
from cavvy import Harness, sandbox
from cavvy._deny_rules import deny_rules
from world import BUILT, MODEL, shell, start_fleet, text


def test_an_upload_runs_on_a_runner_and_is_applied(own_world):
    hub = own_world
    model = hub.model(
        shell("cat notes .env plans/a; sort denied; echo new > notes"), text("edited"), repeat=True
    )
    where = start_fleet(hub, model, '[runner]\nlabels = { gpu = "yes" }\n')
    [found] = cavvy.runners(**where)
    assert (found.name, found.labels) == ("one", {"gpu": "yes"})

    notes = hub.workdir / "notes"
    notes.write_text("old notes\n")
    (hub.workdir / ".env").write_text("the secret\n")
    (hub.workdir / "plans").mkdir()
    (hub.workdir / "plans/a").write_text("the secret\n")
    (hub.root / "link").symlink_to(hub.workdir)
    (hub.workdir / "denied").write_text("the secret\n")
    (hub.root / ".git").mkdir()
    (hub.root / ".claude").mkdir()
    rule = f"Read(./{hub.workdir.relative_to(hub.root)}/denied)"
    (hub.root / ".claude/settings.json").write_text(json.dumps({"permissions": {"deny": [rule]}}))

    def edit(**more):
        box = sandbox.upload(hub.workdir, hide=[".env", f"{hub.root}/link/plans/*"])
        return cavvy.agent(Harness.BUILTIN, "edit", sandbox=box, model=MODEL, **where, **more)

    with pytest.raises(cavvy.HarnessError, match="`cavvy`, which is not on PATH"):
        edit()
    (hub.root / "bin/cavvy").symlink_to(BUILT / "cavvy")
    for wish in [{"labels": {"gpu": "no"}}, {"runner": "two"}]:
        with pytest.raises(cavvy.HarnessError) as refused:
            edit(**wish)
        assert refused.value.reason == "NO_RUNNER"
    result = edit(labels={"gpu": "yes"}, runner="one")
    assert (result.text, notes.read_text()) == ("edited", "old notes\n")
    assert model.heard("old notes") and not model.heard("the secret")
    [session] = cavvy.sessions(**where)
    assert (session.runner, session.uploaded) == ("one", True)

    notes.write_text("mine\n")
    with pytest.raises(cavvy.Conflict):
        cavvy.apply(result.session_id, **where)
    applied = asyncio.run(cavvy.aapply(result.session_id, force=True, **where))
    assert (applied.files, notes.read_text()) == ([cavvy.FileChange("notes", "modified")], "new\n")
    assert (cavvy.undo(result.session_id, **where).files, notes.read_text()) == (
        applied.files,
        "mine\n",
    )
    # Once a turn has come since, an undo is a turn on the runner.
    for turn in [1, None]:
        assert cavvy.undo(result.session_id, turn=turn, **where).events
    assert notes.read_text() == "mine\n"
    cavvy.undo(result.session_id, apply=2, **where)
    assert notes.read_text() == "new\n"
    with pytest.raises(cavvy.HarnessError, match="is for a staged session"):
        cavvy.apply(result.session_id, all=True, **where)
    with pytest.raises(cavvy.InvalidRequest, match="typo"):
        cavvy.apply(result.session_id, paths=["typo"], **where)
    assert cavvy.rebase(result.session_id, **where).stop_reason == "done"
    records = Path(os.environ["HOME"], ".local/state/cavvy-uploaded")
    assert len(os.listdir(records)) == 2
    cavvy.remove(result.session_id, **where)
    assert os.listdir(records) == []

    notes.write_text("again\n")
    box = sandbox.upload(hub.workdir)
    with cavvy.agent_session(Harness.BUILTIN, sandbox=box, model=MODEL, **where) as session:
        session.run("edit")
        assert [change.path for change in session.apply().files] == ["notes"]
    assert sorted(os.listdir(hub.workdir)) == [".env", "denied", "notes", "plans"]


def test_an_uploaded_subfolder_gets_only_relative_deny_rules_rewritten(tmp_path, monkeypatch):
    for folder in [".git", ".claude", "a/b"]:
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / "none"))
    rules = ["Read($HOME/x)", "Read(${HOME}/x)", "Read(~/x)", "Read(//etc/x)", "Read(!a/x)"]
    rules += ["Read(../**)", "Read(.env)", "Bash(cat a/x)", "Read(./a/x)", "edit( ../other/**)"]
    (tmp_path / ".claude/settings.json").write_text(json.dumps({"permissions": {"deny": rules}}))
    rewritten = ["Read(../.././a/x)", "edit(../../../other/**)"]
    assert deny_rules(str(tmp_path / "a/b")) == rules + rewritten
