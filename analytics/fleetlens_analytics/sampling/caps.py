"""The cap that stops an outage from keeping everything."""

from fleetlens_core.clock import MINUTE
from fleetlens_core.model.run import Run
from fleetlens_core.model.verdict import Reason

_MOST_COUNTERS = 100_000


class Caps:
    def __init__(self) -> None:
        self._counts: dict[tuple[Reason, str, int], int] = {}
        self._capped: dict[tuple[Reason, str], float] = {}
        """The chances given to traces over the cap. Only those are judged again when they are revised."""

    def chance(self, reason: Reason, run: Run, cap: int) -> float:
        """Count a trace under a reason, once, and give its chance of being kept for it.

        The first `cap` of a minute are certain, and the nth after that has (cap / n)², which sums to
        at most `cap` more. The chance depends only on the traces before, never on this one's
        randomness, so weights stay unbiased. Minutes are the runs' own: a backlog is not a burst.
        """
        if (earlier := self._capped.get((reason, run.trace_id))) is not None:
            return earlier
        key = reason, run.agent, run.ended_at // MINUTE
        count = self._counts[key] = self._counts.pop(key, 0) + 1
        if len(self._counts) > _MOST_COUNTERS:
            self._counts = dict(list(self._counts.items())[_MOST_COUNTERS // 2 :])
        if count <= cap:
            return 1.0
        if len(self._capped) >= _MOST_COUNTERS:
            self._capped = dict(list(self._capped.items())[_MOST_COUNTERS // 2 :])
        chance = self._capped[reason, run.trace_id] = (cap / count) ** 2
        return chance
