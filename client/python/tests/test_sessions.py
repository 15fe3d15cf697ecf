"""Sessions of several turns, and their files."""

import asyncio
import json
import os
import re
import struct
from base64 import b64decode
from zlib import compress, crc32

import pytest

import cavvy
from cavvy import Harness, State, sandbox
from world import BUILT, CALL_COST, KEY, MODEL, Model, World, eventually, held, shell, text


def kinds(changes):
    return [(change.path, change.kind) for change in changes]


def test_a_session_remembers_and_stays_resumable(world):
    model = world.model(text("noted"), repeat=True)
    with world.session() as session:
        assert session.cost == 0
        session.run("the word is plum")
        list(session.stream("and pear"))
        assert world.describe()["state"] == "warm"
        assert session.cost == pytest.approx(2 * CALL_COST)
        assert (session.usage.calls, len(session.results)) == (2, 2)
    assert world.describe()["state"] == "closed"
    with pytest.raises(cavvy.SessionClosed):
        session.run("more")
    said = [message["content"] for message in session.history()]
    assert said == ["the word is plum", "noted", "and pear", "noted"]

    state = session.detach()
    assert (state.harness, state.workdir, state.model) == (
        Harness.BUILTIN,
        str(world.workdir),
        MODEL,
    )
    assert State.loads(state.dumps()) == state
    assert KEY.encode() not in state.dumps()
    by_hand = State(
        harness=Harness.BUILTIN,
        native_session_id=state.native_session_id,
        workdir=state.workdir,
        model=MODEL,
    )
    for source in [by_hand.dumps(), world.cli("detach", session.session_id)]:
        resumed = cavvy.agent_resume(source, sandbox=sandbox.local(world.workdir), timeout=60)
        assert resumed.run("which word?").session_id == session.session_id
        assert model.heard("plum")
        resumed.stop()
    assert resumed.cost == pytest.approx(4 * CALL_COST)

    fork = cavvy.agent_resume(state, sandbox=sandbox.local(world.folder()), model="openai/other")
    result = fork.run("and here?")
    assert (result.session_id != session.session_id, result.cost, fork.cost) == (True, None, None)
    assert (model.heard("plum"), model.requests()[-1]["body"]["model"]) == (True, "other")
    del fork
    eventually(lambda: world.describe(result.session_id)["state"] == "closed")
    cavvy.remove(result.session_id)
    assert result.session_id not in [found.session_id for found in cavvy.sessions()]


def test_a_state_that_cannot_serve_is_told(world):
    state = State(Harness.CLAUDE_CODE, "n", "/work")
    stored = json.loads(state.dumps())
    assert State.loads(json.dumps({**stored, "harness": "claude_code"})) == state
    for harness in [*Harness, "own", "codex2"]:
        assert State.loads(State(harness, "n", "/work").dumps()).harness == harness
    wrong = [{"version": 2}, {"harness": ""}, {"workdir": 3}]
    for data in [b"\xff", b"[]", b"{}", *(json.dumps({**stored, **more}) for more in wrong)]:
        with pytest.raises(cavvy.StateIncompatible):
            State.loads(data)
    with pytest.raises(cavvy.StateIncompatible):
        cavvy.agent_resume(State(Harness.BUILTIN, None, str(world.workdir)))
    world.model()
    with cavvy.agent_resume(State(Harness.BUILTIN, "gone", str(world.workdir), MODEL)) as session:
        result = session.run("go")
    assert (result.stop_reason, "gone" in result.text) == ("runtime_error", True)


def test_a_detached_turn_outlives_its_process(world):
    model = world.model(held(text("alone")))
    process = world.python(
        "session = agent_session(Harness.BUILTIN, **options)\n"
        "turn = session.stream('go')\n"
        "session.detach()"
    )
    assert process.wait() == 0
    model.release()
    assert eventually(world.stop_reasons) == ["done"]


def test_an_async_session_does_the_same(world):
    model = world.model(shell("touch a"), text("one"), held(text("never")), text("three"))

    async def main():
        async with cavvy.aagent_session(Harness.BUILTIN, **world.options()) as session:
            assert (await session.arun("plum")).text == "one"
            assert kinds(await session.diff()) == [("a", "created")]
            assert kinds((await session.undo()).files) == [("a", "deleted")]
            async with session.astream("wait") as stream:
                await asyncio.to_thread(eventually, lambda: len(model.requests()) == 3)
                await session.cancel()
                assert [event.stop_reason async for event in stream] == ["cancelled"]
            state = await session.adetach()
        resumed = await cavvy.aagent_resume(state)
        assert (await resumed.run("again")).text == "three"
        history = await resumed.history()
        await resumed.aclose()
        return [message["content"] for message in history if message["role"] == "user"]

    first, second, note, third = asyncio.run(main())
    assert (first, second, third) == ("plum", "wait", "again")
    assert "undid turn 1" in note
    assert model.heard("plum")


def test_undo_spares_later_edits_unless_forced(world):
    world.model(shell("echo one > a"), text("ok"))
    session = world.agent().session_id
    (world.workdir / "a").write_text("mine")
    with pytest.raises(cavvy.Conflict):
        cavvy.undo(session)
    assert (world.workdir / "a").read_text() == "mine"
    assert cavvy.undo(session, force=True).stop_reason == "done"
    assert os.listdir(world.workdir) == []
    assert kinds(cavvy.diff(session, turn=1)) == [("a", "created")]


def test_staged_changes_wait_for_apply(world):
    world.model(*[reply for name in "abc" for reply in [shell(f"touch {name}"), text("ok")]])
    asked = []
    with world.session(
        sandbox=sandbox.local(world.workdir, staged=True),
        policies=[cavvy.Policy("review", on="files", action="ask")],
        on_approval=lambda ask: not asked.append(ask.preview),
    ) as session:
        session.run("a")
        assert kinds(session.diff()) == [("a", "created")]
        session.discard()
        session.run("b")
        assert cavvy.apply(session.session_id).stop_reason == "denied"
        session.run("c")
        assert os.listdir(world.workdir) == []
        assert session.apply().stop_reason == "done"
    assert (sorted(os.listdir(world.workdir)), asked) == (["b", "c"], ["created b\ncreated c"])


def test_a_stage_is_applied_by_path_rebased_and_rewound(world):
    replies = [shell("echo agent | tee a b"), text("one"), shell("touch c"), text("two")]
    model = world.model(*replies, shell("echo both > a"), text("three"))
    with world.session(sandbox=sandbox.local(world.workdir, staged=True)) as session:
        session.run("first")
        session.run("regretted")
        assert kinds(session.undo(to=1).files) == [("c", "deleted")]
        assert kinds(session.rewind(to=2).files) == [("c", "created")]
        assert kinds(session.rewind(to=1).files) == [("c", "deleted")]
        assert "first" in str(session.history()) and "regretted" not in str(session.history())
        (world.workdir / "a").write_text("person\n")
        assert kinds(session.diff(paths=["b"])) == [("b", "created")]
        with pytest.raises(cavvy.InvalidRequest, match="one or more"):
            session.apply(paths=[])
        assert kinds(session.apply(paths=["b"]).files) == [("b", "created")]
        with pytest.raises(cavvy.Conflict, match="person"):
            session.apply()
        assert kinds(session.rebase().files) == [("a", "modified")]
        session.run("resolve")
        session.apply()
    assert model.heard("has conflicts") and (world.workdir / "a").read_text() == "both\n"


def test_generated_folders_are_counted_and_applied_with_all(world):
    world.model(shell("mkdir node_modules; touch node_modules/x"), text("ok"))
    with world.session(sandbox=sandbox.local(world.workdir, staged=True)) as session:
        result = session.run("install")
        assert (result.files, result.folders) == ([], [cavvy.FolderCount("node_modules", 1, 0, 0)])
        assert session.apply(all=True).stop_reason == "done"
    assert os.listdir(world.workdir / "node_modules") == ["x"]


def test_a_result_names_outside_changes_and_what_no_undo_gave_up(world):
    def approve(_):
        return bool((world.workdir / "mine").write_text("mine"))

    (world.workdir / "data.bin").write_text("old")
    world.model(shell("echo new > data.bin"), text("ok"))
    box = sandbox.local(world.workdir, no_undo=["*.bin"])
    result = world.agent(sandbox=box, permissions="ask", on_approval=approve)
    assert kinds(result.files) == [("data.bin", "modified")]
    assert (result.outside, result.unrestorable) == (["mine"], ["data.bin"])


def test_long_lists_come_whole(own_world, monkeypatch):
    world = own_world
    world.model(shell("for n in $(seq 100); do seq $n 9000 > f$n; done"), text("ok"))
    files = world.agent().files
    assert sorted(change.path for change in files) == sorted(f"f{n + 1}" for n in range(100))
    assert sum(len(change.diff or "") for change in files) > 4 << 20
    monkeypatch.setattr("cavvy._control.PAGE_LIMIT", 2)
    opened = [world.session().stop().session_id for _ in range(4)]
    assert {*opened} < {found.session_id for found in cavvy.sessions()}
    assert (len(cavvy.sessions()), len(cavvy.sessions(3))) == (5, 3)


def test_watch_reports_changes(world):
    with cavvy.watch(world.workdir, include=["*.py"]) as changes:
        (world.workdir / "other.txt").touch()
        (world.workdir / "a.py").touch()
        assert kinds([next(changes)]) == [("a.py", "created")]
    assert list(changes) == []

    async def main():
        async with cavvy.awatch(world.workdir) as changes:
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(anext(changes), 0.01)
            (world.workdir / "a.py").unlink()
            return await anext(changes)

    assert kinds([asyncio.run(main())]) == [("a.py", "deleted")]
    with pytest.raises(cavvy.SandboxError):
        next(cavvy.watch(world.root / "absent"))


def test_a_watch_reads_patterns_from_here_and_waits_for_its_folder(world, monkeypatch):
    monkeypatch.chdir(world.workdir)
    folder = world.workdir / "app"
    folder.mkdir()
    with cavvy.watch("app", include=["app/**/*.py"], wait_for_folder=True) as changes:
        folder.rmdir()
        assert next(changes).code == "missing"
        folder.mkdir()
        assert next(changes).code == "must_rescan"
        (folder / "a.py").touch()
        assert kinds([next(changes)]) == [("a.py", "created")]


def test_a_watch_goes_on_from_its_cursor_and_outlives_the_daemon(own_world):
    world = own_world
    paths = [world.workdir / "a.txt", world.workdir / "b.txt"]
    for path in paths:
        path.touch()
    with cavvy.watch(*paths) as first:
        pass
    for path in [*paths, world.workdir / "beside"]:
        path.write_text("new\n")
    with cavvy.watch(*paths, since=first.cursor, debounce=0.01, diffs=False) as changes:
        missed = [next(changes), next(changes)]
        assert [(it.path, it.more) for it in missed] == [("a.txt", True), ("b.txt", False)]
        assert changes.cursor == missed[1].cursor
        world.cli("shutdown")
        paths[0].unlink()
        world.cli("ls")
        assert kinds([next(changes)]) == [("a.txt", "deleted")]
    with cavvy.watch(world.workdir, since=first.cursor) as other:
        assert next(other).code == "must_rescan"


def test_a_running_turn_has_a_cost_and_a_cut_call_a_marked_estimate(world):
    model = world.model(shell("true"), {"items": [{"text": "half"}, {"gate": "held"}, "end"]})
    with world.session() as session:
        stream = session.stream("go")
        eventually(lambda: len(model.requests()) == 2)
        [running] = cavvy.sessions(1)
        assert (running.cost, running.cost_estimated) == (pytest.approx(CALL_COST), False)
        model.release()
        result = list(stream)[-1].result
        assert result.cost > CALL_COST
        assert result.cost_estimated
        for it in [session, *cavvy.sessions(1)]:
            assert (it.cost, it.cost_estimated) == (result.cost, True)


def test_a_conversation_is_compacted_by_its_session_and_by_its_id(world: World) -> None:
    world.model(*map(text, ["One.", "First summary.", "Two.", "Second summary."]))
    with world.session() as session:
        session.run("a")
        assert session.compact().usage.calls == 1
        session.run("b")
        assert [message["content"] for message in session.history()] == ["a", "One.", "b", "Two."]
    assert cavvy.compact(session.session_id).events[0] == cavvy.Compaction()


def png(width: int) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, 1, 8, 0, 0, 0, 0))
    pixels = chunk(b"IDAT", compress(bytes(1 + width)))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


def widths(model: Model) -> list[int]:
    found = re.findall(r"data:image/png;base64,([^\"\\]+)", json.dumps(model.requests()[-1]))
    return [struct.unpack(">I", b64decode(data)[16:20])[0] for data in found]


def test_pictures_go_with_a_prompt_and_the_program_scales_them(world: World) -> None:
    model = world.model(text("seen"), repeat=True)
    (world.workdir / "one").write_bytes(png(11))
    world.agent(images=[world.workdir / "one", png(12)])
    assert widths(model) == [11, 12]
    for images, cause in [([png(9000)], "scale it down"), ([bytes(4 << 20)], "on PATH")]:
        with pytest.raises(cavvy.InvalidRequest, match=cause):
            world.agent(images=images)
    with pytest.raises(TypeError):
        world.agent(images="one")

    os.environ["PATH"] += f":{BUILT}"
    with world.session() as session:
        session.run("look", images=[png(9000)])
        with pytest.raises(cavvy.InvalidRequest, match=r"^picture 2 is not a PNG"):
            session.run("look", images=[png(1), b"This is not a picture."])
        session.run("again")
    assert widths(model) == [2000]


def test_sessions_are_filtered(world: World) -> None:
    world.model(text("ok"), repeat=True)
    session = world.agent().session_id
    world.cli("exec", "-C", str(world.workdir), "true")
    world.agent(sandbox=sandbox.local(world.folder()))
    here = cavvy.sessions(workdir=world.workdir, own=True)
    assert [each.harness for each in here] == ["command", "builtin"]
    assert cavvy.sessions(1, workdir=world.workdir, kinds=["agent"])[0].session_id == session
    assert cavvy.sessions(workdir=world.workdir, harness=Harness.CODEX) == []
