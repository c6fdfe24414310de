"""Faults that a test can switch on in a running sidecar, long after its start-up check.

The sidecar loads this file as a tool parser plugin. The file named by PLANTED_FAULT says which
fault is on, and perhaps in which process.
"""

import os
from contextlib import contextmanager
from pathlib import Path


class Faults:
    def __init__(self, folder):
        self._file = folder / "fault"
        self._file.write_text("")
        self.flags = ("--tool-parser-plugin", __file__)
        self.env = {"PLANTED_FAULT": str(self._file)}

    @contextmanager
    def on(self, name, pid=""):
        self._file.write_text(f"{name}:{pid}")
        try:
            yield
        finally:
            self._file.write_text("")


def _is_on(name):
    fault, _, pid = Path(os.environ["PLANTED_FAULT"]).read_text().partition(":")
    return fault == name and pid in ("", str(os.getpid()))


def _wrap(owner, method):
    def replace(wrapper):
        real = getattr(owner, method)
        setattr(owner, method, lambda *args, **kwargs: wrapper(real, *args, **kwargs))

    return replace


def _plant():
    from tokenside.core.errors import RequestError
    from tokenside.providers.media.connector import RequestMedia
    from tokenside.providers.render.fast.media.layout import MediaLayout
    from tokenside.providers.render.fast.templates.jinja import JinjaTemplate
    from tokenside.providers.render.fast.tokens.tokenizer import FastTokenizer
    from tokenside.providers.render.options import OptionalFields

    @_wrap(FastTokenizer, "encode")
    def _(real, self, text, *rest):
        return real(self, "".join(text) + "wrong" if _is_on("wrong tokens") else text, *rest)

    @_wrap(JinjaTemplate, "render")
    def _(real, self, spec, conversation, *rest):
        if _is_on("template raises"):
            raise ValueError(f"cannot render {conversation.turns}")
        if _is_on("wrong text once"):
            Path(os.environ["PLANTED_FAULT"]).write_text("")
            return {"prompt": "wrong"}
        return real(self, spec, conversation, *rest)

    @_wrap(MediaLayout, "lay_out")
    def _(real, *args):
        if _is_on("wrong refusal"):
            raise RequestError("The images are too large.")
        return real(*args)

    # The next two are outside the fast paths. The second runs inside a call of vLLM's.
    @_wrap(OptionalFields, "add_fields")
    def _(real, self, results, request, parsed, run):
        if _is_on("own code raises") and b"secret" in request.body:
            raise ValueError(f"cannot finish {request.body}")
        return real(self, results, request, parsed, run)

    @_wrap(RequestMedia, "is_at_hand")
    def _(real, self, url):
        if _is_on("connector raises") and self.files["image"]:
            self.attachments, url = None, "attachment:0"
        return real(self, url)


if "PLANTED_FAULT" in os.environ:
    _plant()
