"""A machine without user namespaces, in PID and network namespaces that end with standard input.

It has a daemon, the scripted model at its usual port, and servers that no sandbox should reach.
"""

import fcntl
import http.server
import os
import socket
import struct
import subprocess
import sys
import threading

role, port, daemon = sys.argv[1:]
home = os.environ["HOME"]
model, bridge = ("127.0.0.1", int(port)), home + "/model.sock"


def background(work, *args):
    threading.Thread(target=work, args=args, daemon=True).start()


def pour(source, sink):
    try:
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
    except OSError:
        pass


def listen(family, address):
    server = socket.socket(family)
    server.bind(address)
    server.listen(64)
    return server


def relay(server, family, address):
    while True:
        near, far = server.accept()[0], socket.socket(family)
        far.connect(address)
        background(pour, near, far)
        background(pour, far, near)


class Hello(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"hello from the host\n")


if role == "outside":
    background(relay, listen(socket.AF_UNIX, bridge), socket.AF_INET, model)
    namespaces = "--map-current-user --keep-caps --pid --fork --kill-child --mount-proc --net --ipc"
    again = [sys.executable, *sys.orig_argv[1:3], "inside", port, daemon]
    sys.exit(subprocess.call(["unshare", *namespaces.split(), *again]))

# The limit belongs to the user namespace that was made above, and not to the machine.
assert os.getpid() == 1
with open("/proc/sys/user/max_user_namespaces", "w") as limit:
    limit.write("0")
SIOCSIFFLAGS, SIOCSIFADDR = 0x8914, 0x8916
any_socket = socket.socket()
fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", 0x49))
second = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton("192.0.2.1"))
fcntl.ioctl(any_socket, SIOCSIFADDR, second)

background(relay, listen(socket.AF_INET, model), socket.AF_UNIX, bridge)
http.server.HTTPServer.server_bind = lambda self: self.socket.bind(self.server_address)
for address in [("127.0.0.1", 8001), ("0.0.0.0", 8002), ("127.0.0.2", 8003)]:
    background(http.server.ThreadingHTTPServer(address, Hello).serve_forever)
abstract = listen(socket.AF_UNIX, "\0host")
datagrams = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
datagrams.bind(home + "/datagram.sock")

plain = ["setpriv", "--inh-caps=-all", "--ambient-caps=-all", daemon]
with open(home + "/daemon.pid", "w") as file:
    file.write(str(subprocess.Popen(plain, stdin=subprocess.DEVNULL).pid))
sys.stdin.read()
