"""Changes the current folder at random, and scans it with no help from cavvy.

Each argument is a step: `scan`, `change:SEED:COUNT` or `flood:EVENTS`.
"""

import contextlib
import errno
import json
import mmap
import os
import random
import shutil
import stat
import sys
import time

# There are few names, so that operations collide.
NAMES = [b"a", b"b", b"c c", b"d\n\xff"]
LINES = [b"0\n", b"1\n", b"2\r\n", b"3"]
# cavvy neither lists nor keeps what this folder holds.
AWAY = b".cache"


def scan(folder=b""):
    """Yields each path with its mode and contents. Latin-1 carries any bytes through JSON."""
    for name in os.listdir(folder or b"."):
        path = os.path.join(folder, name)
        if path in (b".git", AWAY):
            continue
        mode, contents = os.lstat(path).st_mode, b""
        if stat.S_ISDIR(mode):
            yield from scan(path)
        elif stat.S_ISLNK(mode):
            contents = os.readlink(path)
        else:
            with open(path, "rb") as file:
                contents = file.read()
        yield path.decode("latin-1"), [mode, contents.decode("latin-1")]


def write(path, text, how="wb"):
    os.makedirs(os.path.dirname(path) or b".", exist_ok=True)
    with open(path, how) as file:
        file.write(text)


def move(source, target):
    try:
        os.rename(source, target)
    except OSError as error:
        # An overlay cannot rename a folder of its lower layer, so `mv` copies it.
        if error.errno != errno.EXDEV or os.path.lexists(target):
            raise
        shutil.move(os.fsdecode(source), os.fsdecode(target))


def edit_in_place(path, byte, mapped):
    """Keeps the file's size and its time."""
    before = os.stat(path)
    if before.st_size:
        with open(path, "r+b") as file:
            if mapped:
                with mmap.mmap(file.fileno(), 0) as memory:
                    memory[:1] = byte
            else:
                file.write(byte)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def save(path, text):
    write(b"saving", text)
    os.rename(b"saving", path)


def operate(chance):
    """Links point into no folder that exists, so no operation gets through one."""

    def any_path():
        return b"/".join(chance.choices(NAMES, k=chance.randint(1, 3)))

    one = any_path()
    while chance.random() < 0.8 and not os.path.lexists(one):
        one = any_path()
    other = any_path()
    text = b"".join(chance.choices(LINES, k=chance.randrange(12)))
    away = AWAY + b"/%d" % chance.randrange(2)
    operations = [lambda: write(other, text)] * 4 + [
        lambda: write(one, text),
        lambda: write(one, text, "ab"),
        lambda: os.remove(one),
        lambda: shutil.rmtree(one),
        lambda: os.makedirs(other),
        lambda: move(one, other),
        lambda: move(one, other),
        lambda: os.link(one, other, follow_symlinks=False),
        lambda: os.symlink(b"/nonexistent/%d" % len(text), other),
        lambda: os.chmod(one, chance.choice([0o700, 0o750, 0o755])),
        lambda: edit_in_place(one, b"x", mapped=False),
        lambda: edit_in_place(one, b"m", mapped=True),
        lambda: save(one, text),
        lambda: move(one, away),
        lambda: move(away, other),
        # The pause lets the tracker see the tree halfway.
        lambda: time.sleep(0.008),
    ]
    with contextlib.suppress(OSError):
        chance.choice(operations)()


def flood(events):
    """Two files take turns, because the kernel merges an event with an equal one before it."""
    names = [b"flood0", b"flood1"]
    for name in names:
        write(name, name)
    for event in range(events):
        os.utime(names[event % 2])


for step in sys.argv[1:]:
    verb, *values = step.split(":")
    if verb == "scan":
        print(json.dumps(dict(scan())))
    elif verb == "flood":
        flood(int(values[0]))
    else:
        write(AWAY + b"/.gitignore", b"*")
        source = random.Random(values[0])
        for _ in range(int(values[1])):
            operate(source)
