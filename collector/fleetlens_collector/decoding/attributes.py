"""Decodes lists of OTLP key-value pairs into flat columns of keys, types and text values."""

from base64 import b64encode
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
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
    """The attributes of many owners, such as spans or events, in one set of flat columns.

    The attributes of owner `i` are at the positions from `offsets[i]` up to `offsets[i + 1]`.
    """

    offsets: NDArray[np.int32]
    keys: pa.Array
    types: NDArray[np.uint8]
    values: pa.Array
    """The values as text, in the form in which they are stored. Null where an attribute has no value."""

    @classmethod
    def empty(cls, owner_count: int) -> Self:
        nothing = pa.array([], pa.string())
        return cls(np.zeros(owner_count + 1, np.int32), nothing, np.zeros(0, np.uint8), nothing)

    @cached_property
    def distinct_keys(self) -> pa.DictionaryArray:
        return self.keys.dictionary_encode()

    def keys_where(self, test: Callable[[pa.Array], ArrayLike]) -> NDArray[np.bool_]:
        """Return whether each attribute's key passes `test`, which is called once with the distinct keys."""
        distinct = self.distinct_keys
        flags: NDArray[np.bool_] = np.asarray(test(distinct.dictionary), bool)[distinct.indices.to_numpy()]
        return flags

    def filter(self, keep: NDArray[np.bool_]) -> Self:
        offsets = np.concatenate([[0], np.cumsum(keep)]).astype(np.int32)[self.offsets]
        mask = pa.array(keep)
        keys, values = self.keys.filter(mask), self.values.filter(mask)
        return replace(self, offsets=offsets, keys=keys, types=self.types[keep], values=values)

    def lists(self) -> dict[str, pa.Array]:
        """Return the keys, types and values as list columns, with one row for each owner."""
        values = self.values.fill_null("") if self.values.null_count else self.values
        flat = {"keys": self.keys, "types": pa.array(self.types), "values": values}
        offsets = pa.array(self.offsets)
        return {name: pa.ListArray.from_arrays(offsets, column) for name, column in flat.items()}


def owner_indices(offsets: NDArray[np.int32]) -> NDArray[np.uint32]:
    """Return, for each element of a flattened list column, the index of the list that it belongs to."""
    return np.repeat(np.arange(len(offsets) - 1, dtype=np.uint32), np.diff(offsets))


def text_offsets(texts: pa.StringArray) -> NDArray[np.int32]:
    """Return where each text starts in the array's data, and then where the last one ends."""
    return np.frombuffer(texts.buffers()[1], np.int32)[texts.offset : texts.offset + len(texts) + 1]


def byte_views(texts: pa.StringArray, positions: NDArray[np.intp]) -> Iterator[memoryview]:
    """Yield the UTF-8 of the texts at these positions, without copying it."""
    if len(positions):
        data, offsets = memoryview(texts.buffers()[2] or b"").cast("B"), text_offsets(texts)
        for start, end in zip(offsets[positions].tolist(), offsets[positions + 1].tolist(), strict=True):
            yield data[start:end]


def read_attributes(lists: pa.ListArray) -> tuple[Attributes, pa.Array]:
    """Return the attributes in their stored form, and a second column of the values in plain JSON.

    The two differ only where a nested value is stored as tagged JSON (see `model/attribute_values.py`).
    """
    pairs = lists.values
    value = pairs.field("value")
    stored = plain = without_nul(value.field("string_value"))
    types = np.full(len(pairs), ValueType.STRING, np.uint8)
    if stored.null_count:
        stored, plain = _fill_in_other_types(value, stored, types)
    return Attributes(lists.offsets.to_numpy(), without_nul(pairs.field("key")), types, stored), plain


def without_nul(texts: pa.StringArray) -> pa.StringArray:
    """Replace NUL characters. Many tools that read spans reject them, or treat them as the end of a text."""
    data = texts.buffers()[2]
    if data is None or np.frombuffer(data, np.uint8).min(initial=1):
        return texts
    return pc.replace_substring(texts, "\0", "\N{REPLACEMENT CHARACTER}")


def _fill_in_other_types(
    value: pa.StructArray, strings: pa.Array, types: NDArray[np.uint8]
) -> tuple[pa.Array, pa.Array]:
    """Add the values that are not strings, and return the stored and the plain column.

    This updates `types` in place. Strings make up most of the bytes, so they are copied only once.
    """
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
            text, tagged = _nested_json(field, column)
            types[present & _mask(tagged.is_valid())] = ValueType.TAGGED
            exact = pc.coalesce(tagged, text)
        stored.append(exact)
        plain.append(text)
    merged = pc.coalesce(*stored)
    return merged, pc.coalesce(*plain) if (types == ValueType.TAGGED).any() else merged


def _nested_json(field: str, column: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return plain and tagged JSON. Each distinct value is decoded once, because most values repeat."""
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
