"""Redacts and truncates every text in a batch of spans."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from opentelemetry.proto.common.v1.common_pb2 import AnyValue

from fleetlens_collector.decoding.attributes import Attributes
from fleetlens_collector.decoding.columns import RowGroup, SpanColumns
from fleetlens_collector.redaction.clean_histories import CleanHistories
from fleetlens_collector.redaction.scrubber import MARKER, Scrubber, is_secret_key
from fleetlens_core.model.attribute_values import ValueType, restore
from fleetlens_core.settings import Settings

MAX_NAME_BYTES = 1024
"""Names, keys and other short fields are truncated to this size. A `tracestate` is at most half of it."""

_IDS = {"trace_id", "span_id", "parent_span_id", "trace_ids", "span_ids"}
_LONGEST_NUMBER = 32  # bytes; so that even a very low `limits.value_bytes` never truncates a token count
_CANNOT_BE_SECRET = (ValueType.BOOL, ValueType.EMPTY, ValueType.ABSENT)


class SpanRedactor:
    def __init__(self, settings: Settings, scrubber: Scrubber) -> None:
        self._scrubber = scrubber
        self._histories = CleanHistories(settings, scrubber)
        self._secret_keys = settings.redaction.secrets
        self._value_bytes = max(int(settings.limits.value_bytes), _LONGEST_NUMBER)

    def redact(self, columns: SpanColumns) -> SpanColumns:
        names = [
            each
            for group in columns.groups
            for each in (group.attributes.distinct_keys.dictionary, *_text_columns(group).values())
        ]
        spans = columns.spans
        columns = columns.map(lambda group: self._with_redacted_values(group, is_spans=group is spans))
        if self._scrubber.are_clean(names, min(MAX_NAME_BYTES, self._value_bytes)):
            return columns
        return columns.map(self._redact_names)

    def _redact_names(self, group: RowGroup) -> RowGroup:
        texts = {
            name: self._scrubber.scrub(
                each, self._value_bytes if name == "status_message" else MAX_NAME_BYTES
            )
            for name, each in _text_columns(group).items()
        }
        keys = self._scrubber.scrub(group.attributes.keys, MAX_NAME_BYTES)
        return RowGroup({**group.columns, **texts}, replace(group.attributes, keys=keys))

    def _with_redacted_values(self, group: RowGroup, *, is_spans: bool) -> RowGroup:
        if not len(group.attributes.keys):
            return group
        candidates = self._histories.candidates(group, self._value_bytes) if is_spans else None
        return replace(group, attributes=self._redact_values(group.attributes, candidates))

    def _redact_values(self, attributes: Attributes, candidates: pa.BooleanArray | None) -> Attributes:
        values = self._scrubber.scrub(attributes.values, self._value_bytes, candidates)
        if self._secret_keys and (secret := _has_secret_key(attributes)).any():
            values = pc.if_else(secret, MARKER, values)
        if values is attributes.values:
            return attributes
        changed = pc.not_equal(values, attributes.values).fill_null(False).to_numpy(zero_copy_only=False)
        types = attributes.types.copy()
        for at in np.flatnonzero(changed & (types != ValueType.STRING)):
            if not _still_nested(int(types[at]), values[at].as_py()):
                types[at] = ValueType.STRING
        return replace(attributes, types=types, values=values)


def _text_columns(group: RowGroup) -> dict[str, pa.Array]:
    return {
        name: each for name, each in group.columns.items() if each.type == pa.string() and name not in _IDS
    }


def _has_secret_key(attributes: Attributes) -> NDArray[np.bool_]:
    secret = attributes.keys_where(lambda keys: [is_secret_key(key) for key in keys.to_pylist()])
    return secret & ~np.isin(attributes.types, _CANNOT_BE_SECRET) if secret.any() else secret


def _still_nested(value_type: int, text: str) -> bool:
    """Return True if the value was an array or a map, and is still valid JSON after redaction."""
    if value_type not in (ValueType.NESTED, ValueType.TAGGED):
        return False
    try:
        restore(AnyValue(), value_type, text)
    except (ValueError, TypeError, AttributeError):
        return False
    return True
