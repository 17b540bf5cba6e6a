"""Reads a sequence of JSON documents: one per line, pretty-printed, or as the elements of an array."""

import json
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, TextIO

from fleetlens.replay.files.requests import BrokenFileError
from fleetlens_collector.otlp.errors import TooLargeError

_CHUNK_CHARACTERS = 2**20
# Files that were joined with `cat` have a BOM in the middle.
_SEPARATORS = re.compile(r"[\s,\ufeff\x1e]*")
_ONE_PER_LINE = re.compile(r'\{[^\n]*"[^\n]*(\n+\{|\s*\Z)')
# An error this close to the end of a chunk may only be a number, literal or escape that continues in the next
# chunk.
_MAX_TOKEN_CHARACTERS = 32
_MAX_START_CHARACTERS = 2**13
_DECODER = json.JSONDecoder(strict=False)


class JsonDocument(NamedTuple):
    line: int
    """The line on which it starts."""
    characters: int
    value: object


class JsonDocuments:
    def __init__(self, stream: TextIO, limit: int) -> None:
        self._stream = stream
        self._limit = limit
        self._text = ""
        self._position = 0
        self._line = 1

    def __iter__(self) -> Iterator[JsonDocument]:
        """Yield the documents of a file that holds nothing else."""
        in_array = False
        while character := self._next_character():
            if character == ("]" if in_array else "["):
                in_array = not in_array
                self._position += 1
            else:
                yield self._document()
        if in_array:
            raise BrokenFileError(f"line {self._line}", "The file ends inside a JSON array.")

    def among_text(
        self, start: re.Pattern[str], on_broken: Callable[[BrokenFileError], None]
    ) -> Iterator[JsonDocument]:
        """Yield the documents that begin with `start`, and pass over all other text."""
        while True:
            if found := start.search(self._text, self._position):
                self._move_to(found.start())
                try:
                    yield self._document()
                except BrokenFileError as error:
                    on_broken(error)
                    self._move_to(self._position + 1)
            else:
                # The end of this chunk may hold the first part of a start.
                self._move_to(max(self._position, len(self._text) - _MAX_START_CHARACTERS))
                if not self._read_more():
                    return

    def _next_character(self) -> str:
        while True:
            gap = _SEPARATORS.match(self._text, self._position)
            self._move_to(gap.end() if gap else self._position)
            if self._position < len(self._text):
                return self._text[self._position]
            if not self._read_more():
                return ""

    def _document(self) -> JsonDocument:
        while True:
            try:
                document, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                incomplete = (
                    error.msg.startswith("Unterminated")
                    or len(self._text) - error.pos < _MAX_TOKEN_CHARACTERS
                )
                if incomplete and len(self._text) - self._position > self._limit:
                    raise BrokenFileError(f"line {self._line}", TooLargeError(self._limit)) from None
                if not (incomplete and self._read_more()):
                    raise self._syntax_error(error) from None
            except (RecursionError, ValueError):
                reason = "The JSON is nested too deeply, or holds a number with thousands of digits."
                raise BrokenFileError(f"line {self._line}", reason) from None
            else:
                found = JsonDocument(self._line, end - self._position, document)
                self._move_to(end)
                return found

    def _syntax_error(self, error: json.JSONDecodeError) -> BrokenFileError:
        lines_ahead = self._text.count("\n", self._position, error.pos)
        if lines_ahead and _ONE_PER_LINE.match(self._text, self._position):
            # The parser reports a truncated line at the next line, which is not the one at fault.
            return BrokenFileError(f"line {self._line}", "Not valid JSON: the line is cut short.")
        reason = f"Not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
        return BrokenFileError(f"line {self._line + lines_ahead}", reason)

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Double the buffer, so that the repeated attempts to parse a long document take linear time."""
        held = len(self._text) - self._position
        more = self._stream.read(max(_CHUNK_CHARACTERS, min(held, self._limit - held)))
        if more:
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)
