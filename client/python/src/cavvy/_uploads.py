"""Uploads and their applies, which the `cavvy` program carries out."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cavvy._connection import StrPath, Where, refusal
from cavvy._events import FileChange, Result, Usage
from cavvy._launch import find_program
from cavvy.errors import HarnessError
from cavvy.v1.sessions_pb2 import SessionOptions


def upload(settings: SessionOptions, session: str, where: Where) -> None:
    """Uploads the workdir of `settings`, and names the tree in them. `session` is one to fork."""
    flags = [f"--hide={pattern}" for pattern in settings.hide]
    if session and "hide" not in settings.reset:
        flags.append(f"--session={session}")
    uploaded = _run(["upload", *flags, "--", settings.workdir], where)
    settings.upload, settings.workdir = uploaded["tree"], uploaded["workdir"]


def remember(session: str, settings: SessionOptions) -> None:
    """Notes, as the program does, where a session came from. Otherwise `apply` needs `folder=`."""
    state = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state):
        state = os.path.join(os.environ.get("HOME", ""), ".local/state")
    if settings.upload and os.path.isabs(state) and session.isascii() and session.isalnum():
        with contextlib.suppress(OSError):
            record = Path(state, "cavvy-uploaded", session)
            record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            record.unlink(missing_ok=True)
            record.symlink_to(settings.workdir)


def apply(session: str, folder: StrPath | None, force: bool, where: Where) -> Result[None]:
    flags = ["--force"] if force else []
    if folder is not None:
        flags.append(f"--workdir={os.fspath(folder)}")
    done = _run(["apply", *flags, "--", session], where)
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
    )


def _run(arguments: list[str], where: Where) -> dict[str, Any]:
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
