"""The snippets of the docs are run as they stand there."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import cavvy
from world import REPOSITORY, call, shell, start_fleet, text


def snippets(page, language):
    text = (REPOSITORY / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.S | re.M)


def test_a_client_generated_from_the_proto_files_runs_a_turn(own_world):
    world = own_world
    world.variables["XDG_RUNTIME_DIR"] = os.environ["XDG_RUNTIME_DIR"] = str(world.folder())
    world.socket = Path(os.environ["XDG_RUNTIME_DIR"], "cavvy/cavvy.sock")
    world.cli("ls")
    world.model(shell("touch made"), text("finished"))
    client = world.folder()
    (client / "proto").symlink_to(REPOSITORY / "proto")
    [generate] = [block for block in snippets("reference/api.md", "sh") if "grpc_tools" in block]
    path = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
    subprocess.run(["sh", "-ec", generate], cwd=client, env=path, check=True)
    [program] = snippets("reference/api.md", "python")
    origin = "import sys; print(sys.modules['cavvy.v1.cavvy_pb2'].__file__)"
    (client / "run.py").write_text(program + origin)
    process = world.spawn([sys.executable, client / "run.py"], cwd=world.workdir)
    assert process.stdout.read().splitlines() == [
        "finished",
        "STOP_REASON_DONE ['made']",
        str(client / "cavvy/v1/cavvy_pb2.py"),
    ]


def test_callers_get_exact_types(world):
    program = world.workdir / "typed.py"
    program.write_text(
        """
from pydantic import BaseModel
from typing_extensions import assert_type
from cavvy import *
from cavvy.harness import Done

class Review(BaseModel): ...

async def main(box: sandbox.Sandbox, state: State) -> None:
    assert_type(agent(Harness.CODEX, "", sandbox=box), Result[None])
    assert_type(agent(Harness.CODEX, "", sandbox=box, output=Review).output, Review | None)
    assert_type(await aagent(Harness.CODEX, "", sandbox=box, output=Review), Result[Review])
    assert_type(aagent(Harness.CODEX, "", sandbox=box, stream=True), AsyncEventStream[None])
    for event in agent(Harness.CODEX, "", sandbox=box, stream=True, output=Review):
        if isinstance(event, Done):
            assert_type(event.result, Result[Review])
    assert_type(agent_resume(state, output=Review).run(""), Result[Review])
    assert_type(agent_resume(state).detach(), State)
    assert_type(await aagent_resume(state).undo(force=True), Result[None])
    assert_type(await aagent_resume(state, output=Review).run(""), Result[Review])
    assert_type(agent("own", "", sandbox=box), Result[None])
    agent(3, "", sandbox=box)  # type: ignore[call-overload]
    agent(Harness.CODEX, "", sandbox=box, timeout="1s")  # type: ignore[call-overload]
    await aundo("id", froce=True)  # type: ignore[call-arg]
"""
    )
    process = world.spawn([sys.executable, "-m", "mypy", "--strict", program], cwd=world.workdir)
    assert process.stdout.read().startswith("Success")


def test_the_sdks_first_example_runs(world):
    world.install("codex")
    ticket = {"name": "read_ticket", "namespace": "mcp__host", "input": {"number": 12}}
    model = world.model({"items": [{"call": ticket}]}, shell("touch fix"), text('{"cause": "eof"}'))
    process = world.python(snippets("reference/python.md", "python")[0])
    assert process.stdout.read() == "done cause='eof' ['fix']\n"
    assert model.heard("drops the last line")


def test_the_guides_worker_turns_an_issue_into_a_branch_once_through_a_hub(own_world):
    world, token = own_world, "t0k3n-9f2Xq"
    served, issues, checkout = world.folder(), world.folder(), world.workdir

    def sh(script, folder):
        return subprocess.check_output(["sh", "-ec", script], cwd=folder, text=True)

    (served / "token").write_text(token)
    sh(
        """openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes \
            -subj /CN=test -keyout key.pem -out cert.pem 2>&1; cp cert.pem issued.pem""",
        served,
    )
    (checkout / "greet.sh").write_text("echo Helo\n")
    (checkout / "test.sh").write_text("sh greet.sh | grep Hello\n")
    sh(
        f"""git init -q -b main; git add .
        git -c user.name=A -c user.email=a@example.com commit -qm First
        git clone -q --bare . {served}/greeter.git""",
        checkout,
    )
    command = [sys.executable, REPOSITORY / "tests/e2e/network/servers.py"]
    server = world.spawn(command, cwd=served, stdin=subprocess.PIPE)
    port = json.loads(server.stdout.readline())["local_plain_api"]
    (issues / "12.txt").write_text("The greeting is misspelt.")
    model = world.model(
        call("read_issue", number=12),
        shell("sed -i s/Helo/Hello/ greet.sh; env; git ls-remote 2>&1"),
        text('{"title": "Spell the greeting correctly"}'),
    )
    host = f'[host]\nallow_hosts = ["localhost:{port}"]\nforward_ports = [{port}]\n'
    where = start_fleet(world, model, host)
    os.environ |= {f"CAVVY_{name.upper()}": str(value) for name, value in where.items()}
    os.environ["GIT_TOKEN"] = token

    [worker] = snippets("guides/issue-to-branch.md", "python")
    url = f"http://localhost:{port}/smart/greeter.git"
    # The script has no reply left for the second run.
    for _ in range(2):
        process = world.spawn([sys.executable, "-c", worker, url, issues])
        assert process.stdout.read() == "issue 12: pushed issue-12\n"
    assert model.heard("The greeting is misspelt.") and not model.heard("refs/heads/main")
    assert not model.heard(token)
    look = "git fsck; git log --format='%an: %s' issue-12; git show issue-12:greet.sh main:greet.sh"
    assert sh(look, served / "greeter.git").splitlines() == [
        "Issue worker: Spell the greeting correctly",
        "A: First",
        "echo Hello",
        "echo Helo",
    ]

    [session] = cavvy.sessions()
    assert cavvy.read_file(session.session_id, "greet.sh") == b"echo Hello\n"
    ran = cavvy.execute(session.session_id, ["sh", "-c", "sh test.sh; echo said >&2; exit 3"])
    assert (ran.returncode, ran.stdout, ran.stderr) == (3, b"Hello\n", b"said\n")
    made = cavvy.commit(session.session_id, "copy", bundle=checkout / "copy.bundle")
    assert (made.files, made.pushed, list(made.notices)) == (1, False, ["git_identity"])
    assert (
        sh("git fetch -q copy.bundle copy; git rev-parse FETCH_HEAD", checkout)
        == made.commit + "\n"
    )
    cavvy.remove(session.session_id)
    assert not Path(session.workdir).exists()
