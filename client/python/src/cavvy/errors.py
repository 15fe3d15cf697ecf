"""What can go wrong, split by what a caller can do about it. A turn that fails is no error."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cavvy._events import Result


class HarnessError(Exception):
    """The base of cavvy's errors.

    If the daemon refused a request, `reason` is its word for why, such as `QUEUE_FULL`, and
    `metadata` has the details. A message may quote an agent, so escape it for a terminal.
    """

    def __init__(
        self, message: str, *, reason: str = "", metadata: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.metadata = dict(metadata or {})


class CapabilityUnsupported(HarnessError):
    """The harness lacks an option that was asked for. Nothing has started."""


class OptionsMismatch(HarnessError):
    """`options=` is meant for another harness."""


class InvalidRequest(HarnessError, ValueError):
    """An argument or a policy cannot be used, or a key is missing. Nothing has started."""


class HarnessInstallFailed(HarnessError):
    """The harness's runtime is not installed. `cavvy install` fetches it."""


class SandboxError(HarnessError):
    """The folder cannot be a workdir, or a layer of the sandbox cannot be applied."""


class SessionClosed(HarnessError):
    """The session was closed or detached. `agent_resume` opens it again."""


class StateIncompatible(HarnessError):
    """A `State` is damaged, or was written by a newer release."""


class Conflict(HarnessError):
    """An undo or an apply would destroy later changes, and was not forced."""


class AccessDenied(HarnessError):
    """The daemon does not admit this caller, or its configuration or a policy forbids this."""


class BudgetSpent(HarnessError):
    """The host's or the token's budget is spent. Nothing has started."""


class DaemonUnavailable(HarnessError):
    """No daemon can be reached or started, or another user's listens at the socket."""


class Disconnected(DaemonUnavailable):
    """The connection failed, so the request may or may not have been carried out."""


class OutputInvalid(HarnessError):
    """The answer matches the schema of `output=`, but one of the model's validators refuses it."""

    def __init__(self, message: str, raw: str = "", result: Result[None] | None = None) -> None:
        super().__init__(message)
        self.raw = raw
        self.result = result
