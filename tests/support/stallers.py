"""Clients that stop half-way. Each gives an object to close."""

import json
import socket
import struct
import threading
import zlib
from contextlib import suppress

import grpc

from tokenside.v1 import render_pb2 as pb

ROUTE = "/v1/chat/completions/render"
METHOD = "/tokenside.v1.RenderService/RenderChat"
CHECK, WATCH = "/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"
REFLECT = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
_DATA, _HEADERS, _SETTINGS, _PING, _WINDOW_UPDATE = 0, 1, 4, 6, 8


def gzipped(data):
    return zlib.compress(data, wbits=31)


def _posting(port, size, headers="", route=ROUTE):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(30)
    connection.connect(("127.0.0.1", port))
    head = f"POST {route} HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n{headers}"
    connection.sendall(f"{head}Content-Length: {size}\r\n\r\n".encode())
    return connection


def half_sent_http(port, body, headers=""):
    """All of the body but its last byte."""
    connection = _posting(port, len(body), headers)
    connection.sendall(body[:-1])
    return connection


def unread_http(port, body, route=ROUTE):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    connection = _posting(port, len(data), route=route)
    connection.sendall(data)
    return connection


def unread_grpc(address, body):
    """On a connection of its own. Called as a stream, the reply is read only on demand."""
    channel = grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])
    request = pb.RenderChatRequest(openai_json=json.dumps(body).encode())
    request.options.media_payload = pb.MEDIA_PAYLOAD_TENSORS
    channel.call = channel.unary_stream(METHOD)(request.SerializeToString())
    return channel


def _begin_grpc_call(address, method, settings=b""):
    """Speaks HTTP/2 by hand."""
    connection = socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])), 30)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # As gRPC's clients do.
    fields = {":method": "POST", ":scheme": "http", ":path": method, ":authority": "a"}
    fields |= {"content-type": "application/grpc", "te": "trailers"}
    block = b"".join(
        b"\0" + bytes([len(key)]) + key.encode() + bytes([len(value)]) + value.encode()
        for key, value in fields.items()
    )
    connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + _frame(_SETTINGS, 0, 0, settings))
    connection.sendall(_frame(_HEADERS, 4, 1, block))
    return connection


class DeafGrpcCall:
    """Sends its message and answers pings, but leaves the server no room for any reply."""

    def __init__(self, address, method, message=b""):
        no_window = struct.pack(">HI", 4, 0)
        self._connection = _begin_grpc_call(address, method, no_window)
        self._connection.settimeout(None)
        self._connection.sendall(_frame(_DATA, 1, 1, struct.pack(">BI", 0, len(message)) + message))
        self.is_closed_by_the_server = threading.Event()
        threading.Thread(target=self._stay_connected, daemon=True).start()

    def _stay_connected(self):
        with suppress(OSError, struct.error), self._connection.makefile("rb") as incoming:
            while True:
                kind, flags, _, data = _read_frame(incoming)
                if kind in (_PING, _SETTINGS) and not flags:
                    self._connection.sendall(_frame(kind, 1, 0, data if kind == _PING else b""))
        self.is_closed_by_the_server.set()

    def close(self):
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()


def half_sent_grpc(address, size, method=METHOD):
    """Sends `size` bytes of a longer message, unless it is stopped."""
    connection = _begin_grpc_call(address, method)
    connection.sendall(_frame(_DATA, 0, 1, struct.pack(">BI", 0, size + 1)))
    windows, incoming = [65535 - 5] * 2, connection.makefile("rb")  # The connection's, the call's.
    initial, piece = 65535, 16384
    while size:
        if step := min(size, piece, *windows):
            connection.sendall(_frame(_DATA, 0, 1, bytes(step)))
            size, windows = size - step, [window - step for window in windows]
            continue
        kind, flags, stream, data = _read_frame(incoming)
        if kind == _WINDOW_UPDATE:
            windows[stream] += int.from_bytes(data)
        elif kind == _SETTINGS and not flags:
            values = dict(struct.iter_unpack(">HI", data))
            windows[1] += values.get(4, initial) - initial
            initial, piece = values.get(4, initial), min(values.get(5, piece), 1 << 20)
            connection.sendall(_frame(_SETTINGS, 1, 0))
        elif kind == _HEADERS:  # A refusal.
            break
    return connection


def _frame(kind, flags, stream, data=b""):
    return len(data).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + data


def _read_frame(incoming):
    head = incoming.read(9)
    return *struct.unpack(">BBI", head[3:]), incoming.read(int.from_bytes(head[:3]))
