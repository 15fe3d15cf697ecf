"""Reads the deny rules of Claude Code's settings that a daemon may be unable to read."""

from __future__ import annotations

import json
import os
from pathlib import Path

from cavvy.errors import InvalidRequest


def deny_rules(uploaded: str | None) -> list[str]:
    """The user's rules, and those of a folder that is uploaded without its ignored files."""
    own = os.environ.get("CLAUDE_CONFIG_DIR") or os.path.expanduser("~/.claude")
    files = [Path(own, "settings.json")]
    if uploaded:
        files += [Path(uploaded, ".claude", n) for n in ["settings.json", "settings.local.json"]]
    return [rule for file in files if os.path.isfile(file) for rule in _read(file)]


def _read(file: Path) -> list[str]:
    try:
        match json.loads(file.read_bytes().strip() or b"{}"):
            case {"permissions": {"deny": [*rules]}} if all(isinstance(r, str) for r in rules):
                return rules
            case {"deny": _} | {"permission": {"deny": _}}:
                pass
            case {"permissions": {**permissions}} if permissions.get("deny") is None:
                return []
            case {**settings} if settings.get("permissions") is None:
                return []
        cause = 'they belong in {"permissions": {"deny": ["Tool(pattern)"]}}'
    except (OSError, ValueError) as error:
        cause = str(error)
    raise InvalidRequest(f"cannot read the deny rules of {file}: {cause}; correct the file")
