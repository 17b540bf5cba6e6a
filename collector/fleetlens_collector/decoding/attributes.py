"""Lists of OTLP key-value pairs as flat columns of keys, types and texts."""

from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray
from opentelemetry.proto.common.v1.common_pb2 import AnyValue

from fleetlens_core.model.attribute_values import ValueType, nested_texts

_SCALARS = {"int_value": ValueType.INT, "double_value": ValueType.DOUBLE, "bool_value": ValueType.BOOL}


@dataclass(frozen=True)
class Attributes:
    """The attributes of many owners, end to end. Owner `i` has those from `offsets[i]` to the next."""

    offsets: NDArray[np.int32]
    keys: pa.Array
    types: NDArray[np.uint8]
    values: pa.Array
    """As they are stored. Null where there is no value."""

    @classmethod
    def none(cls, owners: int) -> Self:
        nothing = pa.array([], pa.string())
        return cls(np.zeros(owners + 1, np.int32), nothing, np.zeros(0, np.uint8), nothing)

    def owners(self) -> NDArray[np.uint32]:
        return owners(self.offsets)

    def keys_where(self, test: Callable[[pa.Array], ArrayLike]) -> NDArray[np.bool_]:
        """A flag for each attribute. `test` is given only the distinct keys."""
        distinct = self.keys.dictionary_encode()
        flags: NDArray[np.bool_] = np.asarray(test(distinct.dictionary), bool)[distinct.indices.to_numpy()]
        return flags

    def filter(self, keep: NDArray[np.bool_]) -> Self:
        offsets = np.concatenate([[0], np.cumsum(keep)]).astype(np.int32)[self.offsets]
        mask = pa.array(keep)
        keys, values = self.keys.filter(mask), self.values.filter(mask)
        return replace(self, offsets=offsets, keys=keys, types=self.types[keep], values=values)

    def lists(self) -> dict[str, pa.Array]:
        """One list for each owner."""
        values = self.values.fill_null("") if self.values.null_count else self.values
        flat = {"keys": self.keys, "types": pa.array(self.types), "values": values}
        offsets = pa.array(self.offsets)
        return {name: pa.ListArray.from_arrays(offsets, column) for name, column in flat.items()}


def owners(offsets: NDArray[np.int32]) -> NDArray[np.uint32]:
    """For each element of a flattened list column, the position of its list."""
    return np.repeat(np.arange(len(offsets) - 1, dtype=np.uint32), np.diff(offsets))


def read_attributes(lists: pa.ListArray) -> tuple[Attributes, pa.Array]:
    """The attributes, and their values with plain JSON in place of any tagged JSON."""
    pairs = lists.values
    value = pairs.field("value")
    stored = plain = without_nul(value.field("string_value"))
    types = np.full(len(pairs), ValueType.STRING, np.uint8)
    if stored.null_count:
        stored, plain = _fill_in_other_types(value, stored, types)
    return Attributes(lists.offsets.to_numpy(), without_nul(pairs.field("key")), types, stored), plain


def without_nul(texts: pa.StringArray) -> pa.StringArray:
    """Many of the tools that read spans take a NUL for the end of the text, or refuse it."""
    data = texts.buffers()[2]
    if data is None or np.frombuffer(data, np.uint8).min(initial=1):
        return texts
    return pc.replace_substring(texts, "\0", "\N{REPLACEMENT CHARACTER}")


def _fill_in_other_types(
    value: pa.StructArray, strings: pa.Array, types: NDArray[np.uint8]
) -> tuple[pa.Array, pa.Array]:
    """Sets `types` as it goes. The strings, which are most of the bytes, are copied once."""
    types[_mask(strings.is_null())] = ValueType.EMPTY
    types[_mask(value.is_null())] = ValueType.ABSENT
    stored, plain = [strings], [strings]
    for field in (*_SCALARS, "bytes_value", "array_value", "kvlist_value"):
        column = value.field(field)
        if column.null_count == len(column):
            continue
        present = _mask(column.is_valid()) & (types == ValueType.EMPTY)
        if field in _SCALARS:
            types[present] = _SCALARS[field]
            exact = text = column.cast(pa.string())
        elif field == "bytes_value":
            types[present] = ValueType.BYTES
            distinct = column.dictionary_encode()
            encoded = [b64encode(each).decode() for each in distinct.dictionary.to_pylist()]
            exact = text = pa.array(encoded, pa.string()).take(distinct.indices)
        else:
            types[present] = ValueType.NESTED
            text, tagged = _nested(field, column)
            types[present & _mask(tagged.is_valid())] = ValueType.TAGGED
            exact = pc.coalesce(tagged, text)
        stored.append(exact)
        plain.append(text)
    merged = pc.coalesce(*stored)
    return merged, pc.coalesce(*plain) if (types == ValueType.TAGGED).any() else merged


def _nested(field: str, column: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Plain and tagged JSON. Most nested values, such as finish reasons, repeat, and are read once."""
    distinct = column.dictionary_encode()
    texts = []
    for payload in distinct.dictionary.to_pylist():
        value = AnyValue()
        getattr(value, field).SetInParent()
        getattr(value, field).MergeFromString(payload)
        texts.append(nested_texts(value))
    plain, tagged = (pa.array(each, pa.string()).take(distinct.indices) for each in zip(*texts, strict=True))
    return plain, tagged


def _mask(flags: pa.BooleanArray) -> NDArray[np.bool_]:
    mask: NDArray[np.bool_] = flags.to_numpy(zero_copy_only=False)
    return mask
