"""The rows that are derived from a batch of requests.

When `redaction.store_content` is false, requests must not reach the disk. The spool then holds these rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import msgspec
import pyarrow as pa

from fleetlens_core.model.score import Score
from fleetlens_core.store.errors import RefusedError

# A later release must be able to read this format. Columns are matched by name, so adding a column does
# not need a new version.
_VERSION = b"\x01"


class _Packed(msgspec.Struct):
    spans: list[bytes]
    steps: list[bytes]
    scores: list[Score]
    prompts: list[bytes] = []


@dataclass
class DerivedRows:
    spans: list[pa.Table] = field(default_factory=list)
    steps: list[pa.Table] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    prompts: list[pa.Table] = field(default_factory=list)

    def extend(self, other: Self) -> None:
        self.spans += other.spans
        self.steps += other.steps
        self.scores += other.scores
        self.prompts += other.prompts

    def pack(self) -> bytes:
        """Serialise the rows. They are not compressed, so that anyone can check the spool with `grep`."""
        spans, steps, prompts = (list(map(_to_ipc, each)) for each in (self.spans, self.steps, self.prompts))
        packed = _Packed(spans, steps, self.scores, prompts)
        return _VERSION + msgspec.msgpack.encode(packed)

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        if not data.startswith(_VERSION):
            raise RefusedError(f"The spool holds rows in format {data[0]}, from a newer Fleetlens.")
        packed = msgspec.msgpack.decode(memoryview(data)[1:], type=_Packed)
        return cls(_from_ipc(packed.spans), _from_ipc(packed.steps), packed.scores, _from_ipc(packed.prompts))


def _to_ipc(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def _from_ipc(streams: Sequence[bytes]) -> list[pa.Table]:
    return [pa.ipc.open_stream(stream).read_all() for stream in streams]
