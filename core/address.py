"""Where a server listens."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Address:
    """A TCP host and port or, if `path` is set, a Unix socket."""

    host: str = ""
    port: int = 0
    path: str = ""

    @classmethod
    def parse(cls, text: str) -> "Address":
        if text.startswith("unix:") and (path := text[5:].removeprefix("//")):
            return cls(path=path)
        host, colon, port = text.rpartition(":")
        if not (colon and port.isascii() and port.isdigit() and int(port) < 65536) or "/" in host:
            raise ValueError(f"{text!r} is not HOST:PORT or unix:PATH")
        return cls(host.strip("[]") or "0.0.0.0", int(port))

    def __str__(self) -> str:
        if self.path:
            return f"unix:{self.path}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
