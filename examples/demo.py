"""Starts a sidecar, and renders a chat and a chat with an image over gRPC."""

import io

from PIL import Image
from rich.console import Console

from tokenside.cli.servers.children import private_sidecar
from tokenside.cli.tools.show import show
from tokenside.cli.tools.target import Target
from tokenside.client import RenderClient
from tokenside.v1.request_pb2 import Chat, ContentPart, Media, Message

picture = io.BytesIO()
Image.effect_mandelbrot((640, 480), (-2, -1.2, 1, 1.2), 64).convert("RGB").save(picture, "jpeg")
image = ContentPart(media=Media(data=picture.getvalue(), mime_type="image/jpeg"))
question = ContentPart(text="What is this shape?")

requests = {
    "A chat, as JSON": {"messages": [{"role": "user", "content": "Why is the sky blue?"}]},
    "A chat with an image, typed": Chat(messages=[Message(role="user", parts=[image, question])]),
}
with (
    private_sidecar("HuggingFaceTB/SmolVLM-256M-Instruct") as address,
    RenderClient(address) as client,
):
    for title, request in requests.items():
        prompt = client.chat(request)
        show(Console(highlight=False, soft_wrap=True), title, prompt, Target(client))
        print("First token IDs:", prompt.token_ids[:12], "\n")
