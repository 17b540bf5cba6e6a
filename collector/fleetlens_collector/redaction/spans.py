"""Redaction and cuts of whole spans."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from opentelemetry.proto.common.v1.common_pb2 import AnyValue

from fleetlens_collector.decoding.attributes import Attributes
from fleetlens_collector.decoding.columns import Part, SpanColumns
from fleetlens_collector.redaction.rules import MARKER, is_secret_key
from fleetlens_collector.redaction.text import Scrubber
from fleetlens_core.model.attribute_values import ValueType, restore
from fleetlens_core.settings import Settings

NAME_BYTES = 1024
"""Where names, keys and other short fields are cut. A `tracestate` is at most half of this."""

_IDS = {"trace_id", "span_id", "parent_span_id", "trace_ids", "span_ids"}
_LONGEST_NUMBER = 32  # so that no limit, however low, cuts a token count
_CANNOT_BE_SECRET = (ValueType.BOOL, ValueType.EMPTY, ValueType.ABSENT)


class SpanRedactor:
    def __init__(self, settings: Settings, scrubber: Scrubber) -> None:
        self._scrubber = scrubber
        self._secret_keys = settings.redaction.secrets
        self._value_bytes = max(int(settings.limits.value_bytes), _LONGEST_NUMBER)

    def redact(self, columns: SpanColumns) -> SpanColumns:
        short = [each for part in columns.parts for each in (part.attributes.keys, *_texts(part).values())]
        columns = columns.map(lambda part: replace(part, attributes=self._values(part.attributes)))
        if self._scrubber.leaves_alone(short, min(NAME_BYTES, self._value_bytes)):
            return columns
        return columns.map(self._names)

    def _names(self, part: Part) -> Part:
        texts = {
            name: self._scrubber.scrub(each, self._value_bytes if name == "status_message" else NAME_BYTES)
            for name, each in _texts(part).items()
        }
        keys = self._scrubber.scrub(part.attributes.keys, NAME_BYTES)
        return Part({**part.columns, **texts}, replace(part.attributes, keys=keys))

    def _values(self, attributes: Attributes) -> Attributes:
        if not len(attributes.keys):
            return attributes
        values = self._scrubber.scrub(attributes.values, self._value_bytes)
        if self._secret_keys and (secret := _under_secret_keys(attributes)).any():
            values = pc.if_else(secret, MARKER, values)
        if values is attributes.values:
            return attributes
        changed = pc.not_equal(values, attributes.values).fill_null(False).to_numpy(zero_copy_only=False)
        types = attributes.types.copy()
        for at in np.flatnonzero(changed & (types != ValueType.STRING)):
            if not _still_nested(int(types[at]), values[at].as_py()):
                types[at] = ValueType.STRING
        return replace(attributes, types=types, values=values)


def _texts(part: Part) -> dict[str, pa.Array]:
    return {
        name: each for name, each in part.columns.items() if each.type == pa.string() and name not in _IDS
    }


def _under_secret_keys(attributes: Attributes) -> NDArray[np.bool_]:
    secret = attributes.keys_where(lambda keys: [is_secret_key(key) for key in keys.to_pylist()])
    return secret & ~np.isin(attributes.types, _CANNOT_BE_SECRET) if secret.any() else secret


def _still_nested(value_type: int, text: str) -> bool:
    """An array or a map keeps its type, unless the change has broken its JSON."""
    if value_type not in (ValueType.NESTED, ValueType.TAGGED):
        return False
    try:
        restore(AnyValue(), value_type, text)
    except (ValueError, TypeError, AttributeError):
        return False
    return True
