"""Where an agent works, and what it may reach from there."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NoReturn, TypedDict

from typing_extensions import Unpack

from cavvy._connection import StrPath, refuse_unknown
from cavvy.errors import CapabilityUnsupported, SandboxError

__all__ = [
    "LocalSandbox",
    "Sandbox",
    "SandboxOptions",
    "docker",
    "local",
    "remote",
    "repo",
    "upload",
]


class SandboxOptions(TypedDict, total=False):
    """What is left out keeps the session's value, or else the daemon's default."""

    staged: bool
    """The agent works on an overlay, and the workdir is untouched until `apply`."""
    track_all: bool
    """The files of ignored and generated folders are listed and kept like any others."""
    no_undo: Sequence[str]
    """Patterns as in `.gitignore`, of files that may be changed without being kept."""
    background: bool
    """Processes go on running between turns."""
    mounts: Sequence[StrPath]
    """Further files and folders, each as `PATH` or `PATH:rw`."""
    env: Mapping[str, str | None] | Sequence[str]
    """Variables. One without a value takes this process's, which is never stored."""
    hide: Sequence[str]
    """Patterns as in `.gitignore`, of files that cannot be read."""
    show: Sequence[str]
    """The same, of secrets that may be read although they are hidden by default."""
    git: Literal["read-only", "write"]
    allow_hosts: Sequence[str]
    """Each as `HOST[:PORT]`. The word `ask` turns any other host into an approval."""
    secrets: Sequence[str]
    """Each as `NAME@HOST`. This process's variable NAME is real only in requests to HOST."""
    forward_in: Sequence[int | str]
    """Ports of the host's loopback to show in the sandbox, each as `PORT` or `HOST:SANDBOX`."""
    forward_out: Sequence[int | str]
    """The same, from the sandbox to the host."""
    memory: int | str
    """Bytes, or a size such as `2G`."""
    pids: int
    cpus: float


@dataclass(frozen=True)
class Sandbox:
    """A workdir on the daemon's machine, with the options of the sandbox around it."""

    workdir: str
    options: SandboxOptions = field(default_factory=SandboxOptions, repr=False)
    uploaded: bool = False
    """Whether `workdir` is this machine's, and a hub's runner gets a copy of it."""
    repo: str = ""
    """The repository that the daemon clones, in place of a `workdir`."""


class LocalSandbox(Sandbox):
    """What `local` returns."""

    def __init__(self, path: StrPath, **options: Unpack[SandboxOptions]) -> None:
        refuse_unknown(options, SandboxOptions)
        workdir = os.path.realpath(os.path.expanduser(path))
        if not os.path.isdir(workdir):
            raise SandboxError(f"{workdir} is not a folder; on a server, use sandbox.remote()")
        mounts = options.get("mounts")
        if mounts and not isinstance(mounts, str):
            options["mounts"] = [_absolute(os.fspath(mount)) for mount in mounts]
        super().__init__(workdir, options)


def local(path: StrPath, **options: Unpack[SandboxOptions]) -> LocalSandbox:
    """A sandbox around a folder of this machine."""
    return LocalSandbox(path, **options)


def remote(path: StrPath, **options: Unpack[SandboxOptions]) -> Sandbox:
    """A sandbox around a folder of the server. All paths are absolute, and are sent as they are."""
    refuse_unknown(options, SandboxOptions)
    return Sandbox(os.fspath(path), options)


def upload(path: StrPath, **options: Unpack[SandboxOptions]) -> Sandbox:
    """A sandbox on a hub's runner, around a copy of a folder of this machine.

    `apply` brings the changes back. Both need the program `cavvy`. Mounts are the runner's paths.
    """
    refuse_unknown(options, SandboxOptions)
    return Sandbox(LocalSandbox(path).workdir, options, uploaded=True)


def repo(url: str, **options: Unpack[SandboxOptions]) -> Sandbox:
    """A sandbox around a fresh clone of `URL[#REF]`, which goes with its session.

    `commit` brings the changes out. Mounts are the daemon's paths.
    """
    refuse_unknown(options, SandboxOptions)
    return Sandbox("", options, repo=url)


def docker(*args: object, **kwargs: object) -> NoReturn:
    """Always fails, with advice for those who come from litellm."""
    raise CapabilityUnsupported("cavvy runs no containers; sandbox.local() is isolated already")


def _absolute(mount: str) -> str:
    path, *mode = re.split(r"(:r[ow])$", mount)
    return os.path.abspath(os.path.expanduser(path)) + "".join(mode)
