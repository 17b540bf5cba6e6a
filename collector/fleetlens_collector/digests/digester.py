"""Builds the digest of a tool's arguments, a tool's result, or a message."""

import json
import re

import msgspec
import polars as pl
from xxhash import xxh3_64_intdigest

from fleetlens_collector.digests import marks
from fleetlens_collector.digests.phrases import Passage, Phrases, both_ends, single_spaced
from fleetlens_collector.digests.repetition import repeats_itself
from fleetlens_collector.digests.replies import reply_symptom_marks
from fleetlens_collector.digests.sketches import result_sketch, sketch
from fleetlens_collector.digests.tool_calls import TamperingRules, call_marks
from fleetlens_collector.digests.user_messages import edge_hashes, name_hashes, user_marks
from fleetlens_collector.digests.volatile import without_line_numbers, without_volatile_values
from fleetlens_core.conventions.vocabulary import INVALID_TOOL_CALL_PATTERN
from fleetlens_core.model.digest import TYPED_CHARS, Digest, Mark
from fleetlens_core.model.symptom import SYMPTOM
from fleetlens_core.settings import Settings

_MAX_RESPACED_CHARS = 4096  # a longer message is hashed with its white space as it was sent
_MAX_PARSED_CHARS = 65_536  # characters; longer JSON is hashed as it was sent, without sorting its keys
# Arguments with these names differ on every call, so they are left out of the fingerprint.
_PER_CALL = re.compile(r"(?:tool_?call_?id|idempotency_?(?:key|token)|nonce|traceparent)", re.IGNORECASE)
# These may differ on every call, or may be meaningful. They are left out only of `Digest.loose`.
_MAYBE_PER_CALL = re.compile(
    r"(?:(?:request|req|trace|call|correlation)_?id|timestamp|ts|now|attempt|retry)", re.IGNORECASE
)
_PATTERN_CHARS = 2000  # a custom symptom's pattern is searched for in this much of each end of a reply
_INVALID_CALL = re.compile(INVALID_TOOL_CALL_PATTERN, re.IGNORECASE)
_INVALID_CALL_CHARS = 150  # a framework says this first; further down, it is the output of a program
_INVALID_CALL_WORDS = frozenset((b"tool", b"validation", b"invalid", b"argument", b"parameter"))
# A shell tool reports the errors of the programs that it runs, which say nothing about the call itself.
_PROGRAM_OUTPUT_WORDS = frozenset((b"traceback", b"returncode", b"exit", b"stderr", b"stdout"))
_NOT_FOUND = Phrases(("not", "found"), ("404 notfound", ""), not_after="command module")
_BASE64 = re.compile(r"(?=.{0,999}[a-z])(?=.{0,999}[A-Z])(?=.{0,999}\d)[A-Za-z0-9+/_-]{1000}")
_ENCODER = msgspec.json.Encoder(order="sorted", enc_hook=str)


def exact_hash(text: str) -> int:
    """Return a 53-bit hash, which every JSON reader can hold exactly."""
    return xxh3_64_intdigest(text.encode("utf-8", "replace")) >> 11


class Digester:
    """Builds digests. Arguments and results may be given as text or as parsed JSON."""

    def __init__(self, settings: Settings) -> None:
        self._tampering = TamperingRules(settings.checks.tampering)
        self._custom_symptoms = {
            SYMPTOM + name: f"(?i){custom.pattern}"
            for name, custom in settings.symptoms.custom.items()
            if custom.pattern
        }

    def arguments(self, value: object, tool: str) -> Digest:
        sent = _serialise(value)
        value = _parse(sent)
        loose = None
        if isinstance(value, dict):
            value = _without(value, _PER_CALL)
            if len(rest := _without(value, _MAYBE_PER_CALL)) < len(value):
                loose = exact_hash(_serialise(rest))
        values = "\n".join(map(_serialise, value.values())) if isinstance(value, dict) else _serialise(value)
        passage = Passage(values)
        return Digest(
            fingerprint=exact_hash(_serialise(value).strip()),
            chars=len(sent),
            sketch=sketch(values, passage),
            marks=(*call_marks(tool, passage), *self._tampering.marks(values)),
            loose=loose,
        )

    def result(self, value: object) -> Digest:
        sent = _serialise(value)
        text = _serialise(_parse(sent)) if isinstance(value, str) else sent
        passage = Passage(text)
        found = tuple(marks.result_marks(passage))
        if Mark.ERROR in found and _NOT_FOUND.found_in(passage):
            found += (Mark.NOT_FOUND,)
        if not passage.words.isdisjoint(_INVALID_CALL_WORDS) and _reports_invalid_call(passage, found):
            found += (Mark.INVALID_CALL,)
        if _BASE64.match(sent, len(sent) // 2):
            found += (Mark.ENCODED,)
        steady = without_volatile_values(text)
        placeless = without_line_numbers(steady)
        return Digest(
            fingerprint=exact_hash(steady),
            chars=len(sent),
            sketch=sketch(text, passage) if Mark.REJECTED in found else result_sketch(placeless, passage),
            marks=found,
            loose=None if placeless is steady else exact_hash(placeless),
            score=marks.stated_score(passage),
        )

    def text(self, text: str) -> Digest:
        """Digest a prompt or a reply. Ids and dates count here, because they say what the text is about."""
        return self._text(text, Passage(text))

    def reply(self, text: str) -> Digest:
        """Digest a reply that requests no tool, and so may be the final one."""
        passage = Passage(text)
        digest = self._text(text, passage)
        digest.marks += tuple(reply_symptom_marks(text, passage.words))
        if repeats_itself(text):
            digest.marks += (Mark.REPEATS_ITSELF,)
        if self._custom_symptoms:
            # Polars matches in linear time, so that no user's pattern can hang the collector.
            ends = pl.Series([both_ends(text, _PATTERN_CHARS).encode("utf-8", "replace").decode()])
            patterns = self._custom_symptoms.items()
            digest.marks += tuple(mark for mark, pattern in patterns if ends.str.contains(pattern).item())
        return digest

    def user_message(self, text: str) -> Digest:
        passage = Passage(text)
        digest = self._text(text, passage)
        sent = text.encode("utf-8", "replace")
        if len(rest := sent.translate(None, b"0123456789")) < len(sent):
            digest.loose = exact_hash(rest.decode())
        if len(text) <= TYPED_CHARS:
            digest.marks += tuple(user_marks(passage))
            digest.names, digest.edges = name_hashes(text), edge_hashes(text)
        return digest

    def _text(self, text: str, passage: Passage) -> Digest:
        return Digest(
            fingerprint=exact_hash(single_spaced(text) if len(text) <= _MAX_RESPACED_CHARS else text),
            chars=len(text),
            sketch=sketch(text, passage),
            marks=tuple(marks.reply_marks(passage)),
            score=marks.reply_score(passage),
        )


def _reports_invalid_call(passage: Passage, found: tuple[str, ...]) -> bool:
    opening = passage.text[:_INVALID_CALL_CHARS]
    is_error = passage.is_short or Mark.ERROR in found
    return (
        is_error and passage.words.isdisjoint(_PROGRAM_OUTPUT_WORDS) and bool(_INVALID_CALL.search(opening))
    )


def _without(arguments: dict[str, object], names: re.Pattern[str]) -> dict[str, object]:
    """Remove the arguments whose names match. If none would be left, they are the call's subject and stay."""
    if not any(map(names.fullmatch, arguments)):
        return arguments
    return {name: value for name, value in arguments.items() if not names.fullmatch(name)} or arguments


def _parse(text: str) -> object:
    if len(text) <= _MAX_PARSED_CHARS and text.lstrip().startswith(("{", "[")):
        try:
            return msgspec.json.decode(text)
        except (ValueError, RecursionError):
            pass
    return text


def _serialise(value: object) -> str:
    if isinstance(value, str):
        return value
    try:
        return _ENCODER.encode(value).decode()
    except (ValueError, TypeError):  # a lone surrogate, or keys that are not text
        return json.dumps(value, default=str)
    except RecursionError:
        return ""
