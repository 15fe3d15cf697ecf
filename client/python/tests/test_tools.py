"""Functions that the agent calls, and callbacks that steer it."""

import asyncio
import contextvars
import functools
import os
import threading
from typing import Annotated, Literal

import pydantic
import pytest

import cavvy
from cavvy import Harness, Policy, SubAgent, Tool
from world import Relay, call, eventually, held, shell, text

USER = contextvars.ContextVar("user")


class Point(pydantic.BaseModel):
    x: int


def add(a: int, b: int = 1) -> str:
    """Adds two numbers."""
    return f"the sum is {a + b}"


def outputs(result):
    found = [event for event in result.events if isinstance(event, cavvy.ToolResult)]
    return [(event.output, event.is_error) for event in found]


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    at (Point): Where to\n        look.\n    schema: Which kind.\n\nReturns:\n x",
        ":param Point at: Where to\n    look.\n:param schema: Which kind.\n:returns: It.",
        "Parameters\n----------\nat : Point\n    Where to\n    look.\nschema\n    Which kind.",
    ],
    ids=["google", "sphinx", "numpy"],
)
def test_the_schema_comes_from_hints_and_docstring(section):
    def find(
        at: "Point",
        /,
        schema: Literal["a", "b"] = "a",
        *,
        _most: Annotated[int, pydantic.Field(le=5, description="How many.")] = 1,
        password: str,
    ):
        pass

    find.__doc__ = f"Finds it.\n\nQuickly.\n\n{section}"
    tool = Tool(functools.partial(find, password="hunter2"))
    properties = tool.schema["properties"]
    assert (tool.name, tool.description) == ("find", "Finds it.\n\nQuickly.")
    assert {name: value["description"] for name, value in properties.items()} == {
        "at": "Where to look.",
        "schema": "Which kind.",
        "_most": "How many.",
    }
    assert (properties["schema"]["enum"], properties["_most"]["maximum"]) == (["a", "b"], 5)
    assert (tool.schema["required"], tool.schema["additionalProperties"]) == (["at"], False)


@pytest.mark.parametrize(
    ("harness", "runtime", "model", "native"),
    [
        (Harness.CODEX, "codex", "openai/gpt-5.5", {"name": "add", "namespace": "mcp__host"}),
        (Harness.OPENCODE, "opencode", "openai/gpt-5.5", {"name": "host_add"}),
        (Harness.CLAUDE_CODE, "claude", "anthropic/claude-sonnet-4-5", {"name": "mcp__host__add"}),
    ],
    ids=["codex", "opencode", "claude"],
)
def test_a_function_is_a_tool_on_every_runtime(world, harness, runtime, model, native):
    world.install(runtime)
    served = world.model({"items": [{"call": {**native, "input": {"a": 40, "b": 2}}}]}, text("ok"))
    asked = []
    options = world.options(model=model, tools=[add], permissions="ask")
    result = cavvy.agent(harness, "add", on_approval=lambda ask: not asked.append(ask), **options)
    assert (result.stop_reason, result.text) == ("done", "ok")
    assert served.heard("the sum is 42")
    assert served.heard("Adds two numbers.")
    [made] = [event for event in result.events if isinstance(event, cavvy.ToolCall)]
    assert (made.name, made.input, made.builtin) == ("add", {"a": 40, "b": 2}, False)
    assert [(ask.tool, ask.input) for ask in asked] == [("add", made.input)]


def test_whatever_a_function_does_becomes_a_reply(world):
    stopped = threading.Event()

    def move(point: Point, /):
        return {"to": Point(x=point.x + 1), "by": USER.get()}

    async def who():
        return USER.get()

    def fail():
        raise KeyError("lost")

    async def leave():
        raise SystemExit(3)

    def flood():
        return "x" * (1 << 20) + "x"

    async def slow():
        try:
            await asyncio.sleep(600)
        finally:
            stopped.set()

    names = ["who", "fail", "leave", "flood", "slow", "who"]
    world.model(call("move", point={"x": 1}), *map(call, names), text("ok"))
    USER.set("ada")
    result = world.agent(tools=[move, who, fail, leave, flood, Tool(slow, timeout=2)])
    moved, known, failed, left, flooded, late, again = outputs(result)
    assert moved == ('{"to":{"x":2},"by":"ada"}', False)
    assert known == again == ("ada", False)
    for (output, is_error), words in [(failed, "lost"), (left, "exited"), (flooded, "1 MiB")]:
        assert is_error
        assert words in output
    assert late[1]
    eventually(stopped.is_set)


def test_coroutines_run_in_the_callers_loop_unless_that_is_blocked(world):
    loops = []

    async def where():
        loops.append(asyncio.get_running_loop())

    async def nested():
        return world.agent(tools=[where]).text

    async def main():
        world.model(call("where"), text("ok"), repeat=True)
        await world.aagent(tools=[where])
        world.agent(tools=[where])
        assert [loop is asyncio.get_running_loop() for loop in loops] == [True, False]

    asyncio.run(main())
    world.model(call("nested"), call("where"), text("inner"), text("outer"))
    assert outputs(world.agent(tools=[nested])) == [("inner", False)]


def test_a_sub_agent_has_functions_of_its_own(world):
    model = world.model(
        call("delegate", agent="helper", task="add up"),
        call("add", a=1),
        text("helped"),
        call("add", a=1),
        text("ok"),
    )
    own = Tool(lambda a: "the helper's sum", name="add")
    helper = SubAgent("helper", "Adds.", tools=[own], instructions="You help.")
    result = world.agent(tools=[add], agents=[helper])
    assert "the helper's sum" in str(model.requests()[2]["body"])
    assert outputs(result) == [("helped", False), ("the sum is 2", False)]
    assert "sub_agent" in [notice.code for notice in result.notices]


def test_a_continuation_sends_the_agent_back(world):
    async def again(answer):
        return "try harder" if answer == "first" else None

    model = world.model(text("first"), text("second"), text("third"))
    result = world.agent(continuation=again)
    assert (result.text, model.heard("try harder")) == ("second", True)
    said = [message["content"] for message in result.messages]
    assert said == ["go", "first", "try harder", "second"]
    result = world.agent(continuation=lambda answer: 1 / 0)
    assert (result.stop_reason, "ZeroDivisionError" in result.text) == ("runtime_error", True)


def test_a_broken_connection_repeats_no_event_and_no_call(world):
    relay, calls = Relay(world), []

    def cut(number: int):
        calls.append(number)
        relay.cut()
        return f"cut {number}"

    world.model(call("cut", number=1), call("cut", number=2), text("ok"))
    *events, done = world.agent(tools=[cut], socket=relay.path, stream=True)
    assert calls == [1, 2]
    assert outputs(done.result) == [("cut 1", False), ("cut 2", False)]
    assert "".join(event.delta for event in events if isinstance(event, cavvy.Text)) == "ok"


def test_a_repeated_request_runs_and_asks_nothing(world):
    calls = []
    model = world.model(call("count"), text("ok"))
    options = {
        "tools": [Tool(lambda: calls.append("tool"), name="count")],
        "continuation": lambda answer: calls.append("continuation"),
        "on_approval": lambda ask: not calls.append("ask"),
        "permissions": "ask",
        "idempotency_key": str(world.workdir),
    }
    first, second = world.agent(**options), world.agent(**options)
    assert (second.session_id, second.text) == (first.session_id, "ok")
    assert (calls, len(model.requests())) == (["ask", "tool", "continuation"], 2)


def test_on_approval_decides(world, caplog):
    asked = []

    async def decide(ask):
        asked.append(ask.input)
        return "always" if ask.input["command"] == "touch a" else False

    world.model(shell("touch a"), shell("touch a"), shell("mkdir b"), shell("touch c"))
    assert world.agent(permissions="ask", on_approval=decide).stop_reason == "denied"
    assert asked == [{"command": "touch a"}, {"command": "mkdir b"}]
    assert world.agent(permissions="edit", on_approval=lambda ask: 1 / 0).stop_reason == "denied"
    assert "ZeroDivisionError" in caplog.text
    assert os.listdir(world.workdir) == ["a"]


def test_an_ask_has_a_diff_and_a_reason_reaches_the_model(world):
    diffs = []

    def decide(ask):
        diffs.append(ask.diff)
        ask.deny("call it b")

    world.model({"items": [{"write": {"path": "a", "content": "new\n"}}]}, text("ok"))
    result = world.agent(permissions="ask", on_approval=decide)
    assert (result.stop_reason, os.listdir(world.workdir)) == ("done", [])
    assert [diff.splitlines()[-1] for diff in diffs] == ["+new"]
    assert "call it b" in result.messages[2]["content"]


def test_an_ask_that_nobody_answers_is_refused(world):
    world.model(shell("touch a"), shell("touch b"), shell("touch c"))
    asks = []
    for event in (stream := world.agent(permissions="ask", stream=True)):
        if isinstance(event, cavvy.Approval):
            asks.append(event)
            if event.preview == "touch a":
                event.allow()
    assert stream.result.stop_reason == "denied"
    assert [asyncio.run(ask.wait())[0] for ask in asks] == [True, False]
    assert world.agent(permissions="edit").stop_reason == "denied"
    assert os.listdir(world.workdir) == ["a"]


@pytest.mark.parametrize("is_async", [False, True])
def test_only_true_and_always_approve(world, is_async):
    def run(decision):
        async def later(ask):
            return decision

        if is_async:
            return asyncio.run(world.aagent(permissions="ask", on_approval=later))
        return world.agent(permissions="ask", on_approval=lambda ask: decision)

    # A coroutine function that is returned without being called is an ordinary slip too.
    for decision in ["deny", "no", "yes", 1, (False, "why"), asyncio.sleep, False, None]:
        world.model(shell("touch made"))
        assert (run(decision).stop_reason, os.listdir(world.workdir)) == ("denied", []), decision
    for decision in [True, "always"]:
        world.model(shell("touch made"), text("ok"))
        assert run(decision).stop_reason == "done"
        (world.workdir / "made").unlink()


def test_an_answer_that_comes_too_late_raises(world):
    world.model(shell("touch a"), shell("touch b"))
    stream = world.agent(permissions="ask", on_ask="wait", stream=True)
    asks = (event for event in stream if isinstance(event, cavvy.Approval))
    for first, late in [("aallow", "deny"), ("adeny", "allow")]:
        own = next(asks)
        [other] = cavvy.approvals(stream.session_id)
        asyncio.run(getattr(own, first)())
        for ask in [own, other]:
            with pytest.raises(cavvy.HarnessError) as raised:
                getattr(ask, late)()
            assert raised.value.reason == "NOT_PENDING"
        assert not other.answered
    assert (list(stream)[-1].stop_reason, os.listdir(world.workdir)) == ("denied", ["a"])


@pytest.mark.parametrize(
    ("error", "failed"), [(None, False), ("", False), (False, False), ("no disk", True)]
)
def test_a_result_fails_only_if_its_error_says_something(world, error, failed):
    world.model(call("check"), text("ok"))
    check = Tool(lambda: {"status": "passed", "error": error}, name="check")
    assert [is_error for _, is_error in outputs(world.agent(tools=[check]))] == [failed]


def test_policies_deny_and_another_client_answers(world):
    file = world.folder() / "policy.toml"
    file.write_text('[[policy]]\nname = "careful"\non = ["tool_call:bash"]\naction = "ask"\n')
    reason = 'No "rm",\n\\ please \x7f \U0001f600'
    rule = Policy("no_rm", on="tool_call:bash", runs=["rm"], action="deny", reason="No rm.")
    odd = Policy("odd", on="input", matches="^never$", action="deny", reason=reason)
    model = world.model(shell("rm -f a"), shell("touch a"), text("ok"))
    stream = world.agent(policies=[rule, odd, file], on_ask="wait", stream=True)
    [ask] = eventually(lambda: cavvy.approvals(stream.session_id))
    assert (ask.policy, ask.phase, ask.input) == ("careful", "tool_call", {"command": "touch a"})
    ask.allow()
    assert list(stream)[-1].result.files[0].path == "a"
    assert model.heard("No rm.")
    with pytest.raises(cavvy.InvalidRequest, match="matchs"):
        world.agent(policies=[Policy("p", on="input", action="deny", matchs="x")])


def test_restrictions_add_up_and_the_users_deny_rules_are_sent(world):
    file, own = world.folder() / "policy.toml", world.folder()
    rule = (
        '[[policy]]\nname = "p"\non = ["tool_call:bash"]\naction = "deny"\nruns = ["touch", "{}"]'
    )
    file.write_text(rule.format("a"))
    cavvy.sessions()  # The daemon starts without the variable.
    os.environ["CLAUDE_CONFIG_DIR"] = str(own)
    (own / "settings.json").write_text('{"permissions": {"deny": ["Bash(touch d)"]}}')
    world.model(text("ok"), *(shell(f"touch {name}") for name in "abcd"), text("ok"))
    other = Policy("other", on="tool_call:bash", runs=["touch", "b"], action="deny")
    with world.session(policies=[file, other]) as session:
        session.run("begin")
    file.write_text(rule.format("c"))
    again = [os.path.relpath(file)]
    with cavvy.agent_resume(session.detach(), policies=again, **world.options()) as session:
        session.run("go on")
    assert os.listdir(world.workdir) == ["a"]
    (own / "settings.json").write_text('{"permissions": {"deny": "Bash"}}')
    with pytest.raises(cavvy.InvalidRequest, match="correct the file"):
        world.agent()


def test_say_reaches_the_running_turn(world):
    model = world.model(held(shell("true")), text("ok"))
    stream = world.agent(stream=True)
    eventually(model.requests)
    stream.say("use tabs")
    asyncio.run(cavvy.asay(stream.session_id, "and be quick"))
    model.release()
    assert list(stream)[-1].stop_reason == "done"
    assert model.heard("use tabs")
    assert model.heard("and be quick")
    with pytest.raises(cavvy.HarnessError) as raised:
        stream.say("too late")
    assert raised.value.reason == "NO_RUNNING_TURN"
