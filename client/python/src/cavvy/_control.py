"""Calls on any session by its id, and on the daemon itself."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Literal

from google.protobuf.message import Message
from typing_extensions import Unpack

from cavvy import _uploads
from cavvy._connection import Connection, Stream, StrPath, Where
from cavvy._environment import CallerBuilder
from cavvy._events import Approval, FileChange, Result, approval_of, change_of, optional, word
from cavvy._harness import Capabilities, Harness, name_of
from cavvy._host import Callbacks
from cavvy._options import ApprovalHandler, OnAsk
from cavvy._options import on_ask as choose_on_ask
from cavvy._streams import afinish, finish
from cavvy._threads import awaitable
from cavvy._turn import Turn, accepted
from cavvy.errors import CapabilityUnsupported, HarnessError, InvalidRequest
from cavvy.v1 import cavvy_pb2, events_pb2, files_pb2, policies_pb2, sessions_pb2, supervision_pb2

# The most sessions that the API gives in one page.
PAGE_LIMIT = 200

SessionKind = Literal["agent", "sub_agent", "command"]
_KINDS = {
    "agent": cavvy_pb2.SESSION_KIND_AGENT,
    "sub_agent": cavvy_pb2.SESSION_KIND_SUB_AGENT,
    "command": cavvy_pb2.SESSION_KIND_COMMAND,
}


@dataclass(frozen=True)
class SessionInfo:
    """A stored session."""

    session_id: str
    state: str
    """`running`, `queued`, `warm`, `idle` or `closed`."""
    title: str
    harness: str
    model: str
    workdir: str
    turns: int
    cost: float | None
    """US dollars so far, also for a turn that is running. None if a price is unknown."""
    updated: datetime
    runner: str | None = None
    """On a hub, the runner that it is bound to."""
    uploaded: bool = False
    creator: str | None = None
    """The caller that it belongs to, such as `owner` or `token:NAME`."""
    cost_estimated: bool = False
    """Whether `cost` includes an estimate, for a call whose usage the provider did not report."""
    meta: Mapping[str, str] = field(default_factory=dict, hash=False)
    waiting_approvals: int = 0
    """How many of its approvals wait for an answer."""


def say(session_id: str, text: str, **where: Unpack[Where]) -> None:
    """Puts a message into a session's running turn. With none, the reason is NO_RUNNING_TURN."""
    request = supervision_pb2.SayRequest(session=session_id, text=text)
    Connection(where).call("Say", request, supervision_pb2.SayResponse)


def compact(session_id: str, **where: Unpack[Where]) -> Result[None]:
    """Replaces a session's conversation with the model's summary of it. This is a turn.

    It sends the keys in this process's environment.
    """
    connection, settings = Connection(where), sessions_pb2.SessionOptions()

    def send(caller: sessions_pb2.Caller) -> Stream[events_pb2.Event]:
        options = sessions_pb2.SessionOptions(on_ask=choose_on_ask(None, attended=False))
        request = cavvy_pb2.CompactRequest(session=session_id, options=options, caller=caller)
        return accepted(connection.stream("Compact", request, events_pb2.Event))

    keys = CallerBuilder(settings, "", "", "")
    return finish(Turn(Callbacks(connection), lambda: connection.with_keys(keys, send)))


def cancel(session_id: str, **where: Unpack[Where]) -> None:
    """Ends a session's running turn, and those that wait behind it."""
    request = cavvy_pb2.CancelRequest(session=session_id)
    Connection(where).call("Cancel", request, cavvy_pb2.CancelResponse)


def diff(
    session_id: str,
    *,
    turn: int | None = None,
    all: bool = False,
    paths: Sequence[StrPath] | None = None,
    **where: Unpack[Where],
) -> list[FileChange]:
    """The net changes of a turn or else the session: if it is staged, those that wait.

    With `all`, those in ignored and generated folders are among them. `paths` limits them to
    these files and folders, from the workdir.
    """
    request = files_pb2.DiffRequest(
        session=session_id, turn=turn, all=all, paths=encode_paths(paths)
    )
    _check_takes_paths(session_id, paths, where)
    return list(map(change_of, Connection(where).stream("Diff", request, events_pb2.FileChange)))


def undo(
    session_id: str,
    *,
    turn: int | None = None,
    apply: int | None = None,
    to: int | None = None,
    force: bool = False,
    **where: Unpack[Where],
) -> Result[None]:
    """Takes back the changes of a turn. Later ones are merged, or raise `Conflict`.

    By default it is the last turn that changed something. With `to`, it is all the turns after that
    one, and 0 is the session's start.

    If an uploaded session was applied here after its last turn, that apply is taken back instead.
    `apply` names an earlier one: the applies and their undos that changed something count from 1.
    """
    if turn and apply is not None:
        raise InvalidRequest("give turn= or apply=, not both")
    if to is not None:
        if turn or apply is not None:
            raise InvalidRequest("to= goes with neither turn= nor apply=")
        back = files_pb2.RewindRequest(session=session_id, to=to, force=force, files_only=True)
        return finish(_file_turn("Rewind", back, where))
    if not turn and (undone := _uploads.undo(session_id, apply, force, where)):
        return undone
    request = files_pb2.UndoRequest(session=session_id, turn=turn, force=force)
    return finish(_file_turn("Undo", request, where))


def rewind(
    session_id: str, *, to: int, force: bool = False, **where: Unpack[Where]
) -> Result[None]:
    """Takes the files and the conversation back to the end of a turn, or with 0 to the start.

    This is a turn. The later ones are kept, and a rewind to one of them brings it back.
    """
    request = files_pb2.RewindRequest(session=session_id, to=to, force=force)
    return finish(_file_turn("Rewind", request, where))


def rebase(session_id: str, **where: Unpack[Where]) -> Result[None]:
    """Merges your changes into a staged or uploaded session's files. This is a turn.

    Edits that overlap get conflict markers, which the agent's next turn is told to resolve.
    """
    if describe(session_id, where).HasField("upload"):
        return _uploads.rebase(session_id, where)
    return finish(_file_turn("Rebase", files_pb2.RebaseRequest(session=session_id), where))


def discard(session_id: str, **where: Unpack[Where]) -> Result[None]:
    """Drops a staged session's changes."""
    return finish(_file_turn("Discard", files_pb2.DiscardRequest(session=session_id), where))


def apply(
    session_id: str,
    *,
    force: bool = False,
    all: bool = False,
    paths: Sequence[StrPath] | None = None,
    folder: StrPath | None = None,
    on_approval: ApprovalHandler | None = None,
    on_ask: OnAsk | None = None,
    **where: Unpack[Where],
) -> Result[None]:
    """Writes a staged session's changes to its workdir. After a refused ask they stay staged.

    With `all`, those in generated folders are among them. An uploaded session refuses that, and its
    changes go to `folder`, or else to the one that this machine uploaded.

    With `paths`, only these files and folders are applied, and the rest waits.
    """
    begun = begin_apply(session_id, folder, force, all, paths, on_approval, on_ask, where)
    return finish(begun) if isinstance(begun, Turn) else begun


async def aapply(
    session_id: str,
    *,
    force: bool = False,
    all: bool = False,
    paths: Sequence[StrPath] | None = None,
    folder: StrPath | None = None,
    on_approval: ApprovalHandler | None = None,
    on_ask: OnAsk | None = None,
    **where: Unpack[Where],
) -> Result[None]:
    """As `apply`."""
    begun = await awaitable(begin_apply)(
        session_id, folder, force, all, paths, on_approval, on_ask, where
    )
    return await afinish(begun) if isinstance(begun, Turn) else begun


def approvals(session_id: str | None = None, **where: Unpack[Where]) -> list[Approval]:
    """The approvals that wait, the oldest first: one session's, or all."""
    connection, request = Connection(where), policies_pb2.ListApprovalsRequest(session=session_id)
    waiting = connection.stream("ListApprovals", request, policies_pb2.PendingApproval)
    return [approval_of(pending.approval, pending.session, connection) for pending in waiting]


def sessions(
    limit: int | None = None,
    *,
    workdir: StrPath | None = None,
    kinds: Sequence[SessionKind] = (),
    harness: Harness | str | None = None,
    own: bool = False,
    meta: Mapping[str, str] | None = None,
    waiting: bool = False,
    **where: Unpack[Where],
) -> list[SessionInfo]:
    """The sessions that the caller sees, the most recently used first.

    The keywords narrow them. `sessions(1, workdir=".", kinds=["agent"], own=True)` is the caller's
    latest agent session of this folder.
    """
    if unknown := [kind for kind in kinds if kind not in _KINDS]:
        raise InvalidRequest(f"kinds takes a list of {list(_KINDS)}, not {unknown[0]!r}")
    connection = Connection(where)
    wanted = cavvy_pb2.SessionFilter(
        workdir="" if workdir is None else _absolute(workdir),
        kinds=[_KINDS[kind] for kind in kinds],
        harness="" if harness is None else name_of(harness),
        own=own,
        meta=meta,
        waiting=waiting,
    )
    size = min(limit or PAGE_LIMIT, PAGE_LIMIT)
    request = cavvy_pb2.ListSessionsRequest(page_size=size, filter=wanted)
    found: list[SessionInfo] = []
    while limit is None or len(found) < limit:
        page = connection.call("ListSessions", request, cavvy_pb2.ListSessionsResponse)
        # An older daemon ignores these two conditions.
        found.extend(
            it
            for it in map(_info_of, page.sessions)
            if (meta or {}).items() <= it.meta.items() and (it.waiting_approvals or not waiting)
        )
        if not page.next_page:
            break
        if page.next_page == request.page:
            raise HarnessError("the daemon sent a page of sessions that leads to itself")
        request.page = page.next_page
    return found[:limit]


def remove(session_id: str, *, force: bool = False, **where: Unpack[Where]) -> None:
    """Removes a session's events, conversation and undos. The workdir is not touched."""
    request = cavvy_pb2.DeleteSessionRequest(session=session_id, force=force)
    removed = Connection(where).call("DeleteSession", request, cavvy_pb2.DeleteSessionResponse)
    # A hub that answers with another session's id must not get that session's files removed.
    if removed.session.startswith(session_id.lower()):
        _uploads.forget(removed.session)


def agent_capabilities(harness: Harness | str, **where: Unpack[Where]) -> Capabilities:
    """Asks the daemon what a harness can do."""
    name, request = name_of(harness), cavvy_pb2.ListHarnessesRequest()
    answer = Connection(where).call("ListHarnesses", request, cavvy_pb2.ListHarnessesResponse)
    for found in answer.harnesses:
        if found.name == name:
            can = found.capabilities
            modes = ["ask", "edit", "full", *(["read-only"] if can.read_only else [])]
            return Capabilities(
                structured_output=can.model,
                tool_approval=can.model,
                tool_filtering=bool(can.disable_tools),
                history=True,
                custom_tools=can.model,
                skills=False,
                resume=can.resume,
                permission_modes=frozenset(modes),
                disable_tools=frozenset(can.disable_tools),
                provider_tools=frozenset(can.provider_tools),
                native_options=frozenset(found.native_options),
            )
    raise CapabilityUnsupported(
        f"the daemon has no harness {name}; `cavvy harnesses` lists its own"
    )


asay = awaitable(say)
acompact = awaitable(compact)
acancel = awaitable(cancel)
adiff = awaitable(diff)
aundo = awaitable(undo)
arewind = awaitable(rewind)
arebase = awaitable(rebase)
adiscard = awaitable(discard)
aapprovals = awaitable(approvals)
asessions = awaitable(sessions)
aremove = awaitable(remove)


def begin_apply(
    session: str,
    folder: StrPath | None,
    force: bool,
    all: bool,
    paths: Sequence[StrPath] | None,
    handler: ApprovalHandler | None,
    on_ask: OnAsk | None,
    where: Where,
) -> Turn | Result[None]:
    """The turn that applies a stage, or the result of applying an uploaded session here."""
    chosen = choose_on_ask(on_ask, attended=handler is not None)
    names, found = encode_paths(paths), describe(session, where)
    if found.HasField("upload"):
        whole = uploaded_paths(found, folder, names)
        return _uploads.apply(session, folder, force, all, whole, where)
    if folder is not None:
        raise InvalidRequest("folder= is for a session whose workdir was uploaded")
    _check_takes_paths(session, paths, where)
    request = files_pb2.ApplyRequest(
        session=session, force=force, on_ask=chosen, all=all, paths=names
    )
    return _file_turn("Apply", request, where, handler)


def describe(session: str, where: Where) -> sessions_pb2.Session:
    question = cavvy_pb2.GetSessionRequest(session=session)
    return Connection(where).call("GetSession", question, sessions_pb2.Session)


def _check_takes_paths(session: str, paths: Sequence[StrPath] | None, where: Where) -> None:
    """An older daemon would ignore `paths` and act on everything. It accepts an absolute one."""
    if not paths:
        return
    probe = files_pb2.DiffRequest(session=session, paths=[b"/"])
    try:
        list(Connection(where).stream("Diff", probe, events_pb2.FileChange))
    except InvalidRequest:
        return
    raise InvalidRequest(
        "the session's daemon is too old to take paths=; restart it, or upgrade the hub and its "
        "runners"
    )


def encode_paths(paths: Sequence[StrPath] | None) -> list[bytes]:
    """To the API no paths mean all, which a list that came out empty must not."""
    if isinstance(paths, str) or (paths is not None and not paths):
        raise InvalidRequest("paths= takes a list of one or more paths; leave it out for all")
    return [os.fsencode(path) for path in paths or ()]


def uploaded_paths(
    session: sessions_pb2.Session, folder: StrPath | None, names: Sequence[bytes]
) -> list[str]:
    """Where paths from an uploaded session's workdir are on this machine."""
    top = session.options.workdir if folder is None else os.path.abspath(folder)
    return [os.path.join(top, os.fsdecode(name)) for name in names]


def _file_turn(
    method: str, request: Message, where: Where, handler: ApprovalHandler | None = None
) -> Turn:
    connection = Connection(where)
    host = Callbacks(connection, on_approval=handler)
    return Turn(host, lambda: accepted(connection.stream(method, request, events_pb2.Event)))


def _absolute(path: StrPath) -> str:
    """An absolute path may be a server's, whose links this machine cannot follow."""
    return os.fspath(path) if os.path.isabs(path) else os.path.realpath(path)


def _info_of(session: sessions_pb2.Session) -> SessionInfo:
    return SessionInfo(
        session_id=session.id,
        state=word(sessions_pb2.SessionState, session.state, "SESSION_STATE_", "unknown"),
        title=session.title,
        harness=session.options.harness,
        model=session.options.model,
        workdir=session.options.workdir,
        turns=session.turns,
        cost=optional(session, "cost"),
        updated=session.updated.ToDatetime(timezone.utc),
        runner=session.runner or None,
        uploaded=session.HasField("upload"),
        creator=session.creator or None,
        cost_estimated=session.cost_estimated,
        meta=dict(session.options.meta),
        waiting_approvals=session.waiting_approvals,
    )
