"""Gathers one choice's output into deltas, with vLLM's tool and reasoning parsers."""

from typing import Any

from vllm.entrypoints.scale_out.token_in_token_out.protocol import ParseContext
from vllm.entrypoints.serve.utils.tool_calls_utils import resolve_finish_reason
from vllm.outputs import CompletionOutput
from vllm.renderers.online_derenderer import OnlineDerenderer

from tokenside.v1.generation_pb2 import Choice

from ...core.generation import GenerationRequest
from ..upstream.generation.requests import parse_whole_answer


class ChoiceParser:
    def __init__(self, index: int, parsers: OnlineDerenderer, request: GenerationRequest) -> None:
        self._parsers, self._prompt, self._whole = parsers, request.token_ids, request.whole
        self._chat = self._stream = None
        self._earlier_calls = 0
        if request.parse_context is not None and parsers.parser is not None:
            context = ParseContext.model_validate(request.parse_context)
            self._chat, self._earlier_calls = (
                context.to_chat_request(),
                context.history_tool_call_cnt,
            )
            if not request.whole:
                self._stream = parsers.make_stream_processor(self._chat, self._earlier_calls)
        self.pending = Choice(index=index)
        """What the choice has gained since the last reply."""

    def add(self, output: CompletionOutput) -> None:
        delta = self.pending
        delta.token_ids.extend(output.token_ids)
        delta.text += output.text
        delta.finish_reason = output.finish_reason or ""
        for candidates in output.logprobs or ():
            add = delta.logprobs.add().tokens.add
            for token, one in candidates.items():
                add(token_id=token, text=one.decoded_token, logprob=max(one.logprob, -9999.0))
        if self._stream:
            message, reason = self._stream.step(
                output.text, list(output.token_ids), output.finish_reason, self._prompt
            )
            delta.finish_reason = reason or ""
            if message:
                self._add_message(message)
        elif self._chat is None:
            delta.content = delta.text
        elif output.finish_reason:
            self._parse_whole(delta)

    def take(self) -> Choice:
        delta, self.pending = self.pending, Choice(index=self.pending.index)
        return delta

    def _parse_whole(self, delta: Choice) -> None:
        assert self._chat
        message = parse_whole_answer(
            self._parsers,
            self._chat,
            self._prompt,
            self._earlier_calls,
            delta.text,
            delta.token_ids[:],
        )
        self._add_message(message)
        delta.finish_reason = resolve_finish_reason(
            delta.finish_reason, self._chat, bool(message.tool_calls)
        )

    def _add_message(self, message: Any) -> None:
        """Takes a `DeltaMessage`, or a whole `ChatMessage`, whose calls have no index."""
        delta = self.pending
        if message.content is not None:
            delta.content += message.content
        delta.reasoning += message.reasoning or ""
        for position, call in enumerate(message.tool_calls):
            index = position if self._whole else call.index
            earlier = [part for part in delta.tool_calls if part.index == index]
            part = earlier[0] if earlier else delta.tool_calls.add(index=index)
            part.id = call.id or part.id
            if call.function:
                part.name += call.function.name or ""
                part.arguments += call.function.arguments or ""
