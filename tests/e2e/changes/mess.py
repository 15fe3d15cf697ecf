"""Changes a messy folder at random, as an agent or as a person, and scans it without cavvy.

The arguments are a verb, a seed and a count. Every content that it writes is new.
"""

import contextlib
import errno
import hashlib
import json
import os
import random
import shutil
import stat
import sys

NAMES = ["a", "b", "c c"]
# The daemon under test takes a file of over 1 MiB for large.
SIZES = [20, 20, 20, 30_000, 100_000, 1_100_000]
verb, seed, count = sys.argv[1:]
chance = random.Random(seed)


def contents(who):
    return (who + b" " + chance.randbytes(8).hex().encode() + b"\n") * (chance.choice(SIZES) // 20)


def write(path, data, how="wb"):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, how) as file:
        file.write(data)


def any_path():
    return "/".join(["data"] * chance.randrange(2) + chance.choices(NAMES, k=chance.randint(1, 3)))


def known_path():
    paths = (any_path() for _ in range(20))
    return next((path for path in paths if os.path.lexists(path)), "none")


def move(source, target):
    try:
        os.rename(source, target)
    except OSError as error:
        # An overlay cannot rename a folder of its lower layer, so `mv` copies it.
        if error.errno != errno.EXDEV or os.path.lexists(target):
            raise
        shutil.move(source, target)


def overwrite(path):
    """Keeps the file's size and its time."""
    before = os.stat(path)
    write(path, b"agent", "r+b")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def act():
    one, other, new = known_path(), any_path(), contents(b"agent")
    operations = [
        lambda: write(other, new),
        lambda: write(one, new),
        lambda: write(one, new[:20], "ab"),
        lambda: overwrite(one),
        lambda: os.truncate(one, 7),
        lambda: os.remove(one),
        lambda: shutil.rmtree(one),
        lambda: move(one, other),
        lambda: move(one, known_path()),
        lambda: os.link(one, other, follow_symlinks=False),
        lambda: os.symlink("/nonexistent", other),
        lambda: os.chmod(one, chance.choice([0o700, 0o750, 0o755])),
        lambda: (write("saving", new), os.rename("saving", one)),
    ]
    chance.choice(operations)()


def set_up():
    path, cached = any_path(), f"../cache/{seed} {chance.random()}"
    if chance.randrange(4):
        write(path, contents(b"first"), "xb")
    else:
        write(cached, contents(b"first"))
        os.link(cached, path)


def write_beside():
    """The agent never touches these names."""
    write(chance.choice(["mine-", "data/mine-"]) + str(chance.randrange(3)), contents(b"mine"))


def write_among():
    """It replaces only the agent's own work, and prints the digest of what it wrote."""
    path, new = chance.choice([known_path, any_path])(), contents(b"mine")
    if os.path.lexists(path):
        with open(path, "rb") as file:
            if file.readline()[:6] != b"agent " or os.stat(path).st_nlink > 1:
                return
    write(path, new)
    print(hashlib.sha256(new).hexdigest())


def scan(folder):
    for entry in os.scandir(folder):
        path, mode, data = os.path.normpath(entry.path), entry.stat(follow_symlinks=False)[0], b""
        if stat.S_ISDIR(mode):
            yield from scan(path)
        elif stat.S_ISLNK(mode):
            data = os.readlink(path).encode()
        else:
            with open(path, "rb") as file:
                data = file.read()
        yield path, [mode, hashlib.sha256(data).hexdigest()]


if verb == "scan":
    print(json.dumps(dict(scan(seed))))
for _ in range(int(count)):
    with contextlib.suppress(OSError):
        {"act": act, "set-up": set_up, "beside": write_beside, "among": write_among}[verb]()
