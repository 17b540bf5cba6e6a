"""One digest for each kind of text."""

import json
import re

import msgspec

from fleetlens_collector.digests import actions, marks
from fleetlens_collector.digests.hashes import exact_hash, sketch
from fleetlens_collector.digests.phrases import Passage, edges, split_words
from fleetlens_collector.digests.tampering import Tampering
from fleetlens_collector.digests.volatile import steady
from fleetlens_core.model.digest import PARAGRAPH, Digest, Mark
from fleetlens_core.settings import Settings

_SKETCH_REACH = 4096  # characters at either end
_LONGEST_PARSED = 65_536  # longer JSON is compared as it was written
_PER_CALL = re.compile(r"(?:tool_?call_?id|idempotency_?(?:key|token)|nonce|traceparent)", re.IGNORECASE)
_MAYBE_PER_CALL = re.compile(
    r"(?:(?:request|req|trace|call|correlation)_?id|timestamp|ts|now|attempt|retry)", re.IGNORECASE
)
_ENCODER = msgspec.json.Encoder(order="sorted", enc_hook=str)


class Digester:
    """Values are text or parsed JSON."""

    def __init__(self, settings: Settings) -> None:
        self._tampering = Tampering(settings.checks.tampering)

    def arguments(self, value: object, tool: str) -> Digest:
        sent = _written(value)
        value = _parsed(sent)
        loose = None
        if isinstance(value, dict):
            value = _without(value, _PER_CALL)
            if len(rest := _without(value, _MAYBE_PER_CALL)) < len(value):
                loose = exact_hash(_written(rest))
        said = "\n".join(map(_written, value.values())) if isinstance(value, dict) else _written(value)
        return Digest(
            fingerprint=exact_hash(_written(value).strip()),
            chars=len(sent),
            sketch=_sketch(said) if len(sent) >= PARAGRAPH else b"",
            marks=(*actions.of_call(tool, Passage(said)), *self._tampering.marks(said)),
            loose=loose,
        )

    def result(self, value: object) -> Digest:
        sent = _written(value)
        text = _written(_parsed(sent))
        passage = Passage(text)
        found = tuple(marks.of_result(passage))
        return Digest(
            fingerprint=exact_hash(steady(text)),
            chars=len(sent),
            sketch=_sketch(text) if Mark.REJECTED in found else b"",
            marks=found,
            score=marks.score(passage),
        )

    def text(self, text: str) -> Digest:
        """Ids and dates stay: in a prompt or a reply they are what it is about."""
        passage = Passage(text)
        return Digest(
            fingerprint=exact_hash(" ".join(text.split()) if len(text) <= _SKETCH_REACH else text),
            chars=len(text),
            sketch=sketch(passage.words) if passage.text is text else _sketch(text),
            marks=tuple(marks.of_reply(passage)),
            score=marks.score(passage),
        )


def _sketch(text: str) -> bytes:
    return sketch(set(split_words(edges(text, _SKETCH_REACH))))


def _without(arguments: dict[str, object], names: re.Pattern[str]) -> dict[str, object]:
    """A lone argument is what the call is about, whatever its name."""
    return {name: value for name, value in arguments.items() if not names.fullmatch(name)} or arguments


def _parsed(text: str) -> object:
    if len(text) <= _LONGEST_PARSED and text.lstrip().startswith(("{", "[")):
        try:
            return msgspec.json.decode(text)
        except (ValueError, RecursionError):
            pass
    return text


def _written(value: object) -> str:
    if isinstance(value, str):
        return value
    try:
        return _ENCODER.encode(value).decode()
    except (ValueError, TypeError):  # a lone surrogate, or keys that are not text
        return json.dumps(value, default=str)
    except RecursionError:
        return ""
