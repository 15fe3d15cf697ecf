"""The keywords of a run, and how they become the daemon's settings."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from pydantic import BaseModel
from typing_extensions import Unpack

from cavvy import _uploads
from cavvy._connection import StrPath, Where, refuse_unknown
from cavvy._deny_rules import deny_rules
from cavvy._environment import CallerBuilder
from cavvy._events import Approval
from cavvy._harness import OPTIONS, Harness, HarnessOptions, OpenCodeOptions, PiOptions, name_of
from cavvy._policy import Policy, file_of
from cavvy._tools import Tool
from cavvy.errors import CapabilityUnsupported, InvalidRequest, OptionsMismatch
from cavvy.sandbox import Sandbox, SandboxOptions
from cavvy.v1 import events_pb2, policies_pb2, sessions_pb2
from cavvy.v1.sessions_pb2 import SessionOptions

PermissionMode = Literal["read-only", "ask", "edit", "full"]
OnAsk = Literal["wait", "deny"]
Decision = bool | Literal["always"] | None
ApprovalHandler = Callable[[Approval], Decision | Awaitable[Decision]]
Continuation = Callable[[str], str | Awaitable[str | None] | None]
# Each tool by the path of its sub-agent, which is empty for the session's own, and its name.
Tools = dict[tuple[str, str], Tool]

# The longest timeout in seconds, which is the daemon's hundred years.
TIMEOUT_LIMIT = 100 * 365 * 86400

_CHOICES: dict[str, Mapping[str, int]] = {
    "permissions": {
        "read-only": events_pb2.PERMISSIONS_READ_ONLY,
        "ask": events_pb2.PERMISSIONS_ASK,
        "edit": events_pb2.PERMISSIONS_EDIT,
        "full": events_pb2.PERMISSIONS_FULL,
    },
    "git": {"read-only": sessions_pb2.GIT_ACCESS_READ_ONLY, "write": sessions_pb2.GIT_ACCESS_WRITE},
    "on_ask": {"wait": policies_pb2.ON_ASK_WAIT, "deny": policies_pb2.ON_ASK_DENY},
}
# Whose `api_key` it is if no model is named. For other harnesses only the daemon knows.
_DEFAULT_PROVIDERS = {
    "claude": "anthropic",
    **dict.fromkeys(["codex", "opencode", "builtin"], "openai"),
}
_UNSUPPORTED = {
    "skills": "name them under [skills] in the daemon's configuration",
    "metadata": "set `headers` for the provider in the daemon's configuration",
    "install": "run `cavvy install HARNESS` once",
}


class Settings(TypedDict, total=False):
    """What any agent takes. What is left out keeps the session's value, or else the default."""

    model: str | None
    """PROVIDER/NAME."""
    permissions: PermissionMode | None
    timeout: float | None
    """Seconds for one turn, without its waits in a queue and for approvals."""
    instructions: str | None
    user_config: bool
    """The agent gets this user's own instructions, skills and preferences."""
    tools: Sequence[Callable[..., object] | Tool]
    agents: Sequence[SubAgent]
    disable_tools: Sequence[str]
    provider_tools: Sequence[str]
    policies: Sequence[Policy | StrPath]
    options: HarnessOptions | None
    max_turns: int | None
    """Rounds of tool calls after which the model has one more call, to answer with."""
    max_iterations: int | None
    """Model calls in one turn."""
    max_cost: float | None
    max_session_cost: float | None
    until: str | None
    """A shell line. While it fails in the sandbox, the agent is sent back to work."""
    goal: bool
    """The turn goes on until the agent calls `finish`."""
    repeat_guard: bool
    failure_guard: bool
    start_iterations: int
    iterations_per_task: int
    max_prose: int
    max_repeats: int
    max_failures: int


class Options(Settings, Where, total=False):
    """The keywords of `agent`, `agent_session` and `agent_resume`."""

    api_key: str | None
    api_base: str | None
    on_approval: ApprovalHandler | None
    """Returns true to allow, or `"always"`. Anything false, or an exception, refuses."""
    on_ask: OnAsk | None
    """`wait` leaves asks to other clients. Otherwise one that nobody here answers is refused."""
    continuation: Continuation | None
    """Gets each final answer, and returns the next user message, or None to end the turn."""
    runner: str | None
    """On a hub, the runner for a new session."""
    labels: Mapping[str, str] | None
    """On a hub, the labels that the runner of a new session must have."""
    name: str | None
    meta: Mapping[str, str] | None
    """Tags for `sessions`, `events` and notifications. They add to the session's by name."""
    profiles: Sequence[str]
    reset: Sequence[str]
    """Names of stored settings to drop."""
    idempotency_key: str | None
    """A repeat with the same key gets the same turn, or the same session, and runs nothing."""
    skills: Sequence[StrPath]
    metadata: Mapping[str, object] | None
    install: bool


class SubAgentOptions(Settings, SandboxOptions, total=False):
    """The keywords of `SubAgent`."""


class SubAgent:
    """An agent that another can hand a task to. It never has more rights than its parent."""

    def __init__(
        self,
        name: str,
        description: str,
        *,
        harness: Harness | str | None = None,
        **options: Unpack[SubAgentOptions],
    ) -> None:
        refuse_unknown(options, SubAgentOptions)
        self.name, self.description, self.harness, self.options = (
            name,
            description,
            harness,
            options,
        )


class CheckedOptions:
    """A call's keywords, checked and split into settings, tools, keys and the daemon's address."""

    def __init__(
        self,
        harness: Harness | str,
        sandbox: Sandbox | None,
        output: type[Any] | None,
        options: Options,
        stored_model: str | None = None,
    ) -> None:
        name = name_of(harness)
        refuse_unknown(options, Options)
        if not isinstance(sandbox, Sandbox):
            raise TypeError(f"sandbox= must be such as sandbox.local(path), not {sandbox!r}")
        given: dict[str, Any] = {**sandbox.options, **options}
        for key, remedy in _UNSUPPORTED.items():
            if given.get(key):
                raise CapabilityUnsupported(f"{key}= is not supported; {remedy}")
        for key in ["on_approval", "continuation"]:
            if given.get(key) is not None and not callable(given[key]):
                raise TypeError(f"{key}= must be a function, not {given[key]!r}")
        self.options, self.output = options, output
        self.uploaded_folder = sandbox.workdir if sandbox.uploaded else None
        self.where: Where = {key: given[key] for key in Where.__annotations__ if key in given}  # type: ignore[assignment]
        self.tools: Tools = {}
        self.settings = _settings(given, name, "", self.tools)
        self.settings.harness, self.settings.workdir = name, sandbox.workdir
        self.settings.repo = sandbox.repo
        self.settings.deny_rules.extend(deny_rules(self.uploaded_folder))
        if output is not None:
            if not (isinstance(output, type) and issubclass(output, BaseModel)):
                raise TypeError(f"output= must be a pydantic model, not {output!r}")
            self.settings.output_schema = json.dumps(output.model_json_schema())
        model = self.settings.model or stored_model or ""
        provider = model.partition("/")[0] or _DEFAULT_PROVIDERS.get(name, "")
        key, base = options.get("api_key") or "", options.get("api_base") or ""
        if (key or base) and not provider:
            raise InvalidRequest(f"with {name}, api_key= and api_base= need model=PROVIDER/NAME")
        self.keys = CallerBuilder(self.settings, provider, key.strip(), base.strip())

    def of_session(self, source: str = "") -> SessionOptions:
        """The settings, after the upload if there is to be one. `source` is a session to fork."""
        if self.uploaded_folder and not self.settings.upload:
            _uploads.upload(self.settings, source, self.where)
        return self.settings

    def of_turn(self, *, streamed: bool) -> SessionOptions:
        """The settings that depend on how one turn is read."""
        attended = streamed or self.options.get("on_approval") is not None
        return SessionOptions(
            on_ask=on_ask(self.options.get("on_ask"), attended=attended),
            continuation=self.options.get("continuation") is not None,
        )


def on_ask(chosen: OnAsk | None, *, attended: bool) -> Any:
    """What happens when a policy asks. By default the turn waits only if somebody can answer."""
    return _choice("on_ask", chosen or ("wait" if attended else "deny"))


def listed(key: str, value: Any) -> list[Any]:
    if isinstance(value, str | bytes | os.PathLike) or callable(value):
        raise TypeError(f"{key}= must be a list; put {value!r} in brackets")
    return list(value)


def settings_of(given: Mapping[str, Any]) -> SessionOptions:
    """The settings that keywords give, for a call that has no agent."""
    return _settings(given, "", "", {})


def _settings(given: Mapping[str, Any], harness: str, path: str, tools: Tools) -> SessionOptions:
    settings = SessionOptions()
    for key, value in given.items():
        if value is not None:
            _set(settings, key, value)
    if given.get("max_turns") is not None:
        if given["max_turns"] < 1 or given.get("max_iterations") is not None:
            raise InvalidRequest("max_turns must be 1 or more, and excludes max_iterations")
        _set(settings, "max_iterations", given["max_turns"] + 1)
    if given.get("options") is not None:
        _add_native(settings, given["options"], harness)
    for entry in listed("tools", given.get("tools") or ()):
        tool = entry if isinstance(entry, Tool) else Tool(entry)
        if (path, tool.name) in tools:
            raise InvalidRequest(f"two tools are called {tool.name}; use Tool(function, name=...)")
        tools[path, tool.name] = tool
        settings.tools.append(tool._declaration())
        if tool.timeout is not None:
            settings.tools[-1].timeout.FromNanoseconds(_nanoseconds(tool.timeout))
    for agent in listed("agents", given.get("agents") or ()):
        if not isinstance(agent, SubAgent):
            raise TypeError(f"agents= takes SubAgent objects, not {agent!r}")
        own = "" if agent.harness is None else name_of(agent.harness)
        below = f"{path}/{agent.name}" if path else agent.name
        options = _settings(agent.options, own or harness, below, tools)
        options.harness = own
        settings.agents.add(name=agent.name, description=agent.description, options=options)
    return settings


def _set(settings: SessionOptions, key: str, value: Any) -> None:
    """Sets the field that has a keyword's name, if there is one that needs no other keyword."""
    if key in {"tools", "agents", "continuation"}:
        return
    if key in _CHOICES:
        value = _choice(key, value)
    elif key == "labels":
        key = "runner_labels"
    elif key == "model":
        value = with_provider(value)
    elif key == "memory" and isinstance(value, str):
        value = _bytes(value)
    elif key == "timeout":
        value = dict(zip(["seconds", "nanos"], divmod(_nanoseconds(value), 10**9), strict=True))
    elif key == "env" and isinstance(value, Mapping):
        value = _variables(value)
    elif key == "secrets":
        value = _secrets(value)
    elif key == "policies":
        value = [file_of(policy) for policy in listed(key, value)]
    elif key in {"mounts", "forward_in", "forward_out"}:
        value = [str(entry) for entry in listed(key, value)]
    elif key in settings.supervision.DESCRIPTOR.fields_by_name:
        key, value = "supervision", {key: value}
    elif key not in settings.DESCRIPTOR.fields_by_name:
        return
    elif hasattr(getattr(settings, key), "extend"):
        value = listed(key, value)
    try:
        settings.MergeFrom(SessionOptions(**{key: value}))
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else InvalidRequest
        raise kind(f"cannot use that value of {key}=: {error}") from None


def _add_native(settings: SessionOptions, options: HarnessOptions, harness: str) -> None:
    wanted = OPTIONS.get(harness, HarnessOptions)
    is_foreign = harness not in OPTIONS and isinstance(options, tuple(OPTIONS.values()))
    if is_foreign or not isinstance(options, wanted):
        raise OptionsMismatch(f"{harness} takes {wanted.__name__}, not {type(options).__name__}")
    if isinstance(options, PiOptions) and options.thinking is not None:
        raise CapabilityUnsupported("pi's level of thinking cannot be set; leave thinking= out")
    if isinstance(options, OpenCodeOptions) and options.agent != "build":
        raise CapabilityUnsupported("opencode runs as `build`; try permissions='read-only'")
    for name, value in {"reasoning_effort": options.reasoning_effort, **options.config}.items():
        if value is not None:
            settings.native_options[name] = value if isinstance(value, str) else json.dumps(value)
    if options.web_search and "web_search" not in settings.provider_tools:
        settings.provider_tools.append("web_search")
    settings.env.extend(_variables(options.env))


def _choice(key: str, value: object) -> int:
    if not isinstance(value, str) or value not in _CHOICES[key]:
        raise InvalidRequest(f"{key} must be one of {', '.join(_CHOICES[key])}, not {value!r}")
    return _CHOICES[key][value]


def _secrets(value: Any) -> list[str]:
    """The daemon would take a value before the `@` for a name, and quote it."""
    if isinstance(value, Mapping | str):
        raise InvalidRequest("secrets= takes a list of NAME@HOST; put the values in os.environ")
    entries = [str(entry) for entry in listed("secrets", value)]
    names = {entry.partition("@")[0] for entry in entries}
    if any(name and name not in os.environ and name in os.environ.values() for name in names):
        raise InvalidRequest("secrets= takes a variable's name before the `@`, and not its value")
    return entries


def _variables(variables: Mapping[str, str | None]) -> list[str]:
    if any("=" in name for name in variables):
        raise InvalidRequest("the name of a variable cannot hold `=`")
    return [name if value is None else f"{name}={value}" for name, value in variables.items()]


def with_provider(model: str) -> str:
    """litellm lets the best-known models go without their provider's name."""
    if re.fullmatch(r"claude-[^/]*", model):
        return f"anthropic/{model}"
    return f"openai/{model}" if re.fullmatch(r"(gpt-|codex-|o\d)[^/]*", model) else model


def _nanoseconds(seconds: float) -> int:
    if not isinstance(seconds, int | float):
        raise TypeError(f"timeout must be a number of seconds, not {seconds!r}")
    if not 0 < seconds <= TIMEOUT_LIMIT:
        raise InvalidRequest(f"timeout must be more than 0 and at most 100 years, not {seconds}")
    return math.ceil(seconds * 1e9)


def _bytes(size: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])i?)?b?", size.strip().lower())
    if not found:
        raise InvalidRequest(f"{size!r} is not a size such as 512M or 2G")
    return int(float(found[1]) * (1 << 10 * " kmgt".index(found[2] or " ")))
