"""The built-in reasons to keep a finished trace, and the cap on how many traces each reason keeps."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache

from fleetlens_core.clock import MINUTE, SECOND
from fleetlens_core.model.norm import Norm, Quantiles
from fleetlens_core.model.run import Outcome, Run, State
from fleetlens_core.model.verdict import Reason

MAX_VALUES_PER_DIMENSION = 1000
"""A dimension with more values than this is really an identifier, so a new value is not interesting."""

# An outlier is above the 99th percentile, and also above this many times the median. The second test means
# that an agent whose runs are all alike has no outliers.
_TIMES_THE_MEDIAN = 2
# A burst of outliers raises the 99th percentile to their own level. So this many times the 90th percentile
# is used instead when that is lower.
_TIMES_THE_90TH = 3
_MAX_CAP_ENTRIES = 100_000
_CHANCE_OF_MORE = 0.001


def reasons_to_keep(run: Run, norm: Norm | None) -> Iterator[Reason]:
    """Yield the reasons that the summary shows. `norm` describes the usual runs of the same agent."""
    if run.finding_kinds:
        yield Reason.FINDING
    if run.outcome is Outcome.FAILED:
        yield Reason.FAILED
    if run.failing_score:
        yield Reason.FAILING_SCORE
    if run.state is State.INCOMPLETE:
        yield Reason.ORPHANS if run.has_root else Reason.INCOMPLETE
    if norm and run.is_run:
        if _is_outlier(run.cost_usd, norm.cost_usd):
            yield Reason.COST_OUTLIER
        if _is_outlier((run.input_tokens or 0) + (run.output_tokens or 0), norm.tokens):
            yield Reason.TOKEN_OUTLIER
        if _is_outlier((run.ended_at - run.started_at) / SECOND, norm.seconds):
            yield Reason.LATENCY_OUTLIER


def _is_outlier(value: float | None, usual: Quantiles | None) -> bool:
    if value is None or usual is None:
        return False
    return value > max(min(usual.p99, _TIMES_THE_90TH * usual.p90), _TIMES_THE_MEDIAN * usual.p50)


@lru_cache(maxsize=1024)
def most_in_share(traces: int, share: float) -> int:
    """Return how many of the fleet's first `traces` traces a replica may have, if it has this share of all.

    Replicas do not exchange their counts. A hash assigns the traces, so a replica's number is binomial. This
    is Bernstein's bound on that number, which it exceeds with a chance of under `_CHANCE_OF_MORE`.
    """
    log = -math.log(_CHANCE_OF_MORE)
    margin = log / 3 + math.sqrt((log / 3) ** 2 + 2 * log * traces * share * (1 - share))
    return min(traces, math.floor(traces * share + margin))


class SeenValues:
    """Counts runs by dimension value, so that the first runs with a new value can be kept.

    The loaded counts are the fleet's. A replica adds only its own runs to them, so it keeps every run that
    may be among the fleet's first, and several replicas together keep more than that.
    """

    def __init__(self) -> None:
        self._runs: dict[str, Counter[str]] = defaultdict(Counter)

    def load(self, counts: Iterable[tuple[str, str, int]]) -> None:
        """Replace all counts with these (dimension, value, runs) rows."""
        self._runs.clear()
        for dimension, value, runs in counts:
            self._runs[dimension][value] = runs

    def add(self, run: Run, first_runs: int) -> bool:
        """Count a run. Return True if it may be among the first `first_runs` with any of its values."""
        is_new = False
        for dimension, value in run.dimensions.items():
            runs = self._runs[dimension]
            if len(runs) < MAX_VALUES_PER_DIMENSION:
                runs[value] += 1
                is_new = is_new or runs[value] <= first_runs
        return is_new


class Caps:
    """Limits the traces kept per reason, agent and minute, so that an outage does not keep every trace."""

    def __init__(self, share: float = 1) -> None:
        self._share = share
        self._counts: dict[tuple[Reason, str, int], int] = {}
        self._chances_over_cap: dict[tuple[Reason, str], float] = {}
        """By reason and trace id. Only traces over the cap are decided again when their summary changes."""

    def chance(self, reason: Reason, run: Run, cap: int) -> float:
        """Count a trace once under a reason, and return the probability of keeping it for that reason.

        The first `cap` traces of a minute are always kept. After that, trace number n has the probability
        (cap / n)², and these add up to at most `cap` more traces. The probability depends only on earlier
        traces and never on this trace's random value, so weights stay unbiased. The minute is the one in
        which the run ended, so working through a backlog does not look like a burst.

        A replica counts only its share of the traces. It keeps each that may be among the fleet's first
        `cap`, and after those it estimates n from its own count.
        """
        if (earlier := self._chances_over_cap.get((reason, run.trace_id))) is not None:
            return earlier
        key = reason, run.agent, run.ended_at // MINUTE
        count = self._counts[key] = self._counts.pop(key, 0) + 1
        if len(self._counts) > _MAX_CAP_ENTRIES:
            self._counts = dict(list(self._counts.items())[_MAX_CAP_ENTRIES // 2 :])
        if count <= most_in_share(cap, self._share):
            return 1.0
        if len(self._chances_over_cap) >= _MAX_CAP_ENTRIES:
            self._chances_over_cap = dict(list(self._chances_over_cap.items())[_MAX_CAP_ENTRIES // 2 :])
        chance = self._chances_over_cap[reason, run.trace_id] = (cap * self._share / count) ** 2
        return chance
