"""Finds the files to read, reports progress, and warns about the files that are skipped."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from fleetlens.replay.files.formats import UnknownFormatError, read_stream
from fleetlens.replay.files.requests import BrokenFileError
from fleetlens_collector.otlp.parse import Parsed
from fleetlens_collector.record import Signal
from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings.intake import LimitSettings

_STDIN = Path("-")
_EXPECTED = (
    "Fleetlens reads OTLP (protobuf, JSON or JSON Lines), bare ResourceSpans, the JSON of Jaeger, Tempo,"
    " Langfuse and Zipkin v2, the output of Python's console exporter, and lists of spans that each have a"
    " trace_id, span_id, name, start_time and end_time. Each may be plain, gzip or zstd."
)
_MAX_WARNINGS = 10  # different messages for one file


@dataclass(frozen=True)
class _File:
    path: Path
    size: int
    named: bool
    """True if the user named this file, and False if it was found in a folder."""

    def __str__(self) -> str:
        return "standard input" if self.path == _STDIN else str(self.path)

    def open(self) -> AbstractContextManager[IO[bytes]]:
        return nullcontext(sys.stdin.buffer) if self.path == _STDIN else self.path.open("rb")


def read_paths(
    paths: Sequence[Path],
    limits: LimitSettings,
    *,
    warn: Callable[[str], None],
    progress: Callable[[int, int], None],
) -> Iterator[tuple[Signal, Parsed]]:
    """Yield every request that has spans or log records. A folder's files are read in name order.

    `progress` is called with the bytes read so far and the total bytes. Raise `FleetlensError` if a file is
    broken, if a file that the user named is in no known format, or if nothing is found at all.
    """
    try:
        files = [file for path in dict.fromkeys(paths) for file in _find(path, warn)]
    except OSError as error:
        raise FleetlensError(f"Cannot read {error.filename}: {error.strerror}.") from error
    total = sum(file.size for file in files)
    done = 0
    found = False
    for file in files:
        try:
            with file.open() as stream:
                counted = _CountingReader(stream)
                for request in _read(file, counted, limits, warn):
                    found = True
                    progress(done + counted.count, max(total, done + counted.count))
                    yield request
        except OSError as error:
            raise FleetlensError(f"Cannot read {file}: {error.strerror}.") from error
        done += max(file.size, counted.count)
        progress(done, max(total, done))
    if not found:
        where = ", ".join(str(_File(path, 0, named=True)) for path in paths)
        raise FleetlensError(f"Found no spans or log records in {where}. {_EXPECTED}")


def _find(path: Path, warn: Callable[[str], None]) -> Iterator[_File]:
    if path == _STDIN:
        yield _File(path, 0, named=True)
    elif path.is_dir():
        yield from _walk(path, warn, set())
    else:
        yield _File(path, path.stat().st_size, named=True)


def _walk(folder: Path, warn: Callable[[str], None], seen: set[str]) -> Iterator[_File]:
    seen.add(os.path.realpath(folder))
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            warn(f"Skipped {path}: hidden.")
        elif path.is_file():
            yield _File(path, path.stat().st_size, named=False)
        elif not path.is_dir():
            warn(f"Skipped {path}: not a regular file.")
        elif os.path.realpath(path) not in seen:
            yield from _walk(path, warn, seen)


def _read(
    file: _File, stream: "_CountingReader", limits: LimitSettings, warn: Callable[[str], None]
) -> Iterator[tuple[Signal, Parsed]]:
    requests = 0
    places: dict[str, str] = {}
    repeats = 0
    try:
        for request in read_stream(stream, file.path.suffixes, limits):
            requests += 1
            if (message := request.parsed.message) and (message in places or len(places) >= _MAX_WARNINGS):
                repeats += 1
            elif message:
                places[message] = request.place
            if request.signal and request.parsed.items:
                yield request.signal, request.parsed
    except UnknownFormatError as error:
        if file.named:
            raise FleetlensError(f"{file}: {error} {_EXPECTED}") from None
        warn(f"Skipped {file}: {error}")
        return
    except BrokenFileError as error:
        raise FleetlensError(f"{file}, {error}") from None
    if not requests:
        warn(f"Skipped {file}: empty.")
    for number, (message, place) in enumerate(places.items(), 1):
        further = f" Further warnings in this file: {repeats}." if repeats and number == len(places) else ""
        warn(f"{file}, {place}: {message}{further}")


class _CountingReader:
    """Counts the bytes that are read, for the progress bar."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.count = 0

    def read(self, size: int, /) -> bytes:
        data = self._stream.read(size)
        self.count += len(data)
        return data
