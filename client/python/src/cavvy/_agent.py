"""The functions that start an agent."""

from __future__ import annotations

from collections.abc import Coroutine
from typing import Any, Literal, overload

from pydantic import BaseModel
from typing_extensions import TypeVar, Unpack

from cavvy._connection import Connection
from cavvy._events import Result
from cavvy._harness import Harness, State, handle_of
from cavvy._images import Images, checked_images, load
from cavvy._options import CheckedOptions, Options
from cavvy._session import AsyncSession, Session, astream_of, checked, stream_of, turn_of
from cavvy._streams import AsyncEventStream, EventStream, afinish, finish
from cavvy._turn import Turn
from cavvy.errors import InvalidRequest, StateIncompatible
from cavvy.sandbox import Sandbox
from cavvy.v1.cavvy_pb2 import RunRequest
from cavvy.v1.sessions_pb2 import Caller, Handle, SessionOptions

# Without `output=` it is not bound, and so is None.
Output = TypeVar("Output", bound=BaseModel | None, default=None)


@overload
def agent(
    harness: Harness | str,
    prompt: str,
    *,
    sandbox: Sandbox,
    stream: Literal[False] = False,
    images: Images = (),
    output: type[Output] | None = None,
    **options: Unpack[Options],
) -> Result[Output]: ...
@overload
def agent(
    harness: Harness | str,
    prompt: str,
    *,
    sandbox: Sandbox,
    stream: Literal[True],
    images: Images = (),
    output: type[Output] | None = None,
    **options: Unpack[Options],
) -> EventStream[Output]: ...
@overload
def agent(
    harness: Harness | str,
    prompt: str,
    *,
    sandbox: Sandbox,
    stream: bool,
    images: Images = (),
    output: type[Output] | None = None,
    **options: Unpack[Options],
) -> Result[Output] | EventStream[Output]: ...
def agent(
    harness: Harness | str,
    prompt: str,
    *,
    sandbox: Sandbox | None = None,
    stream: bool = False,
    images: Images = (),
    output: type[Any] | None = None,
    **options: Unpack[Options],
) -> Result | EventStream:
    """Runs one turn of a new session, and leaves no process behind.

    It returns the `Result`, also of a turn that failed, or with `stream=True` the events. With
    `output=`, a pydantic model, the answer has to match it. `images` are pictures for the model,
    as paths or as files' contents. `Options` has the other keywords.
    """
    plan = CheckedOptions(harness, sandbox, output, options)
    turn = _only_turn(plan, prompt, images, streamed=stream)
    return stream_of(plan, turn) if stream else finish(turn)


@overload
def aagent(
    harness: Harness | str,
    prompt: str,
    *,
    sandbox: Sandbox,
    stream: Literal[False] = False,
    images: Images = (),
    output: type[Output] | None = None,
    **options: Unpack[Options],
) -> Coroutine[Any, Any, Result[Output]]: ...
@overload
def aagent(
    harness: Harness | str,
    prompt: str,
    *,
    sandbox: Sandbox,
    stream: Literal[True],
    images: Images = (),
    output: type[Output] | None = None,
    **options: Unpack[Options],
) -> AsyncEventStream[Output]: ...
@overload
def aagent(
    harness: Harness | str,
    prompt: str,
    *,
    sandbox: Sandbox,
    stream: bool,
    images: Images = (),
    output: type[Output] | None = None,
    **options: Unpack[Options],
) -> Coroutine[Any, Any, Result[Output]] | AsyncEventStream[Output]: ...
def aagent(
    harness: Harness | str,
    prompt: str,
    *,
    sandbox: Sandbox | None = None,
    stream: bool = False,
    images: Images = (),
    output: type[Any] | None = None,
    **options: Unpack[Options],
) -> Coroutine[Any, Any, Result] | AsyncEventStream:
    """As `agent`: await it, or with `stream=True` read it with `async for`."""
    plan = CheckedOptions(harness, sandbox, output, options)
    turn = _only_turn(plan, prompt, images, streamed=stream)
    return astream_of(plan, turn) if stream else afinish(turn)


def agent_session(
    harness: Harness | str,
    *,
    sandbox: Sandbox | None = None,
    output: type[Output] | None = None,
    **options: Unpack[Options],
) -> Session[Output]:
    """Opens a session of several turns. It needs `sandbox`, and takes the keywords of `agent`."""
    return Session(CheckedOptions(harness, sandbox, output, options)).start()


def aagent_session(
    harness: Harness | str,
    *,
    sandbox: Sandbox | None = None,
    output: type[Output] | None = None,
    **options: Unpack[Options],
) -> AsyncSession[Output]:
    """As `agent_session`."""
    return AsyncSession(CheckedOptions(harness, sandbox, output, options))


def agent_resume(
    state: State | bytes | str,
    *,
    sandbox: Sandbox | None = None,
    output: type[Output] | None = None,
    **options: Unpack[Options],
) -> Session[Output]:
    """Opens a session again, from a `State` or its dump. In another folder it makes a fork.

    Its settings hold unless they are given anew. Functions and `output=` have to be given again.
    """
    return Session(*_resumed(state, sandbox, output, options)).start()


def aagent_resume(
    state: State | bytes | str,
    *,
    sandbox: Sandbox | None = None,
    output: type[Output] | None = None,
    **options: Unpack[Options],
) -> AsyncSession[Output]:
    """As `agent_resume`."""
    return AsyncSession(*_resumed(state, sandbox, output, options))


def _only_turn(plan: CheckedOptions, prompt: str, images: Images, *, streamed: bool) -> Turn:
    options, prompt, images = plan.options, checked(prompt), checked_images(images)
    answerable = streamed or options.get("on_approval") or options.get("on_ask")
    if options.get("permissions") == "ask" and not answerable:
        raise InvalidRequest("permissions='ask' needs on_approval=, stream=True or on_ask=")
    of_turn, key = plan.of_turn(streamed=streamed), options.get("idempotency_key")

    def request(caller: Caller) -> RunRequest:
        settings = SessionOptions()
        settings.MergeFrom(plan.of_session())
        settings.MergeFrom(of_turn)
        return RunRequest(
            prompt=prompt, images=load(images), options=settings, caller=caller, idempotency_key=key
        )

    turn = turn_of(plan, Connection(plan.where), "Run", request)
    turn.may_repeat = bool(key)
    return turn


def _resumed(
    state: State | bytes | str, sandbox: Sandbox | None, output: type[Any] | None, options: Options
) -> tuple[CheckedOptions, Handle]:
    if isinstance(state, bytes | bytearray | str):
        state = State.loads(state)
    if not isinstance(state, State):
        raise TypeError(f"state must be a State or its dump, not {type(state).__name__}")
    plan = CheckedOptions(
        state.harness, sandbox or Sandbox(state.workdir), output, options, state.model
    )
    if not (state.session_id or state.native_session_id):
        raise StateIncompatible("the state has neither a session_id nor a native_session_id")
    if output is None:
        plan.settings.reset.append("output_schema")
    return plan, handle_of(state)
