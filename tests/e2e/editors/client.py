"""Drives an agent with the official SDK, and prints what it saw. The arguments are its command."""

import asyncio
import json
import os
import sys
from typing import Any

import acp
from acp.schema import AllowedOutcome, PermissionOption, RequestPermissionResponse, TextContentBlock


class Editor:
    def __init__(self, answer: str) -> None:
        self.answer = answer

    async def request_permission(
        self, tool_call: Any, options: list[PermissionOption], **_: Any
    ) -> RequestPermissionResponse:
        print(json.dumps(["asked", tool_call.title]))
        [chosen] = [option.option_id for option in options if option.kind == self.answer]
        outcome = AllowedOutcome(outcome="selected", option_id=chosen)
        return RequestPermissionResponse(outcome=outcome)

    async def session_update(self, update: Any, **_: Any) -> None:
        if update.session_update == "user_message_chunk":
            print(json.dumps(["replayed", update.content.text]))


async def turn(session: str | None, opening: str, answer: str) -> str:
    """Runs one prompt in a process of its own."""
    editor: Any = Editor(answer)
    async with acp.spawn_agent_process(editor, *sys.argv[1:], env=os.environ) as (agent, _):
        await agent.initialize(protocol_version=acp.PROTOCOL_VERSION)
        if session is None:
            session = (await agent.new_session(cwd=os.getcwd())).session_id
        else:
            await getattr(agent, opening)(session_id=session, cwd=os.getcwd())
        text = TextContentBlock(type="text", text=f"after {opening}")
        ended = await agent.prompt(session_id=session, prompt=[text])
        print(json.dumps(["ended", ended.stop_reason]))
    return session


async def main() -> None:
    session = await turn(None, "new_session", "allow_once")
    await turn(session, "resume_session", "reject_once")
    await turn(session, "load_session", "reject_once")


asyncio.run(main())
