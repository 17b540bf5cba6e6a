"""Group commit: all requests that arrive during one disk sync are written together, with the next sync."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from fleetlens_collector.otlp.errors import MalformedError
from fleetlens_collector.record import Record
from fleetlens_collector.spool.directory import SEGMENT_BYTES, Spool, SpoolFullError

_LOG = logging.getLogger(__name__)

Prepare = Callable[[list[Record]], list[Record]]


class Committer:
    """Writes records to the spool in a background thread. Use it from the receivers' event loop.

    `prepare`, if given, strips the content from the records before they are written. The queue needs no limit
    of its own, because `limits.in_flight_bytes` bounds it.
    """

    def __init__(self, spool: Spool, prepare: Prepare | None) -> None:
        self._spool = spool
        self._prepare = prepare
        self._waiting: deque[tuple[Record, asyncio.Future[None]]] = deque()
        self._writer = ThreadPoolExecutor(1, "spool")
        self._writing: asyncio.Task[None] | None = None

    def commit(self, record: Record) -> asyncio.Future[None]:
        """Queue a record. The future completes when the record is on disk, or fails with the reason."""
        loop = asyncio.get_running_loop()
        done: asyncio.Future[None] = loop.create_future()
        self._waiting.append((record, done))
        if self._writing is None:
            self._writing = loop.create_task(self._write_waiting())
        return done

    async def close(self) -> None:
        if self._writing:
            await self._writing
        self._writer.shutdown()

    async def _write_waiting(self) -> None:
        while self._waiting:
            group = []
            size = 0
            while self._waiting and size < SEGMENT_BYTES:
                group.append(self._waiting.popleft())
                size += len(group[-1][0].payload)
            await self._write_group(group)
        self._writing = None

    async def _write_group(self, group: list[tuple[Record, asyncio.Future[None]]]) -> None:
        records = [record for record, _ in group]
        error = await asyncio.get_running_loop().run_in_executor(self._writer, self._write, records)
        if isinstance(error, MalformedError) and len(group) > 1:
            # Halve the group until only the bad request fails.
            await self._write_group(group[: len(group) // 2])
            await self._write_group(group[len(group) // 2 :])
            return
        for _, done in group:
            if done.cancelled():
                continue
            if error:
                done.set_exception(type(error)(*error.args))
            else:
                done.set_result(None)

    def _write(self, records: list[Record]) -> MalformedError | SpoolFullError | None:
        try:
            prepared = self._prepare(records) if self._prepare else records
        except MemoryError:
            return SpoolFullError("Out of memory.")
        except BaseException:  # a panic in a Rust library is not an Exception
            # The request cannot be set aside either, because its content must never reach the disk.
            if len(records) == 1:
                _LOG.exception("Refused a request whose content could not be stripped.")
            return MalformedError("The content of this request could not be stripped, so it was not stored.")
        try:
            self._spool.write(prepared)
        except SpoolFullError as error:
            return error
        except MemoryError:
            return SpoolFullError("Out of memory.")
        return None
