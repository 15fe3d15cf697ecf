"""One turn: its arguments, its events and its result."""

import asyncio
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest

import cavvy
from cavvy import Harness, sandbox
from world import CACHE, CALL_COST, KEY, REPOSITORY, call, eventually, held, shell, text


class Review(pydantic.BaseModel):
    score: int

    @pydantic.field_validator("score")
    @classmethod
    def is_lucky(cls, score):
        if score == 13:
            raise ValueError("unlucky")
        return score


@pytest.mark.parametrize("harness", ["", None, b"codex"])
def test_what_names_no_harness_is_refused_before_anything_else(harness):
    for start in [cavvy.agent, cavvy.aagent]:
        with pytest.raises(TypeError, match="cavvy harnesses"):
            start(harness, None, timeout=-1, nonsense=1)
    with pytest.raises(TypeError, match="cavvy harnesses"):
        cavvy.agent_session(harness)


def test_the_daemon_judges_the_name_of_a_harness(world):
    world.model(text("named"))
    result = cavvy.agent("builtin", "go", **world.options())
    assert result.text == "named"
    assert len(cavvy.sessions(harness="builtin", workdir=world.workdir)) == 1
    assert cavvy.sessions(harness="codex2", workdir=world.workdir) == []
    assert cavvy.agent_capabilities("builtin") == cavvy.agent_capabilities(Harness.BUILTIN)
    own = cavvy.HarnessOptions(config={"context_window": 9000})
    helper = cavvy.SubAgent("helper", "Helps.", harness="codex2", options=own)
    for harness, options in [("codex2", {"options": own}), ("builtin", {"agents": [helper]})]:
        with pytest.raises(cavvy.InvalidRequest, match="codex2") as raised:
            cavvy.agent(harness, "go", **world.options(**options))
        assert raised.value.reason == "UNKNOWN_HARNESS"


def test_pi_and_a_configured_harness_run_and_resume(own_world):
    def look_up(word: str) -> str:
        """Looks a word up."""
        return word.upper()

    own_world.configure((REPOSITORY / "docs/examples/harnesses/goose.toml").read_text())
    for name in ["pi", "goose"]:
        own_world.install(name)
    os.environ["PATH"] = f"{next(CACHE.glob('node/*/prefix/bin'))}:{os.environ['PATH']}"
    model = own_world.model(
        call("mcp__host__look_up", word="plum"), text("found"), text("noted"), text("again")
    )
    result = cavvy.agent(Harness.PI, "go", **own_world.options(tools=[look_up]))
    assert (result.text, model.heard("PLUM")) == ("found", True)

    with cavvy.agent_session("goose", **own_world.options()) as session:
        assert session.run("remember 7341").text == "noted"
        state = cavvy.State.loads(session.detach().dumps())
    assert state.harness == "goose"
    with cavvy.agent_resume(state) as session:
        assert (session.run("which?").text, model.heard("7341")) == ("again", True)


def test_what_a_harness_cannot_honour_starts_not_even_a_daemon(own_world):
    thinking = cavvy.PiOptions(thinking="high")
    for harness, options, error, words in [
        (Harness.PI, {"options": thinking}, cavvy.CapabilityUnsupported, "thinking="),
        (Harness.GEMINI, {"options": cavvy.QwenOptions()}, cavvy.OptionsMismatch, "GeminiOptions"),
        (Harness.QWEN, {"options": cavvy.PiOptions()}, cavvy.OptionsMismatch, "QwenOptions"),
        ("own", {"options": cavvy.CodexOptions()}, cavvy.OptionsMismatch, "HarnessOptions"),
        ("own", {"model": None, "api_key": KEY}, cavvy.InvalidRequest, "model="),
    ]:
        with pytest.raises(error, match=words):
            cavvy.agent(harness, "go", **own_world.options(**options))
    assert not own_world.socket.exists()


def test_bad_arguments_start_not_even_a_daemon(own_world):
    for options, error, words in [
        ({"sandbox": "."}, TypeError, "sandbox.local"),
        ({"timeuot": 3}, TypeError, "timeuot"),
        ({"timeout": "30s"}, TypeError, "seconds"),
        ({"timeout": 0}, ValueError, "more than 0"),
        ({"timeout": 36500 * 86400 + 1}, ValueError, "100 years"),
        ({"timeout": float("nan")}, ValueError, "more than 0"),
        ({"max_turns": 0}, ValueError, "1 or more"),
        ({"max_iterations": -1}, ValueError, "max_iterations"),
        ({"permissions": "all"}, ValueError, "read-only"),
        ({"permissions": "ask"}, ValueError, "on_approval"),
        ({"disable_tools": "bash"}, TypeError, "list"),
        ({"output": dict}, TypeError, "pydantic"),
        ({"tools": [lambda: 1]}, ValueError, "name="),
        ({"policies": ["absent.toml"]}, ValueError, "absent.toml"),
        ({"sandbox": sandbox.local(".", memory="much")}, ValueError, "512M"),
        ({"options": cavvy.CodexOptions()}, cavvy.OptionsMismatch, "BuiltinOptions"),
        ({"skills": ["."]}, cavvy.CapabilityUnsupported, "configuration"),
        ({"server": "http://127.0.0.1:1"}, ValueError, "https"),
        ({"token": "t"}, ValueError, "server="),
    ]:
        with pytest.raises(error, match=words):
            own_world.agent(**options)
    with pytest.raises(cavvy.SandboxError):
        sandbox.local(own_world.root / "absent")
    assert not own_world.state.exists()


def test_a_refusal_is_raised_by_the_call(world):
    model = world.model()
    options = world.options(disable_tools=["bash"])
    assert not cavvy.agent_capabilities(Harness.CODEX).tool_filtering
    assert "bash" in cavvy.agent_capabilities(Harness.BUILTIN).disable_tools
    for stream in [False, True]:
        with pytest.raises(cavvy.CapabilityUnsupported) as raised:
            cavvy.agent(Harness.CODEX, "go", stream=stream, **options)
        assert raised.value.reason == "CAPABILITY_UNSUPPORTED"
    with pytest.raises(cavvy.CapabilityUnsupported):
        cavvy.agent_session(Harness.CODEX, **options)
    del os.environ["OPENAI_API_KEY"]
    with pytest.raises(cavvy.InvalidRequest, match="OPENAI_API_KEY"):
        world.agent()
    assert model.requests() == []


def test_a_result_tells_all(world):
    (world.workdir / "old").write_text("same\n")
    command = "echo one > a; mv old new; touch $(printf 'b\\377'); echo made"
    model = world.model(shell(command), text("finished"))
    result = world.agent("make a", instructions="Be brief.", disable_tools=["grep"], timeout=90.5)

    assert (result.text, result.stop_reason, result.output) == ("finished", "done", None)
    assert [(change.path, change.kind, change.from_path) for change in result.files] == [
        ("a", "created", None),
        (os.fsdecode(b"b\xff"), "created", None),
        ("new", "renamed", "old"),
    ]
    assert "+one" in result.files[0].diff
    assert result.usage == cavvy.Usage(input_tokens=200, output_tokens=20, calls=2)
    assert result.cost == pytest.approx(2 * CALL_COST)
    user, asked, output, answer = result.messages
    assert user == {"role": "user", "content": "make a"}
    assert json.loads(asked["tool_calls"][0]["function"]["arguments"]) == {"command": command}
    assert output["tool_call_id"] == asked["tool_calls"][0]["id"]
    assert "made" in output["content"]
    assert answer == {"role": "assistant", "content": "finished"}
    request = model.requests()[0]
    assert request["headers"]["authorization"] == f"Bearer {KEY}"
    assert "grep" not in [tool["function"]["name"] for tool in request["body"]["tools"]]
    assert model.heard("Be brief.")
    assert world.describe(result.session_id)["state"] == "closed"


def test_a_stream_ends_with_one_done(world):
    thought = {"reasoning": {"text": "hmm", "sealed": "s"}}
    world.model({"items": [thought, {"shell": "echo one > a"}]}, text("finished"))
    stream = world.agent(stream=True)
    *events, done = stream
    names = ["Reasoning", "ToolCall", "ToolResult", "FileChange", "Text"]
    assert {type(event).__name__ for event in events} == set(names)
    assert "".join(event.delta for event in events if isinstance(event, cavvy.Text)) == "finished"
    assert done.result is stream.result
    assert (done.stop_reason, done.result.events) == ("done", events)
    assert list(stream) == []


def test_a_failed_turn_is_a_result(world):
    world.model({"error": {"status": 400, "message": "no such model"}})
    result = world.agent(output=Review)
    assert (result.stop_reason, result.output) == ("runtime_error", None)
    assert "no such model" in result.text
    world.model(held(text("late")))
    assert world.agent(timeout=0.2).stop_reason == "timeout"

    world.model(shell("true"), text("in time"))
    assert world.agent(max_turns=1).text == "in time"
    world.model(shell("true"), repeat=True)
    for limit, reason, calls in [
        ({"max_turns": 1}, "max_turns", 2),
        ({"max_iterations": 1}, "max_iterations", 1),
        ({"max_cost": CALL_COST / 2}, "budget", 1),
    ]:
        result = world.agent(**limit)
        assert (result.stop_reason, result.usage.calls) == (reason, calls)


def test_output_is_an_instance_of_the_model(world):
    world.model(text("no JSON"), text('{"score": 7}'), text('{"score": 13}'))
    assert world.agent(output=Review).output == Review(score=7)
    with pytest.raises(cavvy.OutputInvalid, match="unlucky") as raised:
        world.agent(output=Review)
    assert json.loads(raised.value.raw) == {"score": 13}
    assert raised.value.result.usage.calls == 1


def test_sandbox_options_reach_the_sandbox(world):
    extra = world.folder()
    (extra / "note").write_text("mounted")
    (world.workdir / "secret").write_text("hidden-words")
    os.environ.update(NAMED="named", UNNAMED="unnamed", LANG="C.UTF-8", RUSTUP_TOOLCHAIN="beta")
    line = f"cat secret {extra}/note; echo [$NAMED,$SET,$UNNAMED,$LANG,$RUSTUP_TOOLCHAIN]; touch a"
    model = world.model(shell(line), text("ok"))
    box = sandbox.local(
        world.workdir, mounts=[extra], hide=["secret"], env={"NAMED": None, "SET": "a=b"}
    )
    options = cavvy.BuiltinOptions(reasoning_effort="low", config={"max_output_tokens": 77})
    result = world.agent(sandbox=box, permissions="read-only", options=options, model="gpt-5.5")
    assert model.heard("mounted")
    assert model.heard("[named,a=b,,C.UTF-8,beta]")
    assert not model.heard("hidden-words")
    assert model.heard("Read-only file system")
    assert result.files == []
    body = model.requests()[0]["body"]
    assert body["reasoning_effort"] == "low"
    assert 77 in body.values()


def test_a_goal_and_a_check_keep_the_agent_going(world):
    world.model(
        call("save_task_list", tasks=[{"title": "touch it"}]),
        call("finish", status="done", summary="too soon", report={"score": 1}),
        shell("touch it"),
        call("finish", status="done", summary="touched", report={"score": 2}),
    )
    result = world.agent(goal=True, until="test -e it", output=Review, start_iterations=9)
    assert (result.text, result.iterations) == ("DONE: touched", 4)
    assert (result.output, result.report) == (Review(score=2), {"score": 2})
    assert [task.title for task in result.tasks] == ["touch it"]


def test_turns_run_side_by_side_in_threads_and_in_a_loop(world):
    model = world.model(held(text("ok")), repeat=True)

    async def streamed():
        return [event async for event in world.aagent(stream=True)][-1].result

    async def main():
        tasks = [asyncio.ensure_future(world.aagent()), asyncio.ensure_future(streamed())]
        await asyncio.to_thread(eventually, lambda: len(model.requests()) == 4)
        model.release()
        return [world.agent(), *await asyncio.gather(*tasks)]

    with ThreadPoolExecutor() as pool:
        threads = [pool.submit(world.agent) for _ in range(2)]
        results = asyncio.run(main()) + [thread.result() for thread in threads]
    assert [result.text for result in results] == ["ok"] * 5
    assert len({result.session_id for result in results}) == 5


def test_a_stream_that_is_cancelled_closed_or_dropped_ends_its_turn(world):
    world.model(held(text("never")), repeat=True)
    stream = world.agent(stream=True)
    stream.cancel()
    assert [event.stop_reason for event in stream] == ["cancelled"]
    with world.agent(stream=True):
        pass
    assert world.stop_reasons() == ["cancelled"]
    world.agent(stream=True)
    assert eventually(world.stop_reasons) == ["cancelled"]


@pytest.mark.parametrize("has_begun", [False, True])
def test_cancelling_the_task_cancels_the_turn(world, has_begun):
    model = world.model(held(text("never")))

    async def main():
        task = asyncio.ensure_future(world.aagent(name="to cancel"))
        await asyncio.sleep(0)
        if has_begun:
            await asyncio.to_thread(eventually, model.requests)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert cavvy.sessions(1)[0].workdir == str(world.workdir)
    assert eventually(world.stop_reasons) == ["cancelled"]


@pytest.mark.parametrize(
    "program",
    [
        "agent(Harness.BUILTIN, 'go', **options)",
        "import asyncio\nasyncio.run(aagent(Harness.BUILTIN, 'go', **options))",
        "import time\nturn = agent_session(Harness.BUILTIN, **options).stream('go')\n"
        "for _ in range(2400): time.sleep(0.05)",
    ],
    ids=["blocking", "async", "elsewhere"],
)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_ctrl_c_and_a_closed_terminal_cancel_the_turn(world, program, number):
    model = world.model(held(text("never")))
    handler = "import signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
    handler += "signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"
    process = world.python(handler + program)
    eventually(model.requests)
    process.send_signal(number)
    assert process.wait() == -number
    assert eventually(world.stop_reasons) == ["cancelled"]
    eventually(lambda: world.describe()["state"] == "closed")


def test_a_turn_under_nohup_outlives_its_terminal(world):
    model = world.model(held(text("late")))
    nohup = "import signal\nsignal.signal(signal.SIGHUP, signal.SIG_IGN)\n"
    process = world.python(nohup + "print(agent(Harness.BUILTIN, 'go', **options).text)")
    eventually(model.requests)
    process.send_signal(signal.SIGHUP)
    model.release()
    assert (process.stdout.read(), process.wait()) == ("late\n", 0)


def test_a_providers_variables_go_only_to_the_url_that_they_came_with(world):
    model = world.model({"items": [{"text": "Hello."}]}, repeat=True)
    os.environ.update(GOOGLE_API_KEY="the-gemini-key", GOOGLE_GEMINI_BASE_URL=model.url)
    world.agent(model="gemini/gemini-pro-latest")
    assert model.requests()[-1]["headers"]["authorization"] == "Bearer the-gemini-key"

    os.environ.update(ANTHROPIC_AUTH_TOKEN="the-token", ANTHROPIC_CUSTOM_HEADERS="x-team: tools")
    for options, expected in [
        ({}, ["Bearer the-token", "tools"]),
        ({"api_key": "own-key"}, ["Bearer own-key", "tools"]),
        ({"api_key": "own-key", "api_base": model.url}, ["Bearer own-key", None]),
    ]:
        world.agent(model="anthropic/claude-sonnet-4-5", **options)
        headers = model.requests()[-1]["headers"]
        assert [headers.get("authorization"), headers.get("x-team")] == expected

    del os.environ["ANTHROPIC_API_KEY"]
    with pytest.raises(cavvy.HarnessError, match="no API key"):
        world.agent(model="anthropic/claude-sonnet-4-5", api_base=model.url)


def test_the_users_own_files_come_only_when_asked_for(world, tmp_path, monkeypatch):
    (tmp_path / "dotfiles/skills/jam").mkdir(parents=True)
    (tmp_path / "claude").symlink_to(tmp_path / "dotfiles")
    for path, content in {
        "CLAUDE.md": "own-rule @../notes.md @.credentials.json @linked.md",
        "../notes.md": "imported-rule",
        ".credentials.json": "a-login",
        "settings.json": '{"env": {"KEY": "a-login"}, "theme": "dark", '
        '"permissions": {"allow": ["Bash(echo a-login)"], "ask": ["Edit"]}}',
        "skills/jam/SKILL.md": "---\ndescription: Makes jam.\n---\n",
    }.items():
        (tmp_path / "dotfiles" / path).write_text(content)
    for link in ["linked.md", "skills/jam/data"]:
        (tmp_path / "dotfiles" / link).symlink_to(tmp_path / "dotfiles/.credentials.json")
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / "claude"))
    sent = cavvy._user_config.collect().SerializeToString()
    assert b"a-login" not in sent
    assert b'"permissions.ask": ["Edit"]' in sent

    model = world.model(text("Hello."), repeat=True)
    world.agent()
    assert not model.heard("own-rule")
    world.agent(user_config=True)
    assert all(map(model.heard, ["own-rule", "imported-rule", "Makes jam."]))


def test_the_users_largest_files_make_room_for_pictures():
    config = cavvy._user_config.UserConfig(files=[{"content": b"x" * n} for n in [9, 1 << 20]])
    for pictures, sizes in [(2 << 20, [9, 1 << 20]), (3 << 20, [9, 0])]:
        cavvy._user_config.make_room(config, pictures)
        assert [len(file.content) for file in config.files] == sizes
