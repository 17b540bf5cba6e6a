"""Decides how many runs a judge may be given, and when, so that its budget lasts for the whole hour.

This only plans. The hard cap is in `caller.py`.
"""

import math
from collections import deque
from collections.abc import Iterable

from fleetlens_core.clock import HOUR, MINUTE

# Runs are collected for this long before a draw. A shorter round would often have no run of a small release,
# and a longer one would delay every score.
ROUND = 3 * MINUTE
_MAX_SAVED_ROUNDS = 4


class Pacer:
    """A busy fleet gets an even flow of calls. A quiet fleet has its runs judged at once."""

    def __init__(self, runs_per_hour: int, now: int, spent: Iterable[tuple[int, int]] = ()) -> None:
        """`spent` has the times and numbers of the last hour's calls, oldest first."""
        self._cap, self._per_round = runs_per_hour, runs_per_hour * ROUND / HOUR
        self._draws = deque((at, calls, calls) for at, calls in spent)
        """For each draw of the last hour: its time, the runs on offer, and the runs chosen."""
        self._last_draw = now
        self._credit = 0.0
        """The calls that were left over from the last draw."""

    def allowance(self, offered: int, now: int) -> tuple[int, int]:
        """Return how many of the waiting runs a draw should choose now: at least, and at most.

        What a draw leaves between the two is saved for the next ones. If both are 0, the runs wait on.
        """
        while self._draws and self._draws[0][0] < now - HOUR:
            self._draws.popleft()
        if not offered or self._free <= 0:
            return 0, 0
        credit = self._credit_at(now)
        # After a quiet hour, a burst such as an evaluation may use half of the budget at once.
        spare = math.ceil(self._cap / 2) - sum(earlier for _, earlier, _ in self._draws)
        most = min(max(int(credit), spare), self._free, offered)
        if most < offered and spare < credit and now - self._last_draw < ROUND:
            return 0, 0
        unsavable = math.ceil(credit - self._per_round * (_MAX_SAVED_ROUNDS - 1))
        return min(max(unsavable, spare, 1), most), most

    def spend(self, offered: int, chosen: int, now: int) -> None:
        self._credit = max(self._credit_at(now) - chosen, 0)
        self._draws.append((now, offered, chosen))
        self._last_draw = now

    @property
    def _free(self) -> int:
        return self._cap - sum(chosen for _, _, chosen in self._draws)

    def _credit_at(self, now: int) -> float:
        credit = self._credit + self._even_rate() * (now - self._last_draw)
        return min(credit, max(self._per_round * _MAX_SAVED_ROUNDS, 2))

    def _even_rate(self) -> float:
        """Return the highest steady rate, in calls a nanosecond, that never has to wait for the cap."""
        rate, free = self._cap / HOUR, self._free
        for at, _, chosen in self._draws:
            # This draw's calls become free an hour after it. What is free before then must last until then.
            rate = min(rate, free / max(at + HOUR - self._last_draw, 1))
            free += chosen
        return rate
