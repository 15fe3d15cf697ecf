"""Policies, as files or as objects."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from cavvy._connection import StrPath, read_text
from cavvy.v1.policies_pb2 import PolicyFile


class Policy:
    """One `[[policy]]` table of a policy file, with the same keys. The daemon checks them.

    Policy("no_push", on="tool_call:bash", runs=["git", "push"], action="deny")
    """

    def __init__(
        self,
        name: str,
        *,
        on: str | Sequence[str],
        action: Literal["allow", "ask", "deny"],
        **keys: str | bool | float | Sequence[object] | Mapping[str, object],
    ) -> None:
        self.name = name
        phases = [on] if isinstance(on, str) else on
        table = {"name": name, "on": phases, "action": action, **keys}
        self.text = "\n".join(["[[policy]]", *_pairs(table)])


def file_of(policy: Policy | StrPath) -> PolicyFile:
    if isinstance(policy, Policy):
        return PolicyFile(name=f"Policy({policy.name!r})", text=policy.text)
    return PolicyFile(name=_full_name(Path(policy)), text=read_text(policy))


def _full_name(file: Path) -> str:
    """A file replaces an earlier one of its name, which must not depend on the current folder."""
    return os.fspath(file.parent.resolve() / file.name)


def _pairs(table: Mapping[str, object]) -> list[str]:
    return [f"{_toml(key)} = {_toml(value)}" for key, value in table.items()]


def _toml(value: object) -> str:
    if isinstance(value, str | int | float):
        # JSON's scalars are TOML's, except that TOML has no surrogates and no bare DEL.
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    if isinstance(value, Mapping):
        return f"{{{', '.join(_pairs(value))}}}"
    if isinstance(value, Sequence):
        return f"[{', '.join(map(_toml, value))}]"
    raise TypeError(f"a policy cannot hold {value!r}")
