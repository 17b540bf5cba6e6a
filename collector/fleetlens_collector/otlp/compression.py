"""Every compression that the Collector's exporters send, never expanded far past a limit."""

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
_SNAPPY_BEST_RATIO = 22  # three bytes copy at most 64
# The end of a frame copies the rest of its slice, so these two bound the work on a body of empty frames.
_SLICE = 2**18
_MOST_FRAMES = 4096


class _Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...

    @property
    def unused_data(self) -> bytes | None: ...

    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


def _frames(new: Callable[[], _Decompressor], body: bytes, limit: int) -> bytes:
    parts: list[bytes] = []
    position = size = 0
    for _ in range(_MOST_FRAMES):
        frame = new()
        while not frame.eof:
            piece = body[position : position + _SLICE]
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
    raise EOFError(f"it has more than {_MOST_FRAMES} frames")


def _deflate(body: bytes, limit: int) -> bytes:
    """HTTP's `deflate` means zlib, but some clients leave the wrapper out."""
    wrapped = body[0] & 15 == zlib.DEFLATED and int.from_bytes(body[:2]) % 31 == 0
    return _frames(partial(zlib.decompressobj, 15 if wrapped else -15), body, limit)


def _snappy(body: bytes, limit: int) -> bytes:
    """`snappy` is a block over HTTP, and a stream over gRPC and from older Collectors."""
    if not body.startswith(_SNAPPY_STREAM):
        size = cramjam.snappy.decompress_raw_len(body)
        if size > _SNAPPY_BEST_RATIO * len(body):
            raise EOFError("it is cut short")
        if size > limit:
            raise TooLargeError(limit)
        return bytes(cramjam.snappy.decompress_raw(body))
    room = bytearray(min(limit, _SNAPPY_BEST_RATIO * len(body)))
    try:
        return bytes(memoryview(room)[: cramjam.snappy.decompress_into(body, room)])
    except cramjam.DecompressionError as error:
        if "write whole buffer" in str(error):
            raise TooLargeError(limit) from None
        raise


_CODECS: dict[str, Callable[[bytes, int], bytes]] = {
    "gzip": partial(_frames, partial(zlib.decompressobj, 31)),
    "zstd": partial(_frames, zstd.ZstdDecompressor),
    "snappy": _snappy,
    "x-snappy-framed": _snappy,
    "deflate": _deflate,
    "zlib": _deflate,
    "lz4": partial(_frames, lz4.frame.LZ4FrameDecompressor),
}
_PLAIN = ("", "identity", "none")
ENCODINGS = tuple(_CODECS)


def check_encoding(encoding: str) -> None:
    if encoding not in _CODECS and encoding not in _PLAIN:
        raise UnsupportedError(f"Unknown compression {encoding[:40]!r}. Use one of {', '.join(ENCODINGS)}.")


def decompress(encoding: str, body: bytes, limit: int) -> bytes:
    check_encoding(encoding)
    if len(body) > limit:
        raise TooLargeError(limit)
    if encoding in _PLAIN or not body:
        return body
    try:
        return _CODECS[encoding](body, limit)
    except (EOFError, zlib.error, zstd.ZstdError, cramjam.DecompressionError, RuntimeError) as error:
        # RuntimeError is what lz4 raises.
        raise MalformedError(f"Not valid {encoding} data: {error}.") from None
