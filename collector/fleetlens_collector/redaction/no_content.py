"""Removes all content, for `redaction.store_content: false`. Only attributes known to be safe are kept."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fleetlens_collector.decoding.columns import RowGroup, SpanColumns
from fleetlens_collector.digests import Digester
from fleetlens_collector.redaction.scrubber import MARKER
from fleetlens_core.conventions.registry import attributes_without_content
from fleetlens_core.conventions.vocabulary import CONTEXT_ERROR_WORD, INVALID_TOOL_CALL_PATTERN
from fleetlens_core.model.redacted import hash_suffix
from fleetlens_core.model.step import ErrorClass
from fleetlens_core.settings import Settings

# Some SDKs put a whole log message in an event's name, so only names that look like identifiers are kept.
_SAFE_EVENT_NAME = r"^[A-Za-z0-9_.:/-]{0,100}$"

# A context-length error states the model's window, which the context detector reads. The error may also quote
# the prompt, so only phrases of three or more standard words and numbers are kept.
_CONTEXT_ERROR_PHRASE = re.compile(
    rf"\b(?![0-9]){CONTEXT_ERROR_WORD}(?:[ :()<>=+,.`]+{CONTEXT_ERROR_WORD}){{2,}}\b\)?", re.IGNORECASE
)
_INVALID_CALL = re.compile(INVALID_TOOL_CALL_PATTERN, re.IGNORECASE)
_ABOUT_SIZE = re.compile("token|context", re.IGNORECASE)
# The context detector treats a very short error, such as "400 Bad Request", as a possible overflow. So the
# replacement for a message has at most this many words if, and only if, the message did.
_SHORT_ERROR_WORDS = 3
# A fingerprint is written in letters, because the detectors that compare error messages ignore digits.
_AS_LETTERS = str.maketrans("0123456789abcdef", "ghijklmnopqrstuv")


class ContentStripper:
    """Drops unlisted attributes from spans, and replaces the error messages in spans and steps."""

    def __init__(self, settings: Settings) -> None:
        named = [*attributes_without_content(settings), *settings.redaction.keep_attributes]
        self._keys = {key for key in named if not key.endswith("*")}
        self._prefixes = tuple(key[:-1] for key in named if key.endswith("*"))
        self._digester = Digester(settings)

    def spans(self, columns: SpanColumns) -> SpanColumns:
        columns = columns.map(
            lambda group: replace(group, attributes=group.attributes.filter(self._is_kept(group)))
        )
        messages, names = columns.spans.columns["status_message"], columns.events.columns["names"]
        messages = pc.if_else(pc.equal(messages, ""), "", MARKER)
        names = pc.if_else(pc.match_substring_regex(names, _SAFE_EVENT_NAME), names, MARKER)
        return replace(
            columns,
            spans=replace(columns.spans, columns={**columns.spans.columns, "status_message": messages}),
            events=replace(columns.events, columns={**columns.events.columns, "names": names}),
        )

    def steps(self, steps: pa.Table) -> pa.Table:
        """Replace each error message with its fingerprint, because it may quote arguments or results.

        A user's id is replaced with its hash, by which the user's runs can still be found and erased.
        """
        users = [user and MARKER + hash_suffix(user) for user in steps["user_id"].to_pylist()]
        steps = steps.set_column(steps.column_names.index("user_id"), "user_id", pa.array(users, pa.string()))
        errors = zip(steps["error"].to_pylist(), steps["error_message"].to_pylist(), strict=True)
        messages = pa.array(
            [text and self._replace_message(error, text) for error, text in errors], pa.string()
        )
        return steps.set_column(steps.column_names.index("error_message"), "error_message", messages)

    def _is_kept(self, group: RowGroup) -> NDArray[np.bool_]:
        return group.attributes.keys_where(
            lambda keys: [key in self._keys or key.startswith(self._prefixes) for key in keys.to_pylist()]
        )

    def _replace_message(self, error: str, text: str) -> str:
        if error == ErrorClass.CONTEXT_LENGTH and (
            wording := [each for each in _CONTEXT_ERROR_PHRASE.findall(text) if _ABOUT_SIZE.search(each)]
        ):
            return " … ".join(wording)
        fingerprint = f"{self._digester.text(text).fingerprint % 2**64:016x}".translate(_AS_LETTERS)
        if _INVALID_CALL.search(text):
            return f"{MARKER} invalid tool call with fingerprint {fingerprint}"
        is_short = len(text.split(maxsplit=_SHORT_ERROR_WORDS)) <= _SHORT_ERROR_WORDS
        return (
            f"{MARKER} {fingerprint}" if is_short else f"{MARKER} explanation with fingerprint {fingerprint}"
        )
