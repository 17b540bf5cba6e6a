"""Timers for connections, and a way to close one without losing the last reply."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta


class Timer:
    """Holds one pending action. Setting another replaces it."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._handle: asyncio.TimerHandle | None = None

    def set(self, delay: timedelta, action: Callable[[], None]) -> None:
        self.clear()
        self._handle = self._loop.call_later(delay.total_seconds(), action)

    def clear(self) -> None:
        if self._handle:
            self._handle.cancel()
            self._handle = None


def stop_writing(transport: asyncio.Transport) -> None:
    """Tell the peer that nothing more will come, and go on reading until it closes.

    Closing a socket that has unread input resets the connection, and the peer may then lose our reply.
    The caller must discard what arrives, and must set a deadline.
    """
    if not transport.is_closing():
        transport.resume_reading()
        if transport.can_write_eof():  # TLS cannot
            with suppress(OSError):
                transport.write_eof()
