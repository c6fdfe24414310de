"""Servers that keep the HTTP requests which reach them."""

import select
import socket
import socketserver
import threading
from contextlib import suppress
from typing import NamedTuple

import h11


class Seen(NamedTuple):
    target: str
    headers: dict
    body: bytes


class Tap(socketserver.ThreadingTCPServer):
    """Relays connections to `onward_port`. Without one, it answers each request with its body."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, onward_port=None):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.port, self.onward_port = self.server_address[1], onward_port
        self.url = f"http://127.0.0.1:{self.port}"
        self.seen = []
        """Without the gateway's own probes."""
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def wait_ready(self):
        return self

    def stop(self):
        self.shutdown()
        self.server_close()


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        self._parser = h11.Connection(h11.SERVER)
        with suppress(OSError):
            self._relay() if self.server.onward_port else self._echo()

    def _relay(self):
        with socket.create_connection(("127.0.0.1", self.server.onward_port)) as onward:
            while True:
                source = select.select([self.request, onward], [], [])[0][0]
                if not (data := source.recv(1 << 20)):
                    return
                if source is self.request:
                    self._read(data)
                (onward if source is self.request else self.request).sendall(data)

    def _echo(self):
        while data := self.request.recv(1 << 20):
            if seen := self._read(data):
                head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(seen.body)
                self.request.sendall(head + seen.body)

    def _read(self, data):
        """Gives the request, once it is whole."""
        self._parser.receive_data(data)
        while (event := self._parser.next_event()) is not h11.NEED_DATA:
            if isinstance(event, h11.Request):
                self._head, self._pieces = event, []
            elif isinstance(event, h11.Data):
                self._pieces.append(bytes(event.data))
            else:
                self._parser = h11.Connection(h11.SERVER)
                headers = {k.decode(): v.decode("latin-1") for k, v in self._head.headers}
                seen = Seen(self._head.target.decode(), headers, b"".join(self._pieces))
                if not headers.get("x-request-id", "").startswith("tokenside-probe"):
                    self.server.seen.append(seen)
                return seen
