"""Short ways to write requests."""

import base64
import io
import random
from functools import cache

from PIL import Image


def user(content):
    return {"role": "user", "content": content}


def chat(*messages, **fields):
    return {"messages": [user(m) if isinstance(m, str | list) else m for m in messages], **fields}


def text(value):
    return {"type": "text", "text": value}


def tool(name="weather", **fields):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    function = {"name": name, "description": "Looks it up", "parameters": schema}
    return {"type": "function", "function": function | fields}


def calls(*arguments, **fields):
    made = [
        {"id": f"call0000{n}", "type": "function", "function": {"name": "weather", "arguments": a}}
        for n, a in enumerate(arguments)
    ]
    return {"role": "assistant", "tool_calls": made, **fields}


def result(number, content="sunny", **fields):
    return {"role": "tool", "tool_call_id": f"call0000{number}", "content": content, **fields}


@cache
def prose():
    """About 450 KB of real English and code: Python's language reference."""
    from pydoc_data.topics import topics

    return "\n".join(topics.values())


def picture(size=(64, 48), mode="RGB", kind="jpeg", seed=0, **options):
    noise = Image.frombytes("RGBA", (4, 4), random.Random(seed).randbytes(64))
    image = noise.resize(size, Image.Resampling.NEAREST)
    if mode == "I;16":
        image = image.convert("I").convert(mode)
    else:
        image = (image if "A" in mode else image.convert("RGB")).convert(mode)
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def damaged_file():
    """Whole, with a sound header, but with pixels that cannot be decoded."""
    file = picture((300, 200), kind="webp", lossless=True)
    return file[:30] + b"\xff" * 30 + file[60:]


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def image(source, **fields):
    """A content part for a URL, or for a file's bytes."""
    if isinstance(source, bytes):
        source = f"data:image/png;base64,{base64.b64encode(source).decode()}"
    return {"type": "image_url", "image_url": {"url": source}, **fields}


def look(*sources, **fields):
    parts = [part for source in sources for part in (image(source), text("What is this?"))]
    return chat(parts, **{"mm_payload": "none"} | fields)


def colour(name):
    file = io.BytesIO()
    Image.new("RGB", (64, 64), name).save(file, "png")
    return file.getvalue()


def ask(*files, question="What colour is this? Answer in one word."):
    return chat([*map(image, files), text(question)])
