"""Runs sessions on litellm's harness: one for each line of input, which names its workdir and
its number of turns. It prints the seconds and the answer of each turn."""

import json
import sys
import time

import litellm
from litellm.harness import ClaudeCodeOptions, CodexOptions, OpenCodeOptions

runtime, model, url, key, prompt = sys.argv[1:]
# The runtimes' side requests and slow extras are off, as they are under cavvy.
CODEX = {"analytics.enabled": False, "features.plugins": False, "features.apps": False}
OPENCODE = {"snapshot": False, "lsp": False, "formatter": False}
harness, options = {
    "codex": (litellm.Harness.CODEX, CodexOptions(config=CODEX)),
    "opencode": (litellm.Harness.OPENCODE, OpenCodeOptions(config=OPENCODE)),
    "claude": (litellm.Harness.CLAUDE_CODE, ClaudeCodeOptions()),
}[runtime]


def session(workdir: str, count: int) -> list[tuple[float, str]]:
    turns, began = [], time.monotonic()
    sandbox = litellm.sandbox.local(workdir)
    with litellm.agent_session(
        harness, sandbox=sandbox, model=model, api_base=url, api_key=key, options=options
    ) as agent:
        for _ in range(count):
            answer = agent.run(prompt).text
            turns.append((time.monotonic() - began, answer))
            began = time.monotonic()
    return turns


for line in sys.stdin:
    print(json.dumps(session(*json.loads(line))), flush=True)
