"""A small web server on loopback that serves files as a test tells it to."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MediaHost(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, address="127.0.0.1"):
        super().__init__((address, 0), _Handler)
        self.files, self.hits = [], []
        self.release = threading.Event()
        """Ends every delay."""
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def url(self, data, *, status=200, delay=0, headers=None, host=None):
        headers = {"Content-Length": len(data)} if headers is None else headers
        self.files.append((data, status, delay, headers))
        return f"http://{host or self.server_address[0]}:{self.server_port}/{len(self.files) - 1}"

    def redirect(self, target):
        return self.url(b"", status=302, headers={"Location": target})

    def __exit__(self, *_):
        self.release.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.hits.append(self.path)
        data, status, delay, headers = self.server.files[int(self.path.split("/")[1])]
        self.server.release.wait(delay)
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass
