"""Several tries at one prompt."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from typing_extensions import Unpack

from cavvy import _events, _uploads
from cavvy._connection import (
    RECONNECT_LIMIT,
    RECONNECT_PAUSE,
    UNREACHABLE_LIMIT,
    Connection,
    is_outage,
)
from cavvy._events import Approval, StopReason, optional
from cavvy._harness import Harness
from cavvy._host import Callbacks
from cavvy._images import Images, checked_images, load
from cavvy._options import CheckedOptions, Options, listed, with_provider
from cavvy._session import checked
from cavvy._streams import block, suspend
from cavvy._threads import promise, run_before_exit, spawn
from cavvy._user_config import make_room
from cavvy.errors import Disconnected, HarnessError, InvalidRequest
from cavvy.sandbox import Sandbox
from cavvy.v1 import attempts_pb2, cavvy_pb2, events_pb2
from cavvy.v1.sessions_pb2 import Caller, SessionOptions


@dataclass(frozen=True)
class Attempt:
    """How one try ended. Its changes wait in its session, for `diff`, `apply` or `remove`."""

    number: int
    session_id: str
    model: str
    stop_reason: StopReason
    """With `until=`, it is `done` only if the check passed."""
    text: str
    check_passed: bool | None
    """Whether the latest run of `until=` succeeded. None if there was none."""
    files: int
    lines_added: int
    lines_removed: int
    lines_incomplete: bool
    """Whether there may be more lines, in a file that has no diff."""
    cost: float | None
    cost_estimated: bool
    seconds: float


def attempts(
    harness: Harness | str,
    prompt: str,
    count: int,
    *,
    sandbox: Sandbox,
    models: Sequence[str] = (),
    images: Images = (),
    **options: Unpack[Options],
) -> list[Attempt]:
    """Makes `count` staged tries at once, which take the `models` in turn, and waits for all.

    The cost limits bind them together, and an interruption cancels all. It takes the keywords of
    `agent`, but for `continuation` and `tools` that are functions.
    """
    run = _Run(CheckedOptions(harness, sandbox, None, options), prompt, count, models, images)
    return block(run, run.finished)


async def aattempts(
    harness: Harness | str,
    prompt: str,
    count: int,
    *,
    sandbox: Sandbox,
    models: Sequence[str] = (),
    images: Images = (),
    **options: Unpack[Options],
) -> list[Attempt]:
    """As `attempts`. Cancelling the task cancels them all."""
    run = _Run(CheckedOptions(harness, sandbox, None, options), prompt, count, models, images)
    return await suspend(run, run.finished)


class _Run:
    """Starts the attempts and follows them, on a thread of its own."""

    def __init__(
        self, plan: CheckedOptions, prompt: str, count: int, models: Sequence[str], images: Images
    ) -> None:
        options = plan.options
        is_answered = options.get("on_approval") or options.get("on_ask")
        if options.get("permissions") == "ask" and not is_answered:
            raise InvalidRequest("permissions='ask' needs on_approval= or on_ask=")
        if count < 1:
            raise InvalidRequest(f"count must be 1 or more, not {count}")
        self._models = [with_provider(model) for model in listed("models", models)]
        if self._models and options.get("model"):
            raise InvalidRequest("give model= or models=, not both")
        self._plan, self._prompt, self._count = plan, checked(prompt), count
        self._images = checked_images(images)
        self._connection = Connection(plan.where)
        self._host = Callbacks(self._connection, on_approval=options.get("on_approval"))
        self._sessions: list[str] = []
        self._asks: dict[str, Approval] = {}
        self._ended: dict[int, Attempt] = {}
        self._cancelled = False
        self.finished: Future[list[Attempt]] = promise()

    def start(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self._host.begin(loop)
        spawn(self._run)

    def cancel(self) -> None:
        """Does not block. Attempts that are not accepted yet are cancelled as soon as they are."""
        self._cancelled = True
        run_before_exit(self._cancel_now)

    def _cancel_now(self) -> None:
        # The last are the likeliest to be queued, and would start as the first end.
        for session in reversed(self._sessions):
            request = cavvy_pb2.CancelRequest(session=session, turn=1)
            self._connection.call_best_effort("Cancel", request)

    def _run(self) -> None:
        try:
            started = self._connection.with_keys(self._plan.keys, self._send).attempts
            self._sessions = [attempt.session for attempt in started]
            for session in self._sessions:
                _uploads.remember(session, self._plan.settings)
            if self._cancelled:
                self._cancel_now()
            self._follow()
            self.finished.set_result([self._ended[number] for number in sorted(self._ended)])
        except BaseException as error:
            self.finished.set_exception(error)
        self._host.end()

    def _send(self, caller: Caller) -> attempts_pb2.RunAttemptsResponse:
        settings = SessionOptions()
        settings.MergeFrom(self._plan.of_session())
        settings.MergeFrom(self._plan.of_turn(streamed=False))
        run = cavvy_pb2.RunRequest(
            prompt=self._prompt,
            images=load(self._images),
            options=settings,
            caller=caller,
            idempotency_key=self._plan.options.get("idempotency_key"),
        )
        make_room(run.caller.user_config, sum(len(image.data) for image in run.images))
        request = cavvy_pb2.RunAttemptsRequest(run=run, count=self._count, models=self._models)
        return self._connection.call("RunAttempts", request, attempts_pb2.RunAttemptsResponse)

    def _follow(self) -> None:
        request = attempts_pb2.FollowAttemptsRequest(sessions=self._sessions)
        broke, limit, may_start = 0.0, RECONNECT_LIMIT, True
        while len(self._ended) < len(self._sessions):
            began = time.monotonic()
            try:
                for update in self._connection.stream(
                    "FollowAttempts", request, attempts_pb2.AttemptUpdate, may_start=may_start
                ):
                    self._see(update)
                if len(self._ended) < len(self._sessions):
                    raise Disconnected("the stream ended before the attempts did")
            except HarnessError as error:
                now = time.monotonic()
                # If the stream stayed open for long, this break is a new outage.
                is_new = not broke or now - began > RECONNECT_LIMIT
                broke = now if is_new else broke
                limit = UNREACHABLE_LIMIT if error.reason == "UNREACHABLE" else limit
                if not is_outage(error) or now > broke + limit:
                    raise
                # A daemon that was told to stop stays stopped.
                may_start = is_new and error.reason != "SHUTTING_DOWN"
                time.sleep(RECONNECT_PAUSE)

    def _see(self, update: attempts_pb2.AttemptUpdate) -> None:
        event = update.event
        if update.HasField("ended"):
            self._ended[update.ended.number] = _attempt_of(update.ended)
        elif event.HasField("approval") and event.approval.id not in self._asks:
            approval = _events.approval_of(event.approval, event.session, self._connection)
            self._asks[approval.id] = approval
            self._host.ask(approval)


def _attempt_of(ended: attempts_pb2.Attempt) -> Attempt:
    return Attempt(
        number=ended.number,
        session_id=ended.session,
        model=ended.model,
        stop_reason=_events.word(
            events_pb2.StopReason, ended.stop_reason, "STOP_REASON_", "runtime_error"
        ),
        text=ended.text,
        check_passed=optional(ended, "check_passed"),
        files=ended.files,
        lines_added=ended.lines_added,
        lines_removed=ended.lines_removed,
        lines_incomplete=ended.lines_incomplete,
        cost=optional(ended, "cost"),
        cost_estimated=ended.cost_estimated,
        seconds=ended.duration.ToTimedelta().total_seconds(),
    )
