"""Makes the calls that the broker carries out, and prints what each gives."""

import ctypes
import errno
import fcntl
import os
import pty
import signal
import stat
import subprocess
import sys
import threading
import time

libc = ctypes.CDLL(None, use_errno=True)
WRITE = os.O_WRONLY | os.O_CREAT


def show(name, call):
    try:
        print(name, call())
    except OSError as error:
        print(name, errno.errorcode[error.errno])


def opened(path, flags, mode=0o666, **where):
    fd = os.open(path, flags, mode, **where)
    wanted = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK
    found = oct(os.fstat(fd).st_mode), fcntl.fcntl(fd, fcntl.F_GETFL) & wanted
    os.close(fd)
    return found


def rename(old, new, flags):
    if libc.renameat2(-100, old.encode(), -100, new.encode(), flags):
        raise OSError(ctypes.get_errno(), "")


def opens():
    os.umask(0o027)
    os.mkdir("d")
    os.symlink("d/made", "dangling")
    os.symlink("loop", "loop")
    os.symlink("d", "to-d")
    opened("locked", WRITE, 0o444)
    for path in "f", "f", "d", "d/", "f/", "new/", "f/x", "no/x", "dangling", "loop", "to-d/../g":
        show(f"open {path}", lambda path=path: opened(path, WRITE))
    for path in "", "x" * 300, "locked", "/dev/null", "/proc/self/mem/x":
        show(f"open {path[:20]}", lambda path=path: opened(path, WRITE))
    for flag in os.O_EXCL, os.O_NOFOLLOW, os.O_APPEND | os.O_NONBLOCK, os.O_TRUNC:
        show(f"flag {flag}", lambda flag=flag: opened("dangling", WRITE | flag))
    folder = os.open("d", os.O_RDONLY)
    show("at", lambda: opened("at", WRITE, dir_fd=folder))
    show("bad at", lambda: opened("at", WRITE, dir_fd=999))
    show("read and create", lambda: opened("r", os.O_RDONLY | os.O_CREAT))
    nameless = os.open(".", os.O_TMPFILE | os.O_RDWR, 0o666)
    os.write(nameless, b"nameless")
    show("link", lambda: os.link(f"/proc/self/fd/{nameless}", "named", src_dir_fd=folder))
    own = os.open("f", os.O_RDONLY)
    for path in "/dev/fd", "/proc/self/fd", "/proc/thread-self/fd", f"/proc/{os.getpid()}/fd":
        show("reopen", lambda path=path: opened(f"{path}/{own}", os.O_RDWR))
    show("cwd", lambda: opened("/proc/self/cwd/by-cwd", WRITE))


def names():
    for path in "d", "e/", "no/e", "dangling", ".":
        show(f"mkdir {path}", lambda path=path: os.mkdir(path))
    for path in "d", "e/.", "f", "to-d/", "none", "e/":
        show(f"rmdir {path}", lambda path=path: os.rmdir(path))
    for path in "d", "f/", "none", "loop":
        show(f"unlink {path}", lambda path=path: os.unlink(path))
    for old, new in ("d", "d/in"), ("f", "d"), ("d", "f"), ("none", "x"), ("f", "f"), ("d/", "e/"):
        show(f"rename {old} {new}", lambda old=old, new=new: os.rename(old, new))
    show("no replace", lambda: rename("f", "g", 1))
    show("exchange", lambda: rename("f", "e", 2))
    show("link a link", lambda: os.link("dangling", "twin", follow_symlinks=False))
    show("link a folder", lambda: os.link("f", "folder"))
    for path, size in ("g", 9), ("f", 0), ("g", -1), ("locked", 0):
        show(f"truncate {path}", lambda path=path, size=size: os.truncate(path, size))
    show("times", lambda: (os.utime("g", ns=(1, 2)), os.stat("g").st_mtime_ns))
    show("link's times", lambda: os.utime("dangling", (3, 4), follow_symlinks=False))
    show("attribute", lambda: (os.setxattr("g", "user.a", b"\0b"), os.getxattr("g", "user.a")))
    show("no attribute", lambda: os.removexattr("g", "user.b"))
    show("node", lambda: os.mknod("node", 0o666))


def fifos():
    os.mkfifo("fifo")
    show("no reader", lambda: opened("fifo", os.O_WRONLY | os.O_NONBLOCK))
    signal.signal(signal.SIGALRM, lambda *_: os.stat("the alarm came"))
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    show("interrupted", lambda: opened("fifo", os.O_WRONLY))
    writers = [threading.Thread(target=opened, args=["fifo", os.O_WRONLY]) for _ in range(9)]
    for writer in writers:
        writer.start()
    time.sleep(0.05)
    show("beside waiting writers", lambda: opened("beside", WRITE))
    reader = os.open("fifo", os.O_RDONLY)
    for writer in writers:
        writer.join()
    os.close(reader)


def signals():
    """No call runs twice, however often a signal comes."""
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.siginterrupt(signal.SIGALRM, False)
    signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
    for _ in range(300):
        os.mkdir("once")
        os.rmdir("once")
    signal.setitimer(signal.ITIMER_REAL, 0)


def descriptors():
    """The broker holds no file open once the call has returned."""
    for _ in range(200):
        fd = os.open("program", WRITE | os.O_TRUNC, 0o755)
        os.write(fd, b"#!/bin/sh\n")
        os.close(fd)
        os.waitpid(os.posix_spawn("program", ["program"], {}), 0)
    fd = os.open("first-name", WRITE)
    os.link("first-name", "second-name")
    os.unlink("first-name")
    show("mode by a lost name", lambda: os.fchmod(fd, 0o600))


def terminal():
    child, master = pty.fork()
    if not child:
        os.write(os.open("/dev/tty", os.O_WRONLY), b"own terminal")
        os._exit(0)
    print(os.read(master, 99))


opens()
names()
fifos()
signals()
descriptors()
if "terminal" in sys.argv:
    terminal()
script = "echo out > /dev/stdout; echo piped > >(cat); wait $!; umask 77; : > private"
print(subprocess.run(["bash", "-c", script], capture_output=True, check=True))
for name in sorted(os.listdir()):
    found = os.lstat(name)
    print(name, oct(found.st_mode), stat.S_ISREG(found.st_mode) and found.st_size)
