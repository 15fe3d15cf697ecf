"""The manual's TypeScript example, and the checks that `make lint` runs on the console and API."""

import json
import os
import shutil
import subprocess

from console import DEFAULTS
from world import BUILT, REPOSITORY, eventually, shell, text

WEB = REPOSITORY / "daemon/web"
TOOLS = WEB / "node_modules/.bin"
NODE = shutil.which("node")


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_the_example_runs_a_turn_over_http(hub):
    world = hub
    model = world.model(shell("echo hello > hello.txt"), text("Written."))
    world.variables |= {"OPENAI_API_KEY": "dummy", "OPENAI_BASE_URL": model.url}
    host = f'[host]\nworkdirs = ["{world.workdir}"]\n'
    world.configure(DEFAULTS + host + '[remote]\nlisten = "127.0.0.1:0"\n')
    world.spawn([BUILT / "cavvyd"], env=world.variables)
    eventually(world.socket.exists)
    authority = json.loads(world.cli("token", "ca", "--json"))
    (world.root / "ca.pem").write_text(authority["pem"])
    # Releases of Node.js before 22.18 cannot read TypeScript themselves.
    example = world.root / "run-turn.mjs"
    source = REPOSITORY / "docs/examples/run-turn.mts"
    path = {"PATH": os.path.dirname(NODE)}
    run(TOOLS / "esbuild", source, f"--outfile={example}", env=path, check=True)

    def run_with(token):
        variables = {"CAVVY_SERVER": authority["server"], "CAVVY_TOKEN": token}
        variables["NODE_EXTRA_CA_CERTS"] = world.root / "ca.pem"
        return run(NODE, example, world.workdir, "Greet", env=variables)

    refused = run_with("wrong")
    assert refused.returncode == 1 and "UNAUTHENTICATED" in refused.stderr
    done = run_with(world.cli("token", "create", "example").strip())
    assert done.returncode == 0, done.stderr
    for part in ["echo hello", "changed hello.txt", "Written.", "STOP_REASON_DONE, cost 0.4"]:
        assert part in done.stdout
    assert (world.workdir / "hello.txt").read_text() == "hello\n"


def test_the_api_check_allows_a_new_field_and_refuses_a_renumbered_one(tmp_path):
    proto = shutil.copytree(REPOSITORY / "proto", tmp_path / "proto")
    events = proto / "cavvy/v1/events.proto"
    original = events.read_text()

    def check(field):
        events.write_text(original.replace("string delta = 1;", field))
        return run(REPOSITORY / "tests/breaking.sh", proto)

    assert check("string delta = 1; string more = 2;").returncode == 0
    refused = check("string delta = 2;")
    assert refused.returncode != 0 and '"delta" on message "Delta" was deleted' in refused.stdout
