"""How messages are told apart in a stream of bytes, so that damage is seen before anything is waited for."""

from __future__ import annotations

import struct
from zlib import crc32

MAX_BYTES = 1 << 30
# The request's number, the body's length, the body's checksum, and a check of those three.
_HEADER = struct.Struct("<QIIQ")
_HEADER_BYTES = _HEADER.size
_MARK = int.from_bytes(b"envherd!", "little")


class Damaged(Exception):
    """Bytes that no sound sender writes. The text is worded to follow "a reply that"."""


def frame(number: int, body: bytes) -> bytes:
    length = len(body)
    checksum = crc32(body)
    return _HEADER.pack(number, length, checksum, number ^ length ^ checksum ^ _MARK) + body


def take_frame(data: bytearray) -> tuple[int, bytes] | None:
    """Remove the first frame from what has been read, and return its number and body. None until all of it is there."""
    if len(data) < _HEADER_BYTES:
        return None
    number, length, checksum, check = _HEADER.unpack_from(data)
    if check != number ^ length ^ checksum ^ _MARK:
        raise Damaged(f"is none of envherd's: it begins with {bytes(data[:60])!r}")
    if length > MAX_BYTES:
        raise Damaged(f"claims {length:,} bytes, where the limit is {MAX_BYTES:,}")
    end = _HEADER_BYTES + length
    if len(data) < end:
        return None
    body = bytes(data[_HEADER_BYTES:end])
    del data[:end]
    if crc32(body) != checksum:
        raise Damaged("does not match its checksum")
    return number, body
