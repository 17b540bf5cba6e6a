"""Decompresses request bodies, in every format that the OpenTelemetry Collector's exporters send.

Decompression stops soon after the output passes a size limit, so a small body cannot use up the memory.
"""

import sys
import zlib
from collections.abc import Callable
from functools import partial
from typing import Protocol

import cramjam
import lz4.frame

from fleetlens_collector.otlp.errors import MalformedError, TooLargeError, UnsupportedError

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

GZIP_MAGIC = b"\x1f\x8b"
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"

_SNAPPY_STREAM = b"\xff\x06\x00\x00sNaPpY"
_SNAPPY_MAX_RATIO = 22  # three compressed bytes expand to at most 64
# At the end of a frame, the decompressor copies the rest of its input. Feeding it small slices, and limiting
# the number of frames, bounds the work for a body that consists of empty frames.
_SLICE_BYTES = 2**18
_MAX_FRAMES = 4096


class _Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...

    @property
    def unused_data(self) -> bytes | None: ...

    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


def _decompress_frames(new_decompressor: Callable[[], _Decompressor], body: bytes, limit: int) -> bytes:
    """Decompress a body that consists of one or more frames, one after another."""
    parts: list[bytes] = []
    position = size = 0
    for _ in range(_MAX_FRAMES):
        frame = new_decompressor()
        while not frame.eof:
            piece = body[position : position + _SLICE_BYTES]
            if not piece:
                raise EOFError("it is cut short")
            position += len(piece)
            parts.append(frame.decompress(piece, limit + 1 - size))
            size += len(parts[-1])
            if size > limit:
                raise TooLargeError(limit)
        position -= len(frame.unused_data or b"")
        if position == len(body):
            return b"".join(parts)
    raise EOFError(f"it has more than {_MAX_FRAMES} frames")


def _deflate(body: bytes, limit: int) -> bytes:
    """In HTTP, `deflate` means the zlib format, but some clients send it without the zlib header."""
    wrapped = body[0] & 15 == zlib.DEFLATED and int.from_bytes(body[:2]) % 31 == 0
    return _decompress_frames(partial(zlib.decompressobj, 15 if wrapped else -15), body, limit)


def _snappy(body: bytes, limit: int) -> bytes:
    """Read both snappy formats: the block sent over HTTP, and the stream from gRPC and older Collectors."""
    if not body.startswith(_SNAPPY_STREAM):
        size = cramjam.snappy.decompress_raw_len(body)
        if size > _SNAPPY_MAX_RATIO * len(body):
            raise EOFError("it is cut short")
        if size > limit:
            raise TooLargeError(limit)
        return bytes(cramjam.snappy.decompress_raw(body))
    buffer = bytearray(min(limit, _SNAPPY_MAX_RATIO * len(body)))
    try:
        return bytes(memoryview(buffer)[: cramjam.snappy.decompress_into(body, buffer)])
    except cramjam.DecompressionError as error:
        if "write whole buffer" in str(error):
            raise TooLargeError(limit) from None
        raise


_CODECS: dict[str, Callable[[bytes, int], bytes]] = {
    "gzip": partial(_decompress_frames, partial(zlib.decompressobj, 31)),
    "zstd": partial(_decompress_frames, zstd.ZstdDecompressor),
    "snappy": _snappy,
    "x-snappy-framed": _snappy,
    "deflate": _deflate,
    "zlib": _deflate,
    "lz4": partial(_decompress_frames, lz4.frame.LZ4FrameDecompressor),
}
_UNCOMPRESSED = ("", "identity", "none")
ENCODINGS = tuple(_CODECS)


def check_encoding(encoding: str) -> None:
    if encoding not in _CODECS and encoding not in _UNCOMPRESSED:
        raise UnsupportedError(f"Unknown compression {encoding[:40]!r}. Use one of {', '.join(ENCODINGS)}.")


def decompress(encoding: str, body: bytes, limit: int) -> bytes:
    """Return the decompressed body. Raise `TooLargeError` if it is over `limit` bytes."""
    check_encoding(encoding)
    if len(body) > limit:
        raise TooLargeError(limit)
    if encoding in _UNCOMPRESSED or not body:
        return body
    try:
        return _CODECS[encoding](body, limit)
    except (EOFError, zlib.error, zstd.ZstdError, cramjam.DecompressionError, RuntimeError) as error:
        # RuntimeError is what lz4 raises.
        raise MalformedError(f"Not valid {encoding} data: {error}.") from None
