"""Tells from a JPEG file's markers whether it is whole, without decoding it."""

import struct

import numpy as np

from ...core.fast_paths import StepAside

_LAST_BYTES = b"\xff\xd9"
_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_HUFFMAN_FRAMES = {0xC0, 0xC1, 0xC2}
_HUFFMAN_TABLE, _END, _SCAN, _QUANTIZATION_TABLE, _RESTART_INTERVAL = 0xC4, 0xD9, 0xDA, 0xDB, 0xDD
_BETWEEN_SCANS = {_HUFFMAN_TABLE, _SCAN, _QUANTIZATION_TABLE, _RESTART_INTERVAL}
_FIRST_RESTART = 0xD0
_MOST_LATE_MARKERS = 200  # A progressive file has about twenty.
_BLOCK_BYTES = 128 << 10


def check_jpeg(data: bytes, trusts_last_bytes: bool) -> None:
    """Raises `StepAside` unless the picture is whole. Anything may follow it, such as a clip."""
    first_scan = _end_of_header(data)
    seems_whole = trusts_last_bytes and data.endswith(_LAST_BYTES)
    if not (seems_whole or _reaches_its_end(data, first_scan)):
        raise StepAside("cut_short")


def _end_of_header(data: bytes) -> int:
    position, seen = 2, set[int]()
    while _SCAN not in seen:
        if position + 4 > len(data):
            raise StepAside("odd_file")
        lead, marker, length = struct.unpack_from(">BBH", data, position)
        if lead != 0xFF or (marker in _FRAMES and seen & _FRAMES):
            raise StepAside("odd_file")
        seen.add(marker)
        position += 2 + length
    if not (seen & _HUFFMAN_FRAMES and {_HUFFMAN_TABLE, _QUANTIZATION_TABLE} <= seen):
        raise StepAside("odd_file")
    return position


def _reaches_its_end(data: bytes, position: int) -> bool:
    for _ in range(_MOST_LATE_MARKERS):
        if (position := _next_marker(data, position)) < 0:
            break
        if (marker := data[position + 1]) not in _BETWEEN_SCANS:
            return marker == _END
        position += 2 + int.from_bytes(data[position + 2 : position + 4])
    return False


def _next_marker(data: bytes, start: int) -> int:
    """In a scan, each 0xFF that begins no marker is followed by 0, 0xFF or a restart's number."""
    for at in range(start, len(data) - 1, _BLOCK_BYTES):
        block = np.frombuffer(data, np.uint8, min(_BLOCK_BYTES + 1, len(data) - at), at)
        may_be_marker = (block[:-1] == 0xFF) & (block[1:] != 0)
        if not may_be_marker[first := int(may_be_marker.argmax())]:
            continue
        if data[at + first + 1] == _END:  # As in most files. What follows it is not worth a look.
            return at + first
        places = np.flatnonzero(may_be_marker)
        seconds = block[places + 1]
        if len(markers := places[(seconds != 0xFF) & (seconds & 0xF8 != _FIRST_RESTART)]):
            return at + int(markers[0])
    return -1
