"""Uploads and their applies, which the `cavvy` program carries out."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cavvy._connection import StrPath, Where, refusal
from cavvy._events import FileChange, Result, Usage
from cavvy._launch import find_program
from cavvy.errors import HarnessError, InvalidRequest
from cavvy.v1.sessions_pb2 import SessionOptions

# The ending of the folder in which the program keeps what a session's applies replaced.
KEPT = ".kept"


def upload(settings: SessionOptions, session: str, where: Where) -> None:
    """Uploads the workdir of `settings`, and names the tree in them. `session` is one to fork."""
    flags = [f"--hide={pattern}" for pattern in settings.hide]
    flags += [f"--show={pattern}" for pattern in settings.show]
    if session and "hide" not in settings.reset:
        flags.append(f"--session={session}")
    uploaded = run_program(["upload", *flags, "--", settings.workdir], where)
    settings.upload, settings.workdir = uploaded["tree"], uploaded["workdir"]
    # A runner cannot tell where `~/` or a link of this machine leads.
    settings.hide[:] = uploaded.get("hide", list(settings.hide))
    settings.show[:] = uploaded.get("show", list(settings.show))


def remember(session: str, settings: SessionOptions) -> None:
    """Notes, as the program does, where a session came from. Otherwise `apply` needs `folder=`."""
    if settings.upload and (record := _record(session)):
        with contextlib.suppress(OSError):
            record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            record.unlink(missing_ok=True)
            record.symlink_to(settings.workdir)


def forget(session: str) -> None:
    """Removes, as the program does, the record of a session and what its applies have kept."""
    if record := _record(session):
        with contextlib.suppress(OSError):
            record.unlink()
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            lock = os.open(record.with_suffix(KEPT), os.O_RDONLY | os.O_DIRECTORY)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
                shutil.rmtree(record.with_suffix(KEPT))
            finally:
                os.close(lock)


def apply(
    session: str, folder: StrPath | None, force: bool, all: bool, paths: list[str], where: Where
) -> Result[None]:
    flags = [flag for flag, given in [("--force", force), ("--all", all)] if given]
    if folder is not None:
        flags.append(f"--workdir={os.fspath(folder)}")
    return _result(run_program(["apply", *flags, checked(session), "--", *paths], where))


def rebase(session: str, where: Where) -> Result[None]:
    return _result(run_program(["rebase", "--", session], where))


def checked(session: str) -> str:
    """An id that the program cannot take for an option."""
    if not session.isalnum():
        raise InvalidRequest(f"{session!r} is not a session's id")
    return session


def undo(session: str, number: int | None, force: bool, where: Where) -> Result[None] | None:
    """Takes back an apply on this machine. None if it is a turn that is to be undone."""
    flags = ["--force"] if force else []
    record = _record(session.lower())
    if number is not None:
        flags.append(f"--apply={number}")
    elif record is None or not any(record.parent.glob(f"{record.name}*{KEPT}")):
        return None
    done = run_program(["undo", "--no-turn", *flags, "--", session], where)
    return _result(done) if done["type"] == "done" else None


def _record(session: str) -> Path | None:
    state = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state):
        state = os.path.join(os.environ.get("HOME", ""), ".local/state")
    if os.path.isabs(state) and session.isascii() and session.isalnum():
        return Path(state, "cavvy-uploaded", session)
    return None


def _result(done: Mapping[str, Any]) -> Result[None]:
    files = [
        FileChange(
            path=os.fsdecode(bytes(file.get("path_bytes", []))) or file["path"],
            kind=file["kind"],
            mode=file["mode"],
            size=file["size"],
        )
        for file in done["files"]
    ]
    return Result(
        text=done["text"],
        output=None,
        files=files,
        events=[],
        usage=Usage(),
        cost=0.0,
        stop_reason=done["stop_reason"],
        session_id=done["session"],
        unrestorable=done["unrestorable"],
        skipped=done["skipped"],
        outside=done["outside"],
    )


def run_program(arguments: list[str], where: Where) -> dict[str, Any]:
    """The last object that the program prints. A token goes in its environment, never in argv."""
    program = find_program("cavvy")
    if program is None:
        raise HarnessError("an upload needs the program `cavvy`, which is not on PATH; install it")
    given: Mapping[str, Any] = where
    variables = dict(os.environ)
    for name, other in [("socket", "CAVVY_SERVER"), ("token", "CAVVY_TOKEN_FILE")]:
        if given.get(name):
            variables.pop(other, None)
    variables |= {f"CAVVY_{key.upper()}": os.fspath(value) for key, value in given.items() if value}
    ended = subprocess.run(
        [program, "--json", *arguments],
        env=variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=False,
    )
    try:
        last: dict[str, Any] = json.loads(ended.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        said = ended.stderr.decode(errors="replace").strip()
        raise HarnessError(f"{program} ended with {ended.returncode}: {said}") from None
    if last["type"] == "error":
        raise refusal(last["reason"], last["message"])
    return last
