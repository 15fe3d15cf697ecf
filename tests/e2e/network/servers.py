"""Serves the current folder, and plays a company's proxy in front of it. Prints the ports.

127.0.0.2 is not among the addresses that a sandbox keeps from its proxy, as 127.0.0.1 is.
"""

import base64
import http.server
import json
import socket
import ssl
import sys
import threading
import urllib.parse


class Files(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


class Proxy(Files):
    """Leads every host to the servers here, and notes what it is asked."""

    def admits(self):
        with open("proxy.log", "a") as log:
            print(self.command, self.path, file=log)
        known = "Basic " + base64.b64encode(b"me:pass@word").decode()
        if self.headers["Proxy-Authorization"] == known:
            return True
        self.send_error(407)
        return False

    def do_GET(self):
        if self.admits():
            self.path = urllib.parse.urlsplit(self.path).path
            super().do_GET()

    def do_CONNECT(self):
        if self.admits():
            with socket.create_connection(("127.0.0.2", ports["tls"])) as server:
                self.send_response(200)
                self.end_headers()
                threading.Thread(target=pour, args=(self.connection, server), daemon=True).start()
                pour(server, self.connection)


def pour(source, sink):
    try:
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
    except OSError:
        pass


def serve(address, handler, tls=False):
    server = http.server.ThreadingHTTPServer((address, 0), handler)
    if tls:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain("cert.pem", "key.pem")
        server.socket = context.wrap_socket(server.socket, True, do_handshake_on_connect=False)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_address[1]


ports = {
    "local": serve("127.0.0.1", Files),
    "plain": serve("127.0.0.2", Files),
    "tls": serve("127.0.0.2", Files, tls=True),
    "proxy": serve("127.0.0.1", Proxy),
}
print(json.dumps(ports), flush=True)
sys.stdin.read()
