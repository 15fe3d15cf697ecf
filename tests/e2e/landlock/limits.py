"""Runs in a sandbox without namespaces, and says what init does at its limits."""

import errno
import os
import socket
import threading
import time


def oldest_of(count: int) -> str:
    sockets = [socket.socket() for _ in range(count)]
    try:
        sockets[0].bind(("127.0.0.1", 0))
    except OSError as error:
        return errno.errorcode[error.errno or 0]
    finally:
        for each in sockets:
            each.close()
    return "the oldest binds"


def call_beside(count: int, patience: float) -> str:
    """Blocks calls on a server whose backlog is full, and makes others until one waits."""
    name = f"server-{count}"
    server, first, *clients = (socket.socket(socket.AF_UNIX) for _ in range(count + 2))
    server.bind(name)
    server.listen(0)
    first.connect(name)
    threads = [threading.Thread(target=it.connect, args=[name], daemon=True) for it in clients]
    for thread in threads:
        thread.start()
    # Nothing tells when init has taken a call, so the side that expects a wait tries for longer.
    for _ in range(3 if patience > 1 else 1000):
        time.sleep(0.03)
        other = threading.Thread(target=os.chmod, args=[name, 0o700], daemon=True)
        other.start()
        other.join(patience)
        if waits := other.is_alive():
            break
    for _ in range(count + 1):
        server.accept()
    for thread in [*threads, other]:
        thread.join()
    return "another waits" if waits else "another is answered"


for count in 512, 513:
    print(count, "sockets:", oldest_of(count))
for count, patience in (3, 60), (4, 0.3):
    print(count, "calls block:", call_beside(count, patience))
