"""OpenAI's JSON for what the generation service sends."""

from tokenside.v1.generation_pb2 import Choice, Logprob, Usage

from ..core.requests import Json


class Chat:
    """`top` is the number of alternatives that the client asked for, or None for no logprobs."""

    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, top: int | None) -> None:
        self._top = top
        self._begun: set[int] = set()

    def choice(self, index: int, choice: Choice, streaming: bool) -> Json:
        message: Json = {} if index in self._begun else {"role": "assistant"}
        self._begun.add(index)
        if choice.HasField("content") or not streaming:
            message["content"] = choice.content if choice.HasField("content") else None
        if choice.reasoning:
            message["reasoning"] = choice.reasoning
        for call in choice.tool_calls:
            function = {"name": call.name} if call.name else {}
            entry: Json = {"function": function | {"arguments": call.arguments}}
            entry |= {"id": call.id, "type": "function"} if call.id else {}
            entry |= {"index": call.index} if streaming else {}
            message.setdefault("tool_calls", []).append(entry)
        return {
            "index": index,
            "delta" if streaming else "message": message,
            "logprobs": self._logprobs(choice),
            "finish_reason": choice.finish_reason or None,
        }

    def _logprobs(self, choice: Choice) -> Json | None:
        if self._top is None:
            return None
        content = [
            _token(at.tokens[0]) | {"top_logprobs": [_token(one) for one in at.tokens[: self._top]]}
            for at in choice.logprobs
        ]
        return {"content": content}


class Completion:
    whole_object = chunk_object = "text_completion"

    def __init__(self, top: int | None) -> None:
        self._top = top
        self._offsets: dict[int, int] = {}

    def choice(self, index: int, choice: Choice, streaming: bool) -> Json:
        return {
            "index": index,
            "text": choice.text,
            "logprobs": None if self._top is None else self._logprobs(index, choice),
            "finish_reason": choice.finish_reason or None,
        }

    def _logprobs(self, index: int, choice: Choice) -> Json:
        chosen, offsets = [at.tokens[0] for at in choice.logprobs], []
        for token in chosen:
            offsets.append(self._offsets.get(index, 0))
            self._offsets[index] = offsets[-1] + len(token.text)
        return {
            "tokens": [token.text for token in chosen],
            "token_logprobs": [token.logprob for token in chosen],
            # Least likely first, so that of two tokens with one text the likelier stays.
            "top_logprobs": [
                {t.text: t.logprob for t in at.tokens[::-1]} for at in choice.logprobs
            ],
            "text_offset": offsets,
        }


def usage(parts: list[Usage]) -> Json:
    prompt = sum(part.prompt_tokens for part in parts)
    completion = sum(part.completion_tokens for part in parts)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(part.cached_tokens for part in parts)},
    }


def _token(token: Logprob) -> Json:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.text.encode())}
