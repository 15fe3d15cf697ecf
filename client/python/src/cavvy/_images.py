"""The pictures that go with a prompt."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from cavvy._connection import StrPath
from cavvy._launch import find_program
from cavvy._uploads import run_program
from cavvy.errors import InvalidRequest
from cavvy.v1.cavvy_pb2 import Image

Images = Sequence[StrPath | bytes]

# The most bytes that the API takes for the pictures of one prompt.
SIZE_LIMIT = 3 << 20


def checked_images(images: Images) -> list[StrPath | bytes]:
    if isinstance(images, str | bytes | os.PathLike):
        raise TypeError("images must be a list of paths or of files' contents")
    return list(images)


def load(images: Images) -> list[Image]:
    """Reads the pictures, and has the program `cavvy` scale down those that are too large."""
    loaded = [_read(image, place) for place, image in enumerate(images, 1)]
    if loaded and find_program("cavvy") is not None:
        _fit(loaded)
    elif sum(len(image.data) for image in loaded) > SIZE_LIMIT:
        raise InvalidRequest(
            "a prompt's pictures may have 3 MiB together; scale them down, or put the program "
            "`cavvy` on PATH, which does that"
        )
    return loaded


def _read(image: StrPath | bytes, place: int) -> Image:
    if isinstance(image, bytes):
        return Image(data=image, name=f"picture {place}")
    name = os.fsencode(image).decode(errors="replace")
    try:
        return Image(data=Path(image).read_bytes(), name=name)
    except OSError as error:
        raise InvalidRequest(f"cannot read {name}: {error.strerror}") from None


def _fit(images: list[Image]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        copies = {Path(folder, f"{place}.picture"): image for place, image in enumerate(images)}
        for path, image in copies.items():
            path.write_bytes(image.data)
        try:
            run_program(["fit-images", "--", *map(str, copies)], {})
        except InvalidRequest as error:
            message = str(error)
            for path, image in copies.items():
                message = message.replace(str(path), image.name)
            raise InvalidRequest(message) from None
        for path, image in copies.items():
            image.data = path.read_bytes()
