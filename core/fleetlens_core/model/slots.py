"""Slots: how analytics replicas divide the traces. Each trace belongs to one of 256 slots, for ever."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from zlib import crc32

from fleetlens_core.clock import MINUTE

SLOT_COUNT = 256
TURN = 10 * MINUTE
"""As long as a partition of `hot_spans`."""


def slot_of(trace_id: str) -> int:
    """Hash the whole id, because some senders start theirs with a timestamp or with zeros."""
    return crc32(trace_id.encode()) % SLOT_COUNT


@dataclass(frozen=True, init=False, repr=False)
class Slots:
    """Any set of slots. It is usually a few ranges, which are cheaper to read than scattered slots."""

    numbers: frozenset[int]

    def __init__(self, numbers: Iterable[int] = ()) -> None:
        object.__setattr__(self, "numbers", frozenset(numbers))
        if not all(0 <= number < SLOT_COUNT for number in self.numbers):
            raise ValueError(f"Slots are numbered from 0 to {SLOT_COUNT - 1}.")

    @classmethod
    def share(cls, replica: int, replicas: int) -> "Slots":
        """Return the range that one of several replicas has while they all run. They count from 0."""
        return cls(range(replica * SLOT_COUNT // replicas, (replica + 1) * SLOT_COUNT // replicas))

    def owns(self, trace_id: str) -> bool:
        return slot_of(trace_id) in self.numbers

    def has_turn(self, instant: int) -> bool:
        """Return True if the holder of these slots does the work of the `TURN` that this time is in.

        Work that cannot be divided by trace is divided by time. Reversing the bits of a turn's number puts
        turns that follow each other far apart, so that they go to different replicas.
        """
        return int(f"{instant // TURN % SLOT_COUNT:08b}"[::-1], 2) in self.numbers

    @property
    def fraction(self) -> float:
        return len(self) / SLOT_COUNT

    @property
    def ranges(self) -> list[tuple[int, int]]:
        """The first and last slot of each unbroken range, in order."""
        unbroken = groupby(enumerate(self), key=lambda pair: pair[1] - pair[0])
        return [(each[0][1], each[-1][1]) for each in (list(pairs) for _, pairs in unbroken)]

    def __contains__(self, slot: int) -> bool:
        return slot in self.numbers

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(self.numbers))

    def __len__(self) -> int:
        return len(self.numbers)

    def __or__(self, other: "Slots") -> "Slots":
        return Slots(self.numbers | other.numbers)

    def __sub__(self, other: "Slots") -> "Slots":
        return Slots(self.numbers - other.numbers)

    def __str__(self) -> str:
        return ", ".join(f"{a}-{b}" if a < b else str(a) for a, b in self.ranges) or "none"

    def __repr__(self) -> str:
        return f"<slots {self}>"


ALL_SLOTS = Slots(range(SLOT_COUNT))
