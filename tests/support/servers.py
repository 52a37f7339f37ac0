"""Servers for tests, all on loopback."""

import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

from tests.support import needs
from tests.support.mill import until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _answers(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


# S3 checks a condition and writes in one step. moto lets another thread in between, so that two writers can both win.
ATOMIC_MOTO = """
import threading
from moto.s3.responses import S3Response
from moto.server import main

def put_object(self, lock=threading.Lock(), real=S3Response.put_object):
    with lock:
        return real(self)

S3Response.put_object = put_object
main()
"""


@contextmanager
def moto():
    needs.costly("start servers")
    port = free_port()
    command = [sys.executable, "-c", ATOMIC_MOTO, "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            until(lambda: _answers(port))
            yield port
        finally:
            server.kill()


@contextmanager
def serving(server):
    with server:
        needs.costly("start servers")
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Relay(socketserver.ThreadingTCPServer):
    """Stands before a server and notes its requests. While `is_down()`, it cuts every connection."""

    daemon_threads = True

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.upstream, self.requests, self.is_down, self.cuts = upstream, [], lambda: False, 0
        self.url, self.heads = f"http://127.0.0.1:{self.server_address[1]}", []
        self.answer = lambda head: None  # a reply of its own, in place of the server's


class _Forward(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.upstream)) as upstream:
            threading.Thread(target=self._pump, args=(upstream, self.request), daemon=True).start()
            self._pump(self.request, upstream)

    def _pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if data.startswith((b"GET ", b"HEAD ", b"PUT ", b"POST ", b"DELETE ")):
                    self.server.requests.append(data.partition(b" HTTP")[0].decode())
                    self.server.heads.append(data.partition(b"\r\n\r\n")[0].decode().lower())
                    if reply := self.server.answer(self.server.heads[-1]):
                        source.sendall(reply)
                        source.recv(1 << 16)
                        break
                if self.server.is_down():
                    self.server.cuts += 1
                    break
                sink.sendall(data)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
