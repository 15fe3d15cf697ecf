"""Reads this user's own instructions, skills and preferences, which a daemon never reads itself.

Only listed names are read, and a link is followed only to a file of the same kind, so that no
login is sent. It must do the same as client/src/user_config.rs.
"""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from cavvy.v1.sessions_pb2 import UserConfig, UserFile
from cavvy.v1.user_config import LINES

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_BYTES = 2 << 20
# What those and a prompt's pictures may have together.
MAX_WITH_PICTURES = 7 << 19
MAX_SETTINGS = 16 << 20
MAX_NAMES = 4096
MAX_DEPTH = 8
MAX_REFERENCES = 4096

_SKILL = "SKILL.md"
_NEVER_ENTERED = {"node_modules", "__pycache__", "venv"}
_TOO_LARGE = (
    "your instructions and skills pass 2 MiB, or less beside pictures; "
    "name a large skill under [skills]"
)
_STRING = r'("(?:[^"\\]|\\.)*")'


class _Place(NamedTuple):
    """A file's path in the request, and on this machine."""

    usual: str
    actual: Path

    def join(self, path: str) -> _Place:
        return _Place(os.path.normpath(os.path.join(self.usual, path)), self.actual / path)


def collect() -> UserConfig:
    it = _Collector()
    for usual, moved, *members in (words for first, *words in LINES if first == "folder"):
        variable, _, below = moved.partition("/")
        base = os.environ.get(variable)
        actual = Path(base, below) if base else Path(os.path.expanduser("~"), usual)
        for member in members:
            it.add_member(_Place(os.path.normpath(f"~/{usual}"), actual), member)
    # The list grows meanwhile.
    for place in it.references:
        it.add_matching(place)
    for _, place in sorted(it.skill_files):
        it.add(place, _read)
    files = [file for _, file in sorted(it.files.items())]
    return UserConfig(files=files, is_cut=it.names >= MAX_NAMES)


def make_room(config: UserConfig, pictures: int) -> None:
    """Leaves out the largest files, until pictures of this size fit into the same request."""
    excess = config.ByteSize() + pictures - MAX_WITH_PICTURES
    for file in sorted(config.files, key=lambda it: -len(it.content)):
        if excess > 0 and file.content:
            excess -= len(file.content)
            file.content, file.problem = b"", _TOO_LARGE


class _Collector:
    def __init__(self) -> None:
        self.files: dict[str, UserFile] = {}
        # What instructions refer to, and the other files of skills, get the room that is left.
        self.references: list[_Place] = []
        self.skill_files: list[tuple[int, _Place]] = []
        self.bytes = self.names = 0

    def add_member(self, folder: _Place, member: str) -> None:
        place = folder.join(member.strip("?/"))
        if member.startswith("?"):
            if os.path.isfile(place.actual) or self.children(place):
                self.add(place, lambda _: b"")
        elif member.endswith("/"):
            self.add_folder(place, member[:-1], [], 0)
        elif not _keys("keep", member):
            self.add_matching(place)
        elif os.path.isfile(place.actual):
            self.add(place, lambda _: self.settings(place, member))

    def add_folder(self, folder: _Place, kind: str, skill: list[Path], depth: int) -> None:
        """`skill` has the real folders of the skill that this folder lies in."""
        if not skill and kind.startswith("skill") and os.path.exists(folder.actual / _SKILL):
            # A dotfile manager links either the folder or each file in it.
            real = _real(folder.actual / _SKILL)
            skill = [_real(folder.actual), *([real.parent] if real.name == _SKILL else [])]
        for place in self.children(folder):
            name, real = place.actual.name, _real(place.actual)
            if kind.startswith("skill"):
                is_defined = name == _SKILL
            else:
                is_defined = name.endswith(".json") if kind == "themes" else _is_document(name)
            if os.path.isdir(real) and depth < MAX_DEPTH:
                self.add_folder(place, kind, skill, depth + 1)
            elif is_defined:
                self.add_text(place)
            elif skill and os.path.isfile(real):
                if _is_document(real.name) or any(map(real.is_relative_to, skill)):
                    self.skill_files.append((real.stat().st_size, place))
                else:
                    self.refuse(place, "it is a link out of its skill")

    def children(self, folder: _Place) -> list[_Place]:
        try:
            with os.scandir(folder.actual) as entries:
                names = sorted(it.name for it in islice(entries, MAX_NAMES - self.names))
        except OSError:
            return []
        self.names += len(names)
        names = [it for it in names if it.isprintable() and it not in _NEVER_ENTERED]
        return [folder.join(name) for name in names if not name.startswith(".")]

    def add_matching(self, place: _Place) -> None:
        """Adds a text, or all those that match one `*` in its name."""
        start, star, end = place.actual.name.partition("*")
        if not star:
            self.add_text(place)
            return
        for found in self.children(_Place(os.path.dirname(place.usual), place.actual.parent)):
            if found.actual.name.startswith(start) and found.actual.name.endswith(end):
                self.add_text(found)

    def add_text(self, place: _Place) -> None:
        if place.usual in self.files or not os.path.isfile(place.actual):
            return
        real = _real(place.actual)
        if not _is_document(real.name) and not real.name.endswith(place.actual.name):
            self.refuse(place, "it is a link to a file of another kind")
            return
        self.add(place, _read)
        text = self.files[place.usual].content.decode(errors="replace")
        # The daemon decides which of these are imports.
        for word in text.replace("\\ ", "\0").split():
            if (word := word.lstrip("*_(")).startswith("@"):
                self.refer(place, word[1:].partition("#")[0].rstrip(".,;:!?)*").replace("\0", " "))

    def settings(self, place: _Place, name: str) -> bytes:
        content = _read(place.actual, MAX_SETTINGS)
        try:
            text = content.decode("utf-8-sig").strip()
            if name.endswith(".toml") or not text:
                everything = tomllib.loads(text)
            else:
                for extra in [r"//[^\n]*|/\*.*?\*/", r",(?=\s*[}\]])"]:
                    text = re.sub(f"{_STRING}|{extra}", r"\1", text, flags=re.DOTALL)
                everything = {**json.loads(text)}
        except (ValueError, TypeError, RecursionError):
            raise OSError("it has a syntax error") from None
        for outer, fields in list(everything.items()):
            if isinstance(fields, dict):
                everything.update({f"{outer}.{inner}": value for inner, value in fields.items()})
        kept = {key: everything[key] for key in _keys("keep", name) if key in everything}
        for value in _strings(kept):
            for path in [*re.findall(r"\{file:([^}]*)\}", value), value]:
                self.refer(place, path)
        kept.update({key: True for key in _keys("name", name) if everything.get(key)})
        return json.dumps(kept, default=str).encode()

    def refer(self, origin: _Place, path: str) -> None:
        """Notes a document. A relative path starts beside `origin`, or beside its link's target."""
        if not _is_document(path) or len(self.references) >= MAX_REFERENCES:
            return
        if path.startswith("~/"):
            self.references.append(_Place(os.path.normpath(path), Path(os.path.expanduser(path))))
            return
        linked = _real(origin.actual).parent / path
        actual = linked if os.path.exists(linked) else origin.actual.parent / path
        usual = os.path.normpath(os.path.join(os.path.dirname(origin.usual), path))
        self.references.append(_Place(usual, actual))

    def add(self, place: _Place, read: Callable[[Path], bytes]) -> None:
        if place.usual in self.files:
            return
        try:
            content = read(place.actual)
            executable = bool(place.actual.stat().st_mode & 0o100)
        except OSError as error:
            self.refuse(place, error.strerror or str(error))
            return
        if self.bytes + len(place.usual) + len(content) > MAX_BYTES:
            self.refuse(place, _TOO_LARGE)
            return
        self.bytes += len(place.usual) + len(content)
        self.files[place.usual] = UserFile(path=place.usual, content=content, executable=executable)

    def refuse(self, place: _Place, problem: str) -> None:
        self.bytes += len(place.usual)
        self.files.setdefault(place.usual, UserFile(path=place.usual, problem=problem))


def _keys(list_name: str, file: str) -> list[str]:
    lines = (words for first, *words in LINES if first == list_name)
    return [key for names, *keys in lines if file in names.split(",") for key in keys]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _is_document(path: str) -> bool:
    return path.endswith((".md", ".mdx", ".markdown", ".txt"))


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _read(path: Path, limit: int = MAX_BYTES) -> bytes:
    if path.stat().st_size > limit:
        raise OSError(_TOO_LARGE)
    return path.read_bytes()
