"""Calls to a daemon, at its socket or over TLS."""

from __future__ import annotations

import contextlib
import json
import os
import re
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypedDict, TypeVar

import grpc
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from cavvy import _launch, errors
from cavvy._environment import CallerBuilder
from cavvy.errors import Disconnected, HarnessError, InvalidRequest
from cavvy.v1.sessions_pb2 import Caller

M = TypeVar("M", bound=Message)
R = TypeVar("R")
StrPath = str | os.PathLike[str]

# How many seconds a broken connection is tried again.
RECONNECT_LIMIT = 10.0
# The same, once a hub has said that it cannot reach a runner or NATS.
UNREACHABLE_LIMIT = 60.0
RECONNECT_PAUSE = 0.05
# How often a request is sent again. Each provider's key and the variables are asked for in turn.
RETRY_LIMIT = 16
# A daemon that is silent for this long during a call is pinged, and has as long again to answer.
SILENCE_LIMIT_MS = 30_000

_CHANNEL_OPTIONS = [
    ("grpc.keepalive_time_ms", SILENCE_LIMIT_MS),
    ("grpc.keepalive_timeout_ms", SILENCE_LIMIT_MS),
    # Newer versions of gRPC time the answer by this instead.
    ("grpc.http2.ping_timeout_ms", SILENCE_LIMIT_MS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.enable_http_proxy", 0),
    # Channels would otherwise share connections by address, and a descriptor's number is reused.
    ("grpc.use_local_subchannel_pool", 1),
]
_REFUSALS: dict[str, type[HarnessError]] = {
    "BUDGET_SPENT": errors.BudgetSpent,
    "CAPABILITY_UNSUPPORTED": errors.CapabilityUnsupported,
    "CONFLICT": errors.Conflict,
    "DRAINING": errors.DaemonUnavailable,
    "MISSING_KEY": InvalidRequest,
    "MISSING_VARIABLE": InvalidRequest,
    "NEWER_FORMAT": errors.StateIncompatible,
    "RUNTIME_NOT_FOUND": errors.HarnessInstallFailed,
    "SANDBOX_UNAVAILABLE": errors.SandboxError,
    "SHUTTING_DOWN": errors.DaemonUnavailable,
    "UNREACHABLE": errors.DaemonUnavailable,
    "WORKDIR_NOT_FOUND": errors.SandboxError,
    "WORKDIR_REFUSED": errors.SandboxError,
}
_PROGRAM_ERRORS: dict[str, type[HarnessError]] = {
    "CONNECTION_LOST": Disconnected,
    "DAEMON_UNAVAILABLE": errors.DaemonUnavailable,
    "INVALID_REQUEST": InvalidRequest,
    "UNAUTHENTICATED": errors.AccessDenied,
    "VIEW_ONLY": errors.AccessDenied,
}
_CODES: dict[grpc.StatusCode, type[HarnessError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidRequest,
    grpc.StatusCode.PERMISSION_DENIED: errors.AccessDenied,
    grpc.StatusCode.UNAUTHENTICATED: errors.AccessDenied,
}


class Where(TypedDict, total=False):
    """How to reach the daemon. Each defaults to its variable, such as `CAVVY_SERVER`."""

    socket: StrPath | None
    """A Unix socket. No daemon is started for it."""
    server: str | None
    """`https://HOST:PORT`."""
    token: str | None
    ca_cert: StrPath | None
    """A PEM file of the authorities to trust, in place of the system's."""
    client_cert: StrPath | None
    client_key: StrPath | None


@dataclass(frozen=True)
class _Channel:
    """A gRPC channel and its socket's descriptor. Both close when no call uses them."""

    channel: grpc.Channel
    listener: _launch.VerifiedSocket | None = None


class Connection:
    """The connection to one daemon, for any number of threads. It connects on first use."""

    def __init__(self, where: Where) -> None:
        given: Mapping[str, Any] = where
        refuse_unknown(given, Where)

        def setting(name: str) -> str:
            return os.fspath(given.get(name) or os.environ.get(f"CAVVY_{name.upper()}", ""))

        if given.get("socket") and given.get("server"):
            raise InvalidRequest("give either socket= or server=")
        server = "" if given.get("socket") else setting("server")
        self.remote = bool(server)
        self._lock = threading.Lock()
        self._link: _Channel | None = None
        self._headers: tuple[tuple[str, str], ...] = ()
        if server:
            self._address = _address(server)
            self._credentials = _credentials(
                *map(setting, ["ca_cert", "client_key", "client_cert"])
            )
            token = setting("token")
            if not token and (file := setting("token_file")):
                token = read_text(file)
            if token := token.strip():
                if not re.fullmatch(r"[!-~]+", token):
                    raise InvalidRequest("the token has a space or a character that is not ASCII")
                self._headers = (("authorization", f"Bearer {token}"),)
            return
        for name in ["token", "ca_cert", "client_cert", "client_key"]:
            if given.get(name):
                raise InvalidRequest(f"{name}= needs server= or CAVVY_SERVER")
        socket = setting("socket")
        self._is_default = not socket
        self._socket = Path(socket).absolute() if socket else _launch.default_socket()

    def call(
        self,
        method: str,
        request: Message,
        answer: type[M],
        *,
        may_start: bool = True,
        timeout: float | None = None,
    ) -> M:
        link = self._reach(may_start)
        call = link.channel.unary_unary(*_signature(method, request, answer))
        with self.translating():
            response: M = call(request, metadata=self._headers, timeout=timeout)
        return response

    def stream(
        self, method: str, request: Message, answer: type[M], *, may_start: bool = True
    ) -> Stream[M]:
        """Returns once the daemon has answered with its headers, or has refused."""
        link = self._reach(may_start)
        call = link.channel.unary_stream(*_signature(method, request, answer))
        return Stream(self, link, call(request, metadata=self._headers))

    def call_with_retry(self, method: str, request: Message) -> None:
        """Sends something that may be sent twice, and again if the connection breaks."""
        began, limit = time.monotonic(), RECONNECT_LIMIT
        broke: HarnessError | None = None
        while (left := began + limit - time.monotonic()) > 0:
            try:
                self.call(method, request, Empty, may_start=False, timeout=left)
            except HarnessError as error:
                if error.reason == "UNREACHABLE":
                    limit = UNREACHABLE_LIMIT
                elif broke and error.reason == "NOT_PENDING":
                    break
                elif not isinstance(error, Disconnected):
                    raise
                broke = error
                time.sleep(RECONNECT_PAUSE)
            else:
                return
        raise Disconnected(f"the daemon did not confirm {method}, and may have taken it: {broke}")

    def call_best_effort(self, method: str, request: Message) -> None:
        """As `call_with_retry`, but ignores errors.

        A refusal means that nothing waits for it any more, and a daemon that stays away fails the
        turn's stream too.
        """
        with contextlib.suppress(HarnessError):
            self.call_with_retry(method, request)

    def with_keys(self, keys: CallerBuilder, call: Callable[[Caller], R]) -> R:
        """Makes a call, and repeats it with what a refusal asks for and may have."""
        caller = keys.caller(remote=self.remote)
        for _ in range(RETRY_LIMIT):
            try:
                return call(caller)
            except HarnessError as error:
                better = keys.after(error, caller, remote=self.remote)
                if better is None:
                    raise
                caller = better
        return call(caller)

    @contextlib.contextmanager
    def translating(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as status:
            error = _translate(status)
            if isinstance(error, Disconnected):
                # A new channel does not wait out the old one's backoff.
                self._link = None
            raise error from None

    def _reach(self, may_start: bool) -> _Channel:
        with self._lock:
            link = self._link
            try:
                if link and link.listener:
                    link.listener.check()
            except _launch.NoDaemon:
                link = None
            self._link = link = link or self._dial(may_start)
            return link

    def _dial(self, may_start: bool) -> _Channel:
        if self.remote:
            return _Channel(grpc.secure_channel(self._address, self._credentials, _CHANNEL_OPTIONS))
        if self._is_default:
            listener = _launch.find(self._socket, may_start=may_start)
        else:
            listener = _launch.VerifiedSocket(self._socket)
        options = [*_CHANNEL_OPTIONS, ("grpc.default_authority", "localhost")]
        return _Channel(grpc.insecure_channel(f"unix:{listener.address}", options), listener)


class Stream(Generic[M]):
    """The messages of one call."""

    def __init__(self, connection: Connection, link: _Channel, call: Any) -> None:
        self._connection, self._link, self._call = connection, link, call
        self.headers: dict[str, str] = dict(call.initial_metadata() or ())

    def __iter__(self) -> Iterator[M]:
        return iter(self.read, None)

    def read(self) -> M | None:
        with self._connection.translating():
            message: M | None = next(self._call, None)
        return message

    def close(self) -> None:
        self._call.cancel()


def is_outage(error: HarnessError) -> bool:
    """Whether the daemon, or a hub's runner, may soon be back."""
    return isinstance(error, Disconnected | errors.DaemonUnavailable) or error.reason == "NO_RUNNER"


def refuse_unknown(given: Mapping[str, object], known: type) -> None:
    """Does for keywords that a TypedDict describes what Python does for named ones."""
    for name in given.keys() - known.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {name!r}")


def refusal(reason: str, message: str) -> HarnessError:
    """The exception for an error that the `cavvy` program has printed."""
    kind = _REFUSALS.get(reason) or _PROGRAM_ERRORS.get(reason, HarnessError)
    return kind(message, reason=reason)


def _signature(method: str, request: Message, answer: type[M]) -> tuple[str, Any, Any]:
    path = method if "/" in method else f"Cavvy/{method}"
    return f"/cavvy.v1.{path}", type(request).SerializeToString, answer.FromString


def _address(server: str) -> str:
    found = re.fullmatch(r"https://([\w.-]+|\[[\da-f:.]+\])(?::(\d{1,5}))?/?", server, re.I | re.A)
    if not found:
        raise InvalidRequest("the server must be https://HOST:PORT; plain text is never used")
    # Without the scheme, gRPC would take a host that is called `unix` for one.
    return f"dns:///{found[1]}:{found[2] or 443}"


def _credentials(authorities: str, key: str, certificate: str) -> grpc.ChannelCredentials:
    if bool(key) != bool(certificate):
        raise InvalidRequest("client_cert and client_key go together")
    # gRPC would use the authorities that it ships with, and not the system's.
    authorities = authorities or ssl.get_default_verify_paths().cafile or ""
    files = [read_text(path).encode() if path else None for path in (authorities, key, certificate)]
    for path, content in zip((authorities, key, certificate), files, strict=True):
        # gRPC would trust its default authorities if it were given an empty file.
        if content is not None and b"-----BEGIN " not in content:
            raise InvalidRequest(f"{path} is not a PEM file")
    return grpc.ssl_channel_credentials(*files)


def read_text(path: StrPath) -> str:
    """Reads a user's file: UTF-8, or the encoding that its byte-order mark names."""
    try:
        data = Path(path).read_bytes()
        return data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        raise InvalidRequest(f"cannot read {path}: {error}; save it as UTF-8") from None
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None


def _translate(status: Any) -> HarnessError:
    trailers = dict(status.trailing_metadata() or ())
    code, message = status.code(), status.details() or ""
    if reason := trailers.get("cavvy-reason"):
        kind = _REFUSALS.get(reason) or _CODES.get(code, HarnessError)
        metadata = _metadata(trailers.get("grpc-status-details-bin", b""))
        return kind(message, reason=reason, metadata=metadata)
    if code.name in {"UNAVAILABLE", "UNKNOWN", "CANCELLED", "INTERNAL", "DEADLINE_EXCEEDED"}:
        return Disconnected(f"the connection to the daemon failed: {message}")
    if code is grpc.StatusCode.UNIMPLEMENTED:
        message = "it lacks this call, so it is not a hub, or is an older release"
        message += "; stop an older one with `cavvy shutdown`"
    return _CODES.get(code, HarnessError)(f"the daemon answered {code.name}: {message}")


def _metadata(status: bytes) -> dict[str, str]:
    """Reads the ErrorInfo of a google.rpc.Status by field numbers, which spares a dependency."""

    def fields(message: bytes, number: int) -> list[bytes]:
        parsed = Empty.FromString(message)
        found: Any = UnknownFieldSet(parsed)
        return [field.data for field in found if field.field_number == number]

    def text(message: bytes, number: int) -> str:
        return b"".join(fields(message, number)).decode(errors="replace")

    return {
        text(entry, 1): text(entry, 2)
        for detail in fields(status, 3)
        if text(detail, 1).endswith("/google.rpc.ErrorInfo")
        for info in fields(detail, 2)
        for entry in fields(info, 3)
    }
