"""Remembers the turn and the media that vLLM parses from each message of a conversation."""

from operator import attrgetter
from typing import Any

import msgspec
from msgspec.structs import replace
from vllm.renderers import BaseRenderer, ChatParams

from .....core.fast_paths import StepAside
from .....core.requests import Json
from .....core.weigh import weigh
from ....upstream.conversations.conversation import Conversation, content_format
from ....upstream.conversations.message_reader import MediaItem, MessageReader
from ....upstream.conversations.messages import Message
from ....upstream.conversations.plain_messages import plain_turn
from ....upstream.media.unread_file import File, UnreadFile, is_undecoded
from ...memory.compare import equal_items, same
from ...memory.conversation_cache import CachedConversation
from ...run import Run

_ITEM_BYTES = 3000  # Apart from its file.
_PLAIN_TURN_BYTES = 300


class _KnownTurn(msgspec.Struct, gc=False):
    turn: Json
    weight: int
    media: list[MediaItem] | None = []
    """Empty if the message has no media. None if its media must be read for each request."""
    counts_before: dict[str, int] = {}
    """The items of earlier messages. In the string format a placeholder may depend on them."""


class _LastRequest(msgspec.Struct, gc=False):
    params: ChatParams
    content_format: str
    messages: list[Message]
    parsed: list[_KnownTurn]
    with_media: list[int]
    """The indexes of the messages that have media."""
    result: Conversation


class KnownTurns:
    def __init__(self, renderer: BaseRenderer) -> None:
        self._renderer = renderer

    def converse(
        self, messages: list[Message], params: ChatParams, cached: CachedConversation, run: Run
    ) -> Conversation:
        last: _LastRequest | None = cached.recall(self)
        is_alike = last and last.params is params
        format_name = (
            last.content_format if last and is_alike else content_format(self._renderer, params)
        )
        state = _LastRequest(params, format_name, messages, [], [], Conversation([]))
        known = _reuse_unchanged(last, state, run) if last else {}
        reader = None
        for message in messages[len(state.parsed) :]:
            parsed = known.get(message)
            if parsed is None and message.is_plain:
                parsed = _parse_plain(message, format_name)
            elif parsed is None or parsed.media != []:
                reader = reader or MessageReader(self._renderer, params, format_name)
                if not (parsed and _add_known_media(parsed, format_name, reader, run)):
                    parsed = _parse_with_vllm(message, reader, run)
                if parsed.media != []:
                    state.with_media.append(len(state.parsed))
            state.parsed.append(parsed)
        turns = list(map(attrgetter("turn"), state.parsed))
        state.result = reader.conversation(turns) if reader else replace(state.result, turns=turns)
        cached.keep(self, state, sum(map(attrgetter("weight"), state.parsed)))
        return state.result


def _reuse_unchanged(
    last: _LastRequest, state: _LastRequest, run: Run
) -> dict[Message, _KnownTurn]:
    """Fills `state` with the unchanged first messages and their media. Gives the other old ones."""
    options = [
        (one.media_io_kwargs, one.mm_processor_kwargs) for one in (last.params, state.params)
    ]
    if last.content_format != state.content_format or not all(map(same, *options)):
        return {}
    count = equal_items(state.messages, last.messages)
    if last.with_media:
        media = [last.parsed[index].media for index in last.with_media]
        only_text_is_new = count > last.with_media[-1] and all(
            message.is_plain for message in state.messages[count:]
        )
        if only_text_is_new and all(_is_reusable(some, run) for some in media):
            state.with_media, state.result = last.with_media, last.result
            _note_files([item for some in media for item in some or ()], run)
        else:  # vLLM must count all the media again.
            count = min(count, last.with_media[0])
    state.parsed = last.parsed[:count]
    return dict(zip(last.messages[count:], last.parsed[count:], strict=True))


def _is_reusable(media: list[MediaItem] | None, run: Run) -> bool:
    return bool(media) and all(modality in run.media.readers for modality, _, _ in media or ())


def _note_files(media: list[MediaItem], run: Run) -> None:
    for modality, item, _ in media:
        if item is not None:
            run.media.files[modality].append(_file_of(item))


def _file_of(item: Any) -> File:
    return item.file if type(item) is UnreadFile else item.original_bytes


def _add_known_media(known: _KnownTurn, format_name: str, reader: MessageReader, run: Run) -> bool:
    """Adds a known message's media to the request. False if the message must be parsed again."""
    fits = format_name == "openai" or known.counts_before == reader.counts()
    if not (fits and known.media and _is_reusable(known.media, run)):
        return False
    for item in known.media:
        reader.add(*item)
    _note_files(known.media, run)
    return True


def _parse_plain(message: Message, format_name: str) -> _KnownTurn:
    turn = plain_turn(message.value, format_name)
    calls = turn.get("tool_calls")
    arguments = weigh(*[call["function"]["arguments"] for call in calls]) if calls else 0
    return _KnownTurn(turn, _PLAIN_TURN_BYTES + arguments)


def _parse_with_vllm(message: Message, reader: MessageReader, run: Run) -> _KnownTurn:
    before = reader.counts()
    turns, media = reader.read(message.fresh())
    if len(turns) != 1:
        raise StepAside("request")
    # Reading also parses the message's own tool arguments in place.
    weight = max(weigh(message.value, turns) - message.weight, 0)
    items = [item for _, item, _ in media if item is not None]
    if not (_is_reusable(media, run) or not media) or not all(map(is_undecoded, items)):
        return _KnownTurn(turns[0], weight, None)
    already_charged = set(map(id, run.media.attachments.values()))
    files = list(map(_file_of, items))
    weight += sum(len(file) for file in files if id(file) not in already_charged)
    return _KnownTurn(turns[0], weight + _ITEM_BYTES * len(media), media, before)
