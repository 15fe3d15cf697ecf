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
    """Which agent runs."""

    CODEX = "codex"
    OPENCODE = "opencode"
    CLAUDE_CODE = "claude_code"
    BUILTIN = "builtin"


def name_of(harness: object) -> str:
    """The daemon's name for a harness. Anything but a member is refused."""
    if isinstance(harness, Harness):
        return "claude" if harness is Harness.CLAUDE_CODE else harness.value
    meant = _named(harness)
    members = ", ".join(f"Harness.{member.name}" for member in Harness)
    advice = f"did you mean Harness.{meant.name}?" if meant else f"use one of {members}"
    raise TypeError(f"harness must be a member of cavvy.Harness, not {harness!r}; {advice}")


def _named(text: object) -> Harness | None:
    letters = "".join(filter(str.isalpha, text.lower())) if isinstance(text, str) else ""
    names = {member.value.replace("_", ""): member for member in Harness}
    return {**names, "claude": Harness.CLAUDE_CODE}.get(letters)


@dataclass(frozen=True, kw_only=True)
class HarnessOptions:
    """A runtime's own options. `cavvy harnesses` lists the names that `config` takes."""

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


OPTIONS: dict[str, type[HarnessOptions]] = {
    "codex": CodexOptions,
    "claude": ClaudeCodeOptions,
    "opencode": OpenCodeOptions,
    "builtin": BuiltinOptions,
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

    harness: Harness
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
    harness = _named(handle.harness)
    if harness is None:
        raise StateIncompatible(f"the state has the unknown harness {handle.harness!r}")
    native, model = handle.native_session_id or None, handle.model or None
    return State(harness, native, handle.workdir, model, session_id=handle.session or None)
