"""The SDK's own limits. Except in the slow tests, its clock and the daemon's outages are played."""

import asyncio
import contextlib
import fcntl
import os
import queue
import signal
import socket
import threading
import time
from pathlib import Path

import pytest

import cavvy
from cavvy import _connection, _host, _launch, _streams, _turn
from cavvy._threads import promise
from cavvy.errors import Disconnected
from cavvy.v1 import cavvy_pb2, events_pb2, sessions_pb2
from cavvy.v1.supervision_pb2 import ReplyRequest, ToolRequest
from world import DEADLINE, eventually, text

BROKEN = Disconnected("it is gone")
UNREACHABLE = cavvy.DaemonUnavailable("its runner is away", reason="UNREACHABLE")
# Faults, each with the second until which it lasts, and whether they are outlasted.
outages = pytest.mark.parametrize(
    ("faults", "is_outlasted"),
    [
        ([(BROKEN, 9.9)], True),
        ([(BROKEN, 10.1)], False),
        ([(UNREACHABLE, 59.9)], True),
        ([(UNREACHABLE, 60.1)], False),
        ([(UNREACHABLE, 20), (BROKEN, 30)], True),
    ],
)


class Clock:
    """Only the test's thread is on it. One of an earlier test may still be retrying."""

    def __init__(self):
        self.now, self.owner = 0.0, threading.current_thread()

    def monotonic(self):
        return self.now if threading.current_thread() is self.owner else time.monotonic()

    def sleep(self, seconds):
        if threading.current_thread() is self.owner:
            self.now += seconds
        else:
            time.sleep(seconds)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in [_connection, _launch, _turn]:
        monkeypatch.setattr(module, "time", clock)
    return clock


class Daemon(_connection.Connection):
    """Takes any call and has a turn of four events, except during its faults."""

    def __init__(self, clock=None, faults=()):
        super().__init__({"socket": "unused"})
        self.clock, self.faults, self.taken = clock, faults, queue.Queue()

    def check(self):
        for error, end in self.faults:
            if self.clock.now < end:
                raise error.with_traceback(None)

    def call(self, method, request, answer, **options):
        self.check()
        self.taken.put(request)

    def stream(self, method, request, answer, **options):
        self.check()
        return Events(self, request.from_seq)


class Events:
    def __init__(self, daemon, first):
        self.daemon, self.first, self.headers = daemon, first, {}

    def __iter__(self):
        for seq in range(self.first, 5):
            if seq == 3:
                self.daemon.check()
            yield events_pb2.Event(seq=seq, done={} if seq == 4 else None)

    def read(self):
        return None


@outages
def test_a_stream_reconnects_for_10_seconds_or_60_after_unreachable(clock, faults, is_outlasted):
    daemon = Daemon(clock, faults)
    events = _turn.Turn(_host.Callbacks(daemon), send=None)._follow(Events(daemon, 1))
    assert [next(events).seq, next(events).seq] == [1, 2]
    if is_outlasted:
        assert [event.seq for event in events] == [3, 4]
    else:
        with pytest.raises(Disconnected, match="lost turn"):
            next(events)


@outages
def test_a_reply_is_sent_again_for_as_long(clock, faults, is_outlasted):
    daemon = Daemon(clock, faults)
    daemon.call_best_effort("Reply", ReplyRequest())
    assert daemon.taken.qsize() == int(is_outlasted)


def test_a_request_is_repeated_with_16_keys():
    class CallerBuilder:
        def caller(self, remote):
            return sessions_pb2.Caller()

        def after(self, error, caller, remote):
            return sessions_pb2.Caller(path=caller.path + "k")

    def wanting(count):
        def call(caller):
            if len(caller.path) < count:
                raise cavvy.InvalidRequest("another key", reason="MISSING_KEY")
            return "accepted"

        return Daemon().with_keys(CallerBuilder(), call)

    assert wanting(16) == "accepted"
    with pytest.raises(cavvy.InvalidRequest, match="another key"):
        wanting(17)


def test_a_daemon_has_30_seconds_to_start(clock, tmp_path):
    # The lock is another client's, which is starting the daemon.
    with (tmp_path / "start.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(cavvy.DaemonUnavailable, match="another client holds"):
            _launch._start(tmp_path / "cavvy.sock")
    assert clock.now == pytest.approx(30, abs=0.01)


def test_only_the_last_8_kib_of_a_failed_daemons_log_are_quoted(own_world):
    program = own_world.root / "bin/cavvyd"
    program.unlink()
    for size, start in [(8 << 10, "<x"), ((8 << 10) + 1, "xx")]:
        program.write_text(f"#!/bin/sh\nprintf %s '{'<':x<{size}}' >&2")
        program.chmod(0o700)
        with pytest.raises(cavvy.DaemonUnavailable) as raised:
            cavvy.sessions()
        assert str(raised.value).partition("\n")[2] == start.ljust(8 << 10, "x")


def host_of(function):
    host = _host.Callbacks(Daemon(), {("", "tool"): cavvy.Tool(function)})
    host.begin(None)
    return host


def run(host, arguments="{}"):
    host.run_tool(ToolRequest(name="tool", input_json=arguments), is_old=False)


def test_a_reply_may_have_1_mib():
    def flood(size: int):
        return "é" * (size // 2) + "x" * (size % 2)

    host = host_of(flood)
    for size, is_error in [(1 << 20, False), ((1 << 20) + 1, True)]:
        run(host, f'{{"size": {size}}}')
        reply = host.connection.taken.get(timeout=DEADLINE)
        assert (reply.is_error, len(reply.text.encode()) == size) == (is_error, not is_error)


def test_a_turn_runs_64_tools_at_once():
    begun, ends = [], threading.Semaphore(0)

    def hold():
        begun.append(None)
        ends.acquire(timeout=DEADLINE)

    host = host_of(hold)
    for _ in range(65):
        run(host)
    eventually(lambda: len(begun) >= 64)
    assert not host._permits.acquire(blocking=False)
    assert len(begun) == 64
    ends.release()
    eventually(lambda: len(begun) == 65)
    ends.release(64)
    assert not any(host.connection.taken.get(timeout=DEADLINE).is_error for _ in range(65))


class Stuck:
    """A turn whose start is interrupted, and that no cancel ends."""

    def __init__(self, interruption):
        self.interruption, self.finished, self.is_cancelled = interruption, promise(), False

    def start(self, loop=None):
        raise self.interruption

    def cancel(self):
        self.is_cancelled = True


def test_ctrl_c_waits_10_seconds_for_the_turn_to_end(clock, monkeypatch):
    monkeypatch.setattr(_streams, "wait", lambda futures, seconds: clock.sleep(seconds))
    turn = Stuck(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        _streams.finish(turn)
    assert (turn.is_cancelled, clock.now) == (True, 10)


def test_a_cancelled_task_waits_as_long(clock):
    async def main():
        asyncio.get_running_loop().time = clock.monotonic
        turn = Stuck(asyncio.CancelledError)
        task = asyncio.create_task(_streams.afinish(turn))
        for clock.now, has_ended in [(0, False), (9.9, False), (10.1, True)]:
            # Each pass of the loop runs all that is ready, and a timeout needs only a few.
            for _ in range(20):
                await asyncio.sleep(0)
            assert (turn.is_cancelled, task.cancelled()) == (True, has_ended)

    asyncio.run(main())


def test_a_timeout_may_have_100_years(world):
    world.model(text("in time"))
    assert world.agent(timeout=36500 * 86400).stop_reason == "done"


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "is_taken"), [(9, True), (11, False)])
def test_a_full_backlog_is_waited_for_for_10_seconds(own_world, seconds, is_taken):
    path, keep = own_world.root / "busy.sock", own_world.cleanup.enter_context
    busy = keep(socket.create_server(str(path), family=socket.AF_UNIX, backlog=0))
    keep(socket.socket(socket.AF_UNIX)).connect(str(path))
    with later(seconds, lambda: busy.accept()[0].close()), raises_unless(is_taken, "cannot conn"):
        _launch.VerifiedSocket(path)


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "is_answered"), [(58, True), (62, False)])
def test_a_daemon_may_be_silent_for_30_seconds_and_30_after_a_ping(own_world, seconds, is_answered):
    connection = _connection.Connection({})

    def call():
        request = cavvy_pb2.ListSessionsRequest()
        connection.call("ListSessions", request, cavvy_pb2.ListSessionsResponse)

    call()
    daemon = own_world.daemon_pid()
    os.kill(daemon, signal.SIGSTOP)
    with later(seconds, lambda: os.kill(daemon, signal.SIGCONT)):
        eventually(lambda: "State:\tT" in Path(f"/proc/{daemon}/status").read_text())
        with raises_unless(is_answered, "the connection to the daemon failed"):
            call()


@contextlib.contextmanager
def later(seconds, action):
    timer = threading.Timer(seconds, action)
    timer.start()
    try:
        yield
    finally:
        timer.join()


def raises_unless(is_fine, words):
    return contextlib.nullcontext() if is_fine else pytest.raises(cavvy.HarnessError, match=words)
