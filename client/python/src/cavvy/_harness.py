"""The harnesses, their own options, and the record from which a session is resumed."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from cavvy.errors import StateIncompatible
from cavvy.v1.sessions_pb2 import Handle

STATE_VERSION = 1


class Harness(Enum):
    """The harnesses that ship with cavvy. Wherever one is taken, so is any harness's name."""

    CODEX = "codex"
    OPENCODE = "opencode"
    CLAUDE_CODE = "claude_code"
    BUILTIN = "builtin"
    PI = "pi"
    GEMINI = "gemini"
    QWEN = "qwen"


def name_of(harness: object) -> str:
    """The daemon's name for a harness. Only the daemon knows whether it has one of that name."""
    if isinstance(harness, Harness):
        return "claude" if harness is Harness.CLAUDE_CODE else harness.value
    if isinstance(harness, str) and harness:
        return harness
    raise TypeError(
        f"harness must be a cavvy.Harness or a name from `cavvy harnesses`, not {harness!r}"
    )


@dataclass(frozen=True, kw_only=True)
class HarnessOptions:
    """A runtime's own options. `cavvy harnesses` lists the names that `config` takes.

    This class itself is for a harness that the daemon's configuration declares.
    """

    reasoning_effort: str | None = None
    web_search: bool = False
    config: Mapping[str, object] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict, repr=False)


class CodexOptions(HarnessOptions):
    """For `Harness.CODEX`."""


class ClaudeCodeOptions(HarnessOptions):
    """For `Harness.CLAUDE_CODE`."""


class BuiltinOptions(HarnessOptions):
    """For `Harness.BUILTIN`."""


@dataclass(frozen=True, kw_only=True)
class OpenCodeOptions(HarnessOptions):
    """For `Harness.OPENCODE`. Its only agent here is `build`."""

    agent: str = "build"


@dataclass(frozen=True, kw_only=True)
class PiOptions(HarnessOptions):
    """For `Harness.PI`. litellm's `thinking` cannot be set here."""

    thinking: str | None = None


class GeminiOptions(HarnessOptions):
    """For `Harness.GEMINI`."""


class QwenOptions(HarnessOptions):
    """For `Harness.QWEN`."""


OPTIONS: dict[str, type[HarnessOptions]] = {
    "codex": CodexOptions,
    "claude": ClaudeCodeOptions,
    "opencode": OpenCodeOptions,
    "builtin": BuiltinOptions,
    "pi": PiOptions,
    "gemini": GeminiOptions,
    "qwen": QwenOptions,
}


@dataclass(frozen=True)
class Capabilities:
    """What a harness can do."""

    structured_output: bool
    tool_approval: bool
    tool_filtering: bool
    history: bool
    custom_tools: bool
    skills: bool
    resume: bool
    permission_modes: frozenset[str]
    disable_tools: frozenset[str]
    provider_tools: frozenset[str]
    native_options: frozenset[str]


@dataclass(frozen=True)
class State:
    """What `agent_resume` needs. It holds no credentials, and serves any number of times."""

    harness: Harness | str
    native_session_id: str | None
    workdir: str
    model: str | None = None
    version: int = STATE_VERSION
    session_id: str | None = None

    def dumps(self) -> bytes:
        """One line of JSON, as `cavvy detach` prints it."""
        handle = handle_of(self)
        names = ["version", "harness", "session", "native_session_id", "workdir", "model"]
        return json.dumps({name: getattr(handle, name) for name in names}).encode()

    @classmethod
    def loads(cls, data: bytes | str) -> State:
        """Reads what `dumps` or `cavvy detach` wrote."""
        try:
            stored = json.loads(data)
            names = Handle.DESCRIPTOR.fields_by_name
            handle = Handle(**{name: stored.get(name) for name in names})
        except (ValueError, TypeError, AttributeError) as error:
            raise StateIncompatible(f"this is not a dumped State: {error}") from None
        return state_of(handle)


def handle_of(state: State) -> Handle:
    return Handle(
        version=state.version,
        harness=name_of(state.harness),
        session=state.session_id,
        native_session_id=state.native_session_id,
        workdir=state.workdir,
        model=state.model,
    )


def state_of(handle: Handle) -> State:
    if handle.version > STATE_VERSION:
        raise StateIncompatible(f"the state has version {handle.version}; upgrade cavvy")
    if not handle.harness:
        raise StateIncompatible("the state names no harness")
    members = (member for member in Harness if handle.harness in {member.value, name_of(member)})
    harness: Harness | str = next(members, None) or handle.harness
    native, model = handle.native_session_id or None, handle.model or None
    return State(harness, native, handle.workdir, model, session_id=handle.session or None)
