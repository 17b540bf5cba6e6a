"""Reading ahead in streams that cannot seek, such as pipes and decompressors."""

import io
from typing import Any, Protocol


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class Counted:
    def __init__(self, stream: Readable) -> None:
        self._stream = stream
        self.count = 0

    def read(self, size: int, /) -> bytes:
        data = self._stream.read(size)
        self.count += len(data)
        return data


class _Rejoined(io.RawIOBase):
    def __init__(self, head: bytes, rest: Readable) -> None:
        self._head = io.BytesIO(head)
        self._rest = rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def look_ahead(stream: Readable, size: int) -> tuple[bytes, io.BufferedReader]:
    """The first bytes, and a stream that still begins with them."""
    head = stream.read(size)
    return head, io.BufferedReader(_Rejoined(head, stream), size)
