"""The snippets of the docs are run as they stand there."""

import os
import re
import subprocess
import sys
from pathlib import Path

from world import BUILT, REPOSITORY, call, shell, text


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


def test_the_guides_worker_turns_an_issue_into_a_patch_once(world):
    checkout, issues, patches = world.workdir, world.folder(), world.folder()
    (checkout / "greet.sh").write_text("echo Helo\n")
    (checkout / "test.sh").write_text("sh greet.sh | grep Hello\n")
    (issues / "12.txt").write_text("The greeting is misspelt.")
    model = world.model(
        call("read_issue", number=12),
        shell("sed -i s/Helo/Hello/ greet.sh"),
        text('{"title": "Spell the greeting correctly"}'),
    )
    programs = world.folder()
    (programs / "cavvy").symlink_to(BUILT / "cavvy")
    os.environ["PATH"] += f":{programs}"
    [worker] = snippets("guides/issue-to-patch.md", "python")
    # The script has no reply left for the second run.
    for _ in range(2):
        process = world.spawn([sys.executable, "-c", worker, checkout, issues, patches])
        assert process.stdout.read() == "issue 12: Spell the greeting correctly\n"
        assert (patches / "12.patch").read_text().endswith("-echo Helo\n+echo Hello\n")
    assert model.heard("The greeting is misspelt.")
    assert (checkout / "greet.sh").read_text() == "echo Helo\n"
