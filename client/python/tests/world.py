"""A user's machine in miniature, and the words of a model's script."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from pathlib import Path

import cavvy
from cavvy import Harness

REPOSITORY = Path(__file__).resolve().parents[3]
BUILT = REPOSITORY / os.environ.get("CARGO_TARGET_DIR", "target") / "debug"
CACHE = Path(os.environ.get("CAVVY_TEST_CACHE", f"/var/tmp/cavvy-tests-{os.geteuid()}"))
KEY = "sk-dummy-5f0c1e7a9b3d"
MODEL = "openai/gpt-5.5"
DEADLINE = 120
CONFIG = """
[prices."gpt-5.5"]
input = 1000.0
output = 10000.0
"""
# What one scripted call costs at those prices.
CALL_COST = 0.2


def text(words):
    return {"items": [{"text": words}]}


def shell(command):
    return {"items": [{"shell": command}]}


def call(name, /, **arguments):
    return {"items": [{"call": {"name": name, "input": arguments}}]}


def held(reply):
    """A reply that waits for `Model.release`."""
    return {"items": [{"gate": "held"}, *reply["items"]]}


def eventually(condition):
    deadline = time.monotonic() + DEADLINE
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return found


class Model:
    def __init__(self, url, record):
        self.url, self._record = url, record

    def requests(self):
        return [json.loads(line) for line in self._record.read_text().split("\n")[:-1]]

    def heard(self, words):
        """Whether the last request holds this text."""
        return json.dumps(words)[1:-1] in json.dumps(self.requests()[-1]["body"])

    def release(self):
        gate = self.url.removesuffix("/v1") + "/gates/held"
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(gate, b"").close()


class World:
    def __enter__(self):
        assert (CACHE / "runtimes").is_dir(), "run `make test`, which fetches the runtimes"
        self.root = Path(tempfile.mkdtemp(dir=CACHE / "worlds")).resolve()
        self.home = self.root / "home"
        self.state = self.home / ".local/state/cavvy"
        self.socket = self.state / "cavvy.sock"
        (self.root / "bin").mkdir()
        (self.root / "bin/cavvyd").symlink_to(BUILT / "cavvyd")
        self.variables = {"HOME": str(self.home), "PATH": f"{self.root}/bin:/usr/bin:/bin"}
        self.configure("")
        return self

    def __exit__(self, *exception):
        if self.socket.exists():
            self.cli("shutdown", check=False)
        shutil.rmtree(self.root)

    @contextlib.contextmanager
    def entered(self):
        os.environ.update(self.variables)
        self.workdir = self.folder()
        with contextlib.ExitStack() as self.cleanup:
            yield

    def folder(self):
        return Path(tempfile.mkdtemp(dir=self.home))

    def configure(self, more):
        config = self.home / ".config/cavvy/config.toml"
        config.parent.mkdir(parents=True, exist_ok=True)
        config.write_text(more + CONFIG)

    def install(self, name):
        if (self.state / "runtimes" / name).exists():
            return
        self.state.mkdir(mode=0o700, parents=True, exist_ok=True)
        (self.state / "runtimes").mkdir(exist_ok=True)
        subprocess.run(
            ["cp", "-al", CACHE / "runtimes" / name, self.state / "runtimes"], check=True
        )

    def cli(self, *arguments, check=True):
        command = [BUILT / "cavvy", *arguments]
        done = subprocess.run(
            command, env=self.variables, capture_output=True, text=True, timeout=DEADLINE
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def spawn(self, command, **options):
        """Starts a process that ends with the test."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
        process = self.cleanup.enter_context(subprocess.Popen(command, **pipes | options))
        self.cleanup.callback(process.kill)
        return process

    def python(self, program):
        """Starts a program that has `cavvy`, and `options` for the workdir."""
        start = "from cavvy import *\noptions = dict(sandbox=sandbox.local('.'), model=%r)\n"
        return self.spawn([sys.executable, "-c", start % MODEL + program], cwd=self.workdir)

    def model(self, *replies, repeat=False):
        """Serves a script, and points the usual variables at it."""
        folder = Path(tempfile.mkdtemp(dir=self.root))
        (folder / "script").write_text(json.dumps(replies))
        command = [BUILT / "scripted-model", folder / "script", "--record", folder / "record"]
        url = self.spawn(command + ["--repeat"] * repeat, env={}).stdout.readline().strip()
        for provider in ["OPENAI", "ANTHROPIC"]:
            os.environ.update({f"{provider}_API_KEY": KEY, f"{provider}_BASE_URL": url})
        return Model(url, folder / "record")

    def options(self, **options):
        return {"sandbox": cavvy.sandbox.local(self.workdir), "model": MODEL, **options}

    def agent(self, prompt="go", **options):
        return cavvy.agent(Harness.BUILTIN, prompt, **self.options(**options))

    def aagent(self, prompt="go", **options):
        return cavvy.aagent(Harness.BUILTIN, prompt, **self.options(**options))

    def session(self, **options):
        return cavvy.agent_session(Harness.BUILTIN, **self.options(**options))

    def describe(self, session=None):
        """What the CLI says of a session, by default the latest."""
        return json.loads(self.cli("show", "--json", session or cavvy.sessions(1)[0].session_id))

    def stop_reasons(self):
        """How the turns of the latest session have ended."""
        events = self.cli("log", "--json", cavvy.sessions(1)[0].session_id).splitlines()
        return [event["stop_reason"] for event in map(json.loads, events) if "stop_reason" in event]

    def daemon_pid(self):
        with socket.socket(socket.AF_UNIX) as probe:
            probe.connect(str(self.socket))
            peer = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        return int.from_bytes(peer[:4], sys.byteorder)


def _start(world, *arguments):
    process = subprocess.Popen([BUILT / "cavvyd", *arguments], env=world.variables)
    world.cleanup.callback(process.wait)
    world.cleanup.callback(process.terminate)
    eventually(lambda: world.socket.exists() or process.poll() is not None)


def start_fleet(hub, model, config):
    """Starts a hub in this world and a runner `one` in another. Returns the way to the hub."""
    _start(hub, "hub", "--listen", "127.0.0.1:0")
    authority = json.loads(hub.cli("token", "ca", "--json"))
    (hub.root / "ca.pem").write_text(authority["pem"])
    token = hub.cli("token", "create", "python").strip()
    where = {"server": authority["server"], "ca_cert": hub.root / "ca.pem", "token": token}
    runner = hub.cleanup.enter_context(World())
    runner.cleanup = hub.cleanup
    runner.variables |= {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": model.url}
    runner.configure(config)
    _start(runner, "--join", hub.cli("token", "join").strip(), "--name", "one")
    eventually(lambda: [it for it in cavvy.runners(**where) if it.state == "online"])
    return where


class Relay:
    """A socket that leads to the daemon's, and whose connections can be cut."""

    def __init__(self, world):
        world.cli("ls")
        self.path, self._ends = world.folder() / "relay", []
        listener = world.cleanup.enter_context(
            socket.create_server(str(self.path), family=socket.AF_UNIX)
        )
        world.cleanup.callback(self.cut)
        world.cleanup.callback(listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=self._accept, args=(listener, world.socket), daemon=True).start()

    def cut(self):
        for end in self._ends.copy():
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener, target):
        with contextlib.suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.socket(socket.AF_UNIX)
                far.connect(str(target))
                self._ends += [near, far]
                for ends in [(near, far), (far, near)]:
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink):
        with source, contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)
