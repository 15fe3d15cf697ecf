"""Finds the daemon's socket, checks who listens there, and starts a daemon if none does."""

from __future__ import annotations

import fcntl
import os
import socket
import stat
import struct
import subprocess
import sysconfig
import time
import weakref
from pathlib import Path

from cavvy._environment import for_daemon
from cavvy._threads import spawn
from cavvy.errors import DaemonUnavailable

# How many seconds to wait for room in the backlog of a busy daemon.
BACKLOG_LIMIT = 10
# How many seconds a daemon may take to answer, with the wait for another client that starts it.
START_LIMIT = 30
START_POLL = 0.002
# How many bytes of the log's end are quoted when the daemon does not come up.
LOG_LIMIT = 8 << 10
# The socket of the daemon that the system runs for a group of users.
SYSTEM_SOCKET = Path("/run/cavvy/cavvy.sock")
# The link that `systemctl --user enable cavvyd.socket` makes.
USER_UNIT = "systemd/user/sockets.target.wants/cavvyd.socket"


class NoDaemon(DaemonUnavailable):
    """Nothing listens at the socket."""


class VerifiedSocket:
    """A socket whose server is this user, root or the system's daemon.

    gRPC makes its own connections, and cannot be asked who answered. So it is given `address`,
    which leads to the very inode that was checked, whatever has taken its name since.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            descriptor = os.open(path, os.O_PATH)
        except OSError as error:
            raise self._unreachable(error) from None
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.address = f"/proc/self/fd/{descriptor}"
        self.check()

    def check(self) -> None:
        """Fails unless the server is still there."""
        try:
            with socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(True)
                limit = struct.pack("ll", BACKLOG_LIMIT, 0)
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
                probe.connect(self.address)
                peer = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        except OSError as error:
            raise self._unreachable(error) from None
        _, uid, _ = struct.unpack("iII", peer)
        if uid not in {0, os.geteuid()} and not _is_system_socket(self._path, uid):
            raise DaemonUnavailable(
                f"{self._path} is served by user {uid}, who is neither you nor root; "
                "use a socket of your own"
            )

    def _unreachable(self, error: OSError) -> DaemonUnavailable:
        if isinstance(error, FileNotFoundError | ConnectionRefusedError):
            return NoDaemon(f"no daemon answers at {self._path}; start cavvyd there")
        return DaemonUnavailable(f"cannot connect to {self._path}: {error.strerror}")


def _is_system_socket(path: Path, uid: int) -> bool:
    """Whether this is the system's socket, in folders that only root can have given to `uid`."""
    return path == SYSTEM_SOCKET and all(
        stat.S_ISDIR(found.st_mode) and found.st_uid in {0, uid} and not found.st_mode & 0o022
        for found in map(os.lstat, path.parents[:2])
    )


def default_socket() -> Path:
    """It is never in a shared folder, where another user could listen first."""
    runtime = _absolute("XDG_RUNTIME_DIR")
    return (runtime / "cavvy" if runtime else _default_state()) / "cavvy.sock"


def find(path: Path, *, may_start: bool) -> VerifiedSocket:
    """The daemon at the default socket, else the system's, else a new one."""
    try:
        return VerifiedSocket(path)
    except NoDaemon:
        if _uses_system_daemon():
            return VerifiedSocket(SYSTEM_SOCKET)
        if not may_start:
            raise
    return _start(path)


def _uses_system_daemon() -> bool:
    """Whether this user is in the system daemon's group, and has set up none of their own."""
    try:
        found = SYSTEM_SOCKET.stat()
    except OSError:
        return False
    is_member = stat.S_ISSOCK(found.st_mode) and found.st_gid in {os.getegid(), *os.getgroups()}
    has_own = any(map(os.environ.get, ["CAVVY_CONFIG", "CAVVY_STATE_DIR"]))
    return is_member and not (has_own or _has_config("cavvy/config.toml") or _has_config(USER_UNIT))


def _has_config(name: str) -> bool:
    home = _absolute("HOME")
    folder = _absolute("XDG_CONFIG_HOME") or (home and home / ".config")
    return folder is not None and os.path.exists(folder / name)


def _start(path: Path) -> VerifiedSocket:
    """Starts a daemon unless another client does so first, or the user's systemd is meant to."""
    # Without a runtime folder, as under cron, the user's systemd may not be running at all.
    runtime = _absolute("XDG_RUNTIME_DIR")
    if runtime and os.path.isdir(runtime / "systemd") and _has_config(USER_UNIT):
        raise DaemonUnavailable(
            f"the unit cavvyd.socket is enabled, but does not listen at {path}; "
            "see `journalctl --user -u cavvyd`, and run `systemctl --user restart cavvyd`"
        )
    try:
        lock = _open_private(path.with_name("start.lock"))
        try:
            return _start_under(lock, path)
        finally:
            os.close(lock)
    except OSError as error:
        raise DaemonUnavailable(f"cannot start the daemon: {error}") from error


def _start_under(lock: int, path: Path) -> VerifiedSocket:
    deadline = time.monotonic() + START_LIMIT
    daemon: _Daemon | None = None
    while True:
        # Both are read before connecting, so a failed connection is newer than both.
        ended = daemon is not None and daemon.exit.done()
        locked = _try_lock(lock)
        try:
            return VerifiedSocket(path)
        except NoDaemon:
            late = time.monotonic() >= deadline
        if daemon and ended:
            raise daemon.failure(f"ended with status {daemon.exit.result()}")
        if daemon and late:
            raise daemon.failure(f"is not at {path} after {START_LIMIT} seconds")
        if late:
            held = path.with_name("start.lock")
            raise DaemonUnavailable(f"another client holds {held} and starts no daemon")
        if locked and not daemon:
            daemon = _Daemon()
        time.sleep(START_POLL)


class _Daemon:
    def __init__(self) -> None:
        program, variables = _find_program(), for_daemon()
        self._log = Path(variables.get("CAVVY_STATE_DIR") or _default_state(), "daemon.log")
        log = _open_private(self._log)
        try:
            self._log_start = os.fstat(log).st_size
            # The daemon calls setsid itself, which would fail in the leader of a new session.
            process = subprocess.Popen(
                [program, "--detached"],
                cwd="/",
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
            )
        finally:
            os.close(log)
        self.exit = spawn(process.wait)

    def failure(self, what: str) -> DaemonUnavailable:
        with self._log.open("rb") as log:
            end = log.seek(0, os.SEEK_END)
            # A log that is shorter than before was emptied by the daemon, so all of it is new.
            log.seek(max(self._log_start if end >= self._log_start else 0, end - LOG_LIMIT))
            text = log.read(LOG_LIMIT).decode(errors="replace").strip()
        wrote = f"to {self._log}:\n{text}" if text else f"nothing to {self._log}"
        return DaemonUnavailable(f"cannot start the daemon: cavvyd {what} and wrote {wrote}")


def _find_program() -> Path:
    if program := find_program("cavvyd"):
        return program
    raise DaemonUnavailable("cannot start the daemon: cavvyd is not on PATH; install it")


def find_program(name: str) -> Path | None:
    for folder in [sysconfig.get_path("scripts"), *os.environ.get("PATH", "").split(":")]:
        file = Path(folder, name)
        # A relative entry would find a program in the workdir, which an agent may have written.
        if file.is_absolute() and os.access(file, os.X_OK) and file.is_file():
            return file
    return None


def _default_state() -> Path:
    if state := _absolute("XDG_STATE_HOME"):
        return state / "cavvy"
    if home := _absolute("HOME"):
        return home / ".local/state/cavvy"
    raise DaemonUnavailable("cannot tell where the daemon is; set HOME or CAVVY_SOCKET")


def _absolute(variable: str) -> Path | None:
    path = Path(os.environ.get(variable, ""))
    return path if path.is_absolute() else None


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _open_private(path: Path) -> int:
    """Opens a file for appending. It and its folders are created for this user alone."""
    for folder in reversed(path.parents):
        folder.mkdir(mode=0o700, exist_ok=True)
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
