"""What became of an agent's earlier runs after they were forecast to fill their window."""

from collections.abc import Iterable
from enum import StrEnum

import msgspec

HABITS = "context_habits"
"""The topic under which each agent's `Habit` is learned."""

# Compaction is a mechanism, so a few sightings prove it. Ending in time may be luck, so that takes more.
_RUNS_TO_TRUST_COMPACTION = 3
_RUNS_TO_TRUST_ENDING = 10
_TOLERATED_FAILURES = 0.1
# A trigger is checked once a call, so the share at which it takes effect varies a little.
_TRIGGER_SLACK = 0.05
_MOST_PRECEDENTS = 50


class Ending(StrEnum):
    FINISHED = "finished"
    COMPACTED = "compacted"
    FILLED = "filled"
    """It was refused, or stopped with room for one more call at most."""


class Precedent(msgspec.Struct, array_like=True):
    run: int
    """A checksum of the trace id, so that a run counts once however often it is revised."""
    ended_at: int
    share: float
    """Of the limit, at its fullest."""
    ending: Ending


class Habit(msgspec.Struct):
    precedents: list[Precedent] = []

    def adding(self, precedents: Iterable[Precedent]) -> "Habit":
        by_run = {each.run: each for each in (*self.precedents, *precedents)}
        return Habit(sorted(by_run.values(), key=lambda each: each.ended_at)[-_MOST_PRECEDENTS:])

    def before(self, instant: int) -> "Habit":
        """Only runs that had finished by then, so that a verdict does not change with hindsight."""
        return Habit([each for each in self.precedents if each.ended_at < instant])

    def compacts_at(self) -> float | None:
        """The highest share from which the agent has compacted, if it does so routinely."""
        shares = [each.share for each in self.precedents if each.ending is Ending.COMPACTED]
        filled = sum(each.ending is Ending.FILLED for each in self.precedents)
        routine = len(shares) >= _RUNS_TO_TRUST_COMPACTION
        return max(shares) if routine and filled <= _TOLERATED_FAILURES * (len(shares) + filled) else None

    def finishes_from(self, share: float) -> bool:
        """Whether runs that got at least this full nearly always finished with room to spare."""
        endings = [each.ending for each in self.precedents if each.share >= share - _TRIGGER_SLACK]
        others = len(endings) - endings.count(Ending.FINISHED)
        return len(endings) >= _RUNS_TO_TRUST_ENDING and others <= _TOLERATED_FAILURES * len(endings)


def compaction_is_due(share: float, compacts_at: float | None) -> bool:
    """Whether a thread has yet to pass the point at which its agent compacts."""
    return compacts_at is not None and share <= compacts_at + _TRIGGER_SLACK
