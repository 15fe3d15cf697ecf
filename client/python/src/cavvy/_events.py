"""What a turn reports, and how that is read from the daemon's messages."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Any, Generic, Literal

from pydantic import BaseModel
from typing_extensions import TypeVar

from cavvy._connection import Connection
from cavvy._threads import awaitable, promise, run_before_exit
from cavvy.errors import HarnessError
from cavvy.v1 import events_pb2, policies_pb2

Output_co = TypeVar("Output_co", bound=BaseModel | None, default=Any, covariant=True)
StopReason = Literal[
    "done",
    "blocked",
    "denied",
    "max_turns",
    "max_iterations",
    "budget",
    "timeout",
    "cancelled",
    "interrupted",
    "runtime_error",
]


@dataclass(frozen=True)
class Text:
    """A piece of the agent's reply."""

    delta: str


@dataclass(frozen=True)
class Reasoning:
    """A piece of the agent's reasoning."""

    delta: str


@dataclass(frozen=True)
class ToolCall:
    """`name` is the same on every harness. `builtin` is false for one of your functions."""

    id: str
    name: str
    native_name: str
    input: Mapping[str, Any]
    builtin: bool = True


@dataclass(frozen=True)
class ToolResult:
    """The end of the call with this `id`."""

    id: str
    output: str
    is_error: bool = False
    truncated: bool = False


@dataclass(frozen=True)
class FileChange:
    """A change to a file or a link, by its path from the workdir."""

    path: str
    kind: Literal["created", "modified", "deleted", "renamed"]
    diff: str | None = None
    diff_omitted: str | None = None
    """Why there is no diff: `binary`, `too_large`, `unreadable` or `limit`."""
    from_path: str | None = None
    """The earlier path of a renamed file."""
    mode: int = field(default=0, compare=False)
    size: int = field(default=0, compare=False)
    cursor: str = field(default="", compare=False, repr=False)
    """Only from a watch: the place just after this change, for `since=`."""
    more: bool = field(default=False, compare=False, repr=False)
    """Only from a watch: whether further changes of the same batch follow at once."""


@dataclass(frozen=True)
class Compaction:
    """The runtime summarised the conversation. The daemon does not report the sizes."""

    tokens_before: int | None = None
    tokens_after: int | None = None


@dataclass(frozen=True)
class Notice:
    """A remark from the daemon, such as a `retry`, or `network` for a refused host."""

    code: str
    message: str
    cursor: str = field(default="", compare=False, repr=False)
    """Only from a watch: the place just after this notice, for `since=`."""


@dataclass(frozen=True)
class Approval:
    """A question that holds the turn up. The first answer wins, from any thread or client."""

    tool: str
    """Empty unless the phase is `tool_call` or `tool_result`."""
    input: Mapping[str, Any]
    """The arguments, in the phase `tool_call`."""
    id: str = ""
    session_id: str = ""
    phase: str = "tool_call"
    policy: str = ""
    reason: str = ""
    preview: str = ""
    """What is being held, whole and not escaped."""
    always: str = ""
    """What `allow(always=True)` covers. If it is empty, that allows only this once."""
    agent: str = ""
    """The sub-agent that it comes from."""
    diff: str = ""
    """For an edit, a unified diff to show in place of `preview`. It is not escaped."""
    _decision: Future[tuple[bool, str]] = field(default_factory=promise, compare=False, repr=False)
    _send: Callable[[policies_pb2.Verdict, str], None] | None = field(
        default=None, compare=False, repr=False
    )
    _reason: list[str] = field(default_factory=list, compare=False, repr=False)
    _answering: threading.Lock = field(default_factory=threading.Lock, compare=False, repr=False)

    def allow(self, *, always: bool = False) -> None:
        """Lets it through. Raises a `HarnessError` unless the daemon takes the answer."""
        lasting = always is True and self.always
        verdict = policies_pb2.VERDICT_APPROVED_ALWAYS if lasting else policies_pb2.VERDICT_APPROVED
        self._claim()
        self._answer(verdict, "")

    def deny(self, reason: str = "") -> None:
        """Refuses it, and raises as `allow` does. The model reads any reason, and goes on."""
        self._claim()
        self._answer(policies_pb2.VERDICT_REFUSED, reason, for_model=reason)

    async def aallow(self, *, always: bool = False) -> None:
        """As `allow`, without blocking the event loop."""
        await awaitable(self.allow)(always=always)

    async def adeny(self, reason: str = "") -> None:
        """As `deny`, without blocking the event loop."""
        await awaitable(self.deny)(reason)

    def _claim(self) -> None:
        if self.answered or not self._answering.acquire(blocking=False):
            message = f"the approval {self.id} has been answered already, or has expired"
            raise HarnessError(message, reason="NOT_PENDING")

    def _answer(self, verdict: policies_pb2.Verdict, reason: str, for_model: str = "") -> None:
        # The turn's stream may tell of the answer before the call returns.
        self._reason[:] = [reason]
        try:
            if self._send:
                self._send(verdict, for_model)
        except BaseException:
            self._reason.clear()
            self._answering.release()
            raise
        settle(self, verdict != policies_pb2.VERDICT_REFUSED, reason)

    @property
    def answered(self) -> bool:
        return self._decision.done()

    async def wait(self) -> tuple[bool, str]:
        """Whether it was allowed, and if not, why."""
        return await asyncio.wrap_future(self._decision)


@dataclass(frozen=True)
class Usage:
    """Tokens and model calls, counted outside the sandbox."""

    input_tokens: int = 0
    output_tokens: int = 0
    calls: int = 0
    cached_input_tokens: int = 0
    cache_write_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens


@dataclass(frozen=True)
class Task:
    """An entry of the agent's task list, in goal mode."""

    title: str
    done: bool
    note: str


@dataclass(frozen=True)
class FolderCount:
    """How many files a turn changed in a folder whose files are not listed."""

    path: str
    created: int
    modified: int
    deleted: int


@dataclass(frozen=True)
class Result(Generic[Output_co]):
    """How a turn ended."""

    text: str
    """The agent's answer if the turn is `done`, and otherwise the cause."""
    output: Output_co | None
    """An instance of the model given as `output=`, if the turn is `done`."""
    files: list[FileChange]
    """The turn's net changes, sorted by path."""
    events: list[Event] = field(repr=False)
    usage: Usage
    cost: float | None
    """In US dollars. None if a price is unknown. See `cost_estimated`."""
    stop_reason: StopReason
    session_id: str
    turn: int = 0
    messages: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """What was said in the turn, in the form of OpenAI's chat messages."""
    notices: list[Notice] = field(default_factory=list)
    session_cost: float | None = None
    iterations: int = 0
    tasks: list[Task] = field(default_factory=list)
    report: dict[str, Any] | None = None
    """What the agent gave to `finish`, in goal mode."""
    unrestorable: list[str] = field(default_factory=list)
    """The changed files that `undo` cannot put back."""
    overlapped: bool = False
    """Whether `files` may hold someone else's changes too."""
    outside: list[str] = field(default_factory=list)
    """The paths that someone else changed during the turn."""
    folders: list[FolderCount] = field(default_factory=list)
    """The ignored and generated folders in which the turn changed files."""
    skipped: list[str] = field(default_factory=list)
    """The folders whose files are not listed. After an upload's apply, what stays on the runner."""
    cost_estimated: bool = False
    """Whether `cost` includes an estimate, for a call whose usage the provider did not report."""
    session_cost_estimated: bool = False


@dataclass(frozen=True)
class Done(Generic[Output_co]):
    """The last event of every turn."""

    result: Result[Output_co]

    @property
    def usage(self) -> Usage:
        return self.result.usage

    @property
    def cost(self) -> float | None:
        return self.result.cost

    @property
    def stop_reason(self) -> StopReason:
        return self.result.stop_reason


Progress = Text | Reasoning | ToolCall | ToolResult | FileChange | Compaction | Approval
Event = Progress | Done


def word(enum: Any, number: int, prefix: str, unknown: str) -> Any:
    """A value of the API as its lower-case word. A later release may have added it."""
    return enum.Name(number).removeprefix(prefix).lower() if number in enum.values() else unknown


def optional(message: Any, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None


def settle(approval: Approval, allowed: bool, reason: str) -> None:
    """Records how an ask has ended, unless that is known."""
    if reason == "refused":
        reason = next(iter(approval._reason), reason)
    with contextlib.suppress(InvalidStateError):
        approval._decision.set_result((allowed, reason))


def refuse_unanswered(approval: Approval, reason: str) -> None:
    """Refuses an ask that the caller has let pass. This neither blocks nor raises."""

    def send() -> None:
        with contextlib.suppress(HarnessError):
            approval._answer(policies_pb2.VERDICT_REFUSED, reason)

    with contextlib.suppress(HarnessError):
        approval._claim()
        run_before_exit(send)


def approval_of(ask: policies_pb2.Approval, session: str, connection: Connection) -> Approval:
    def send(verdict: policies_pb2.Verdict, reason: str) -> None:
        request = policies_pb2.AnswerApprovalRequest(id=ask.id, verdict=verdict, reason=reason)
        connection.call_with_retry("AnswerApproval", request)

    return Approval(
        tool=ask.tool,
        input=_arguments(ask.input_json),
        id=ask.id,
        session_id=session,
        phase=word(policies_pb2.Phase, ask.phase, "PHASE_", "unknown"),
        policy=ask.policy,
        reason=ask.reason,
        preview=ask.preview,
        always=ask.always,
        agent=ask.agent,
        diff=ask.diff,
        _send=send,
    )


def change_of(change: events_pb2.FileChange) -> FileChange:
    return FileChange(
        path=os.fsdecode(change.path_bytes) or change.path,
        kind=word(events_pb2.ChangeKind, change.kind, "CHANGE_KIND_", "modified"),
        diff=optional(change, "diff"),
        diff_omitted=optional(change, "diff_omitted"),
        from_path=os.fsdecode(change.from_bytes) or optional(change, "from"),
        mode=change.mode,
        size=change.size,
    )


def progress_of(event: events_pb2.Event, functions: Collection[str]) -> Progress | None:
    """The events that are only reported. `functions` names the caller's tools."""
    match event.WhichOneof("kind"):
        case "text":
            return Text(event.text.delta)
        case "reasoning":
            return Reasoning(event.reasoning.delta)
        case "tool_call":
            call = event.tool_call
            arguments = _arguments(call.input_json)
            return ToolCall(
                call.id, call.name, call.native_name, arguments, call.name not in functions
            )
        case "tool_result":
            result = event.tool_result
            return ToolResult(result.id, result.output, result.is_error, result.truncated)
        case "file_change":
            return change_of(event.file_change)
        case "notice" if event.notice.code == "compaction":
            return Compaction()
    return None


def notice_of(event: events_pb2.Event) -> Notice | None:
    if event.HasField("notice"):
        return Notice(event.notice.code, event.notice.message)
    if event.HasField("network") and not event.network.allowed:
        attempt = event.network
        return Notice("network", f"{attempt.host}:{attempt.port} was refused: {attempt.reason}")
    return None


def messages_of(events: Iterable[events_pb2.Event]) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []

    def reply() -> dict[str, Any]:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for event in events:
        match event.WhichOneof("kind"):
            case "user":
                messages.append({"role": "user", "content": event.user.text})
            case "text":
                reply()["content"] += event.text.delta
            case "tool_call":
                call = event.tool_call
                function = {"name": call.name, "arguments": call.input_json}
                entry = {"id": call.id, "type": "function", "function": function}
                reply().setdefault("tool_calls", []).append(entry)
            case "tool_result":
                result = event.tool_result
                messages.append(
                    {"role": "tool", "tool_call_id": result.id, "content": result.output}
                )
    return messages


def _arguments(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except (ValueError, RecursionError):
        value = text
    return value if isinstance(value, dict) else {"input": value}
