"""Looks at a session's files, runs commands on them, and commits its changes."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from cavvy import _uploads
from cavvy._connection import Connection, Stream, StrPath, Where
from cavvy._control import describe, encode_paths, uploaded_paths
from cavvy._environment import CallerBuilder
from cavvy._events import word
from cavvy._options import listed, settings_of
from cavvy._threads import awaitable
from cavvy.errors import HarnessError, InvalidRequest
from cavvy.v1 import branches_pb2, cavvy_pb2, events_pb2, files_pb2, sessions_pb2


@dataclass(frozen=True)
class Commit:
    """A commit on its branch."""

    branch: str
    commit: str
    base: str
    """The commit that it was built on. It is empty in a repository that had none."""
    files: int
    """How many paths differ from `base`."""
    pushed: bool = False
    left_out: Mapping[str, str] = field(default_factory=dict)
    """The changed files that it lacks, each with the reason, such as `ignored` or `hidden`."""
    notices: Mapping[str, str] = field(default_factory=dict)
    """Messages by their codes."""


def read_file(session_id: str, path: StrPath, **where: Unpack[Where]) -> bytes:
    """A file as the session has it, even if staged or uploaded. `path` is from its workdir."""
    request = files_pb2.ReadFileRequest(session=session_id, path=os.fsencode(path))
    pieces = Connection(where).stream("ReadFile", request, files_pb2.FileChunk)
    return b"".join(piece.data for piece in pieces)


def execute(
    session_id: str,
    command: Sequence[str],
    *,
    timeout: float | None = None,
    **where: Unpack[Where],
) -> subprocess.CompletedProcess[bytes]:
    """Runs a command in the sandbox, on a session's files and with no input. This is a turn.

    It raises `HarnessError` if the command did not run to its end, as after the timeout.
    """
    connection, words = Connection(where), listed("command", command)
    options = settings_of({"timeout": timeout, "on_ask": "deny"})

    def send(caller: sessions_pb2.Caller) -> Stream[events_pb2.Event]:
        start = cavvy_pb2.ExecStart(
            session=session_id, command=words, options=options, caller=caller
        )
        return connection.stream("Exec", cavvy_pb2.ExecRequest(start=start), events_pb2.Event)

    stdout, stderr = bytearray(), bytearray()
    for event in connection.with_keys(_without_keys(options), send):
        is_stderr = event.output.stream == events_pb2.OUTPUT_STREAM_STDERR
        (stderr if is_stderr else stdout).extend(event.output.data)
        if event.done.stop_reason == events_pb2.STOP_REASON_DONE:
            code = event.done.exit_code
            return subprocess.CompletedProcess(words, code, bytes(stdout), bytes(stderr))
        if event.HasField("done"):
            reason = word(events_pb2.StopReason, event.done.stop_reason, "STOP_REASON_", "unknown")
            raise HarnessError(f"the command ended as {reason}: {event.done.text}")
    raise HarnessError("the daemon did not say how the command ended")


def commit(
    session_id: str,
    branch: str,
    message: str = "",
    *,
    paths: Sequence[StrPath] | None = None,
    author: str = "",
    base: str = "",
    force: bool = False,
    approve: bool = False,
    push: bool = False,
    secrets: Sequence[str] = (),
    bundle: StrPath | None = None,
    folder: StrPath | None = None,
    **where: Unpack[Where],
) -> Commit:
    """Commits a session's changes on a new branch. The checkout and the index stay as they are.

    `push` sends the branch to the repository of `sandbox.repo`, with the login in `secrets` or else
    the session's. `bundle` is a file to write it to. An uploaded session is committed in `folder`,
    or else in the one that this machine uploaded.
    """
    connection, login = Connection(where), settings_of({"secrets": secrets})
    names, found = encode_paths(paths), describe(session_id, where)
    if found.HasField("upload"):
        chosen = uploaded_paths(found, folder, names)
        texts = {"branch": branch, "message": message, "author": author, "base": base}
        texts |= {"workdir": os.fspath(folder or ""), "bundle": os.fspath(bundle or "")}
        flags = [f"--{name}={text}" for name, text in texts.items() if text]
        flags += ["--force"] * force + ["--push"] * push
        words = ["commit", _uploads.checked(session_id), *flags, "--", *chosen]
        return _commit_of(_uploads.run_program(words, where))
    if folder is not None:
        raise InvalidRequest("folder= is for a session whose workdir was uploaded")
    request = branches_pb2.CommitRequest(
        session=session_id,
        branch=branch,
        message=message,
        author=author,
        base=base,
        force=force,
        approve=approve,
        push=push,
        secrets=login.secrets,
        paths=names,
        bundle=bundle is not None,
    )

    def send(caller: sessions_pb2.Caller) -> Stream[branches_pb2.CommitResponse]:
        request.caller.CopyFrom(caller)
        return connection.stream("Commit", request, branches_pb2.CommitResponse)

    messages = iter(connection.with_keys(_without_keys(login), send))
    made = next(messages).committed
    _save((message.bundle for message in messages), bundle)
    return Commit(
        made.branch,
        made.commit,
        made.base,
        made.files,
        made.pushed,
        {file.path: file.reason for file in made.left_out},
        {notice.code: notice.message for notice in made.notices},
    )


aread_file = awaitable(read_file)
aexecute = awaitable(execute)
acommit = awaitable(commit)


def _without_keys(settings: sessions_pb2.SessionOptions) -> CallerBuilder:
    """No provider has this name, so the caller gets the variables of `settings` and no key."""
    return CallerBuilder(
        sessions_pb2.SessionOptions(model="-", secrets=settings.secrets), "", "", ""
    )


def _save(pieces: Iterable[bytes], file: StrPath | None) -> None:
    """Reads the pieces to their end. The file is replaced only once it is whole."""
    if file is None:
        list(pieces)
        return
    with tempfile.TemporaryDirectory(prefix=".cavvy-", dir=Path(file).parent) as folder:
        with Path(folder, "bundle").open("wb") as draft:
            draft.writelines(pieces)
            draft.flush()
            os.fsync(draft.fileno())
        os.replace(draft.name, file)


def _commit_of(made: Mapping[str, Any]) -> Commit:
    return Commit(
        made["branch"],
        made["commit"],
        made["base"],
        made["files"],
        left_out={file["path"]: file["reason"] for file in made["left_out"]},
        notices={notice["code"]: notice["message"] for notice in made["notices"]},
    )
