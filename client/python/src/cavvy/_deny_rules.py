"""Reads the deny rules of Claude Code's settings that a daemon may be unable to read."""

from __future__ import annotations

import json
import os
from pathlib import Path

from cavvy.errors import InvalidRequest


def deny_rules(uploaded: str | None) -> list[str]:
    """The user's rules, and those of an uploaded folder and of its repository's folders above."""
    own = os.environ.get("CLAUDE_CONFIG_DIR") or os.path.expanduser("~/.claude")
    found = _read(Path(own, "settings.json"))
    folders = _up_to_repository(Path(uploaded).resolve()) if uploaded else []
    for height, folder in enumerate(folders):
        for name in ["settings.json", "settings.local.json"]:
            rules = _read(folder / ".claude" / name)
            found += rules
            if height:
                found += filter(None, (_anchored(rule, "../" * height) for rule in rules))
    return found


def _anchored(rule: str, prefix: str) -> str | None:
    """Puts `prefix` before a path that is relative to its project. Other rules give None.

    It must do the same as `anchored` in proto/src/claude_settings.rs.
    """
    tool, _, path = rule.partition("(")
    path = path.lstrip()
    is_outside = path.startswith("..") and not path.strip("./*) ")
    is_relative = "/" in path and not is_outside and not path.startswith(("//", "~", "!", "$"))
    has_path = tool.strip().lower() in {"read", "edit", "write"}
    return f"{tool}({prefix}{path}" if has_path and is_relative else None


def _up_to_repository(folder: Path) -> list[Path]:
    folders = [folder, *folder.parents]
    top = next((at for at, it in enumerate(folders) if os.path.lexists(it / ".git")), 0)
    return folders[: top + 1]


def _read(file: Path) -> list[str]:
    if not os.path.isfile(file):
        return []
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
