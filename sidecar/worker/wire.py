"""Protobuf's wire form, for the large fields that its own code would copy twice."""

_LONGEST_SIZE_BYTES = 5


def field(number: int, *content: bytes) -> list[bytes]:
    """A message, a string or a packed list, in pieces. The content is not copied."""
    return [field_head(number, sum(map(len, content))), *content]


def field_head(number: int, size: int) -> bytes:
    head = [_tag(number)]
    while size > 127:
        head.append(size & 127 | 128)
        size >>= 7
    return bytes((*head, size))


def number_field(number: int, value: int) -> bytes:
    return bytes((number << 3,)) + field_head(number, value)[1:]


def cut_out(message: memoryview, number: int, beside: int) -> tuple[slice, bytes] | None:
    """Where one field's content is, and the message without it.

    None unless the message is that field, and at most one numbered `beside` before or after it.
    """
    if not (first := _content_span(message, 0)):
        return None
    start, end = first
    if end == len(message):
        return (slice(start, end), b"") if message[0] == _tag(number) else None
    second = _content_span(message, end)
    if second and second[1] == len(message):
        tags = message[0], message[end]
        if tags == (_tag(number), _tag(beside)):
            return slice(start, end), bytes(message[end:])
        if tags == (_tag(beside), _tag(number)):  # Go writes the member of a oneof last.
            return slice(*second), bytes(message[:end])
    return None


def _tag(number: int) -> int:
    """Of a field that has a length. It is one byte, for numbers under 16."""
    return number << 3 | 2


def _content_span(message: memoryview, field_start: int) -> tuple[int, int] | None:
    size, start = 0, field_start + 1
    for place, byte in enumerate(message[start : start + _LONGEST_SIZE_BYTES]):
        size |= (byte & 127) << 7 * place
        if byte < 128:
            return start + place + 1, start + place + 1 + size
    return None
