"""What the scan reads from all the runs for a judge's score, which only a steered sample of them has.

Steering depends only on a run's dimensions, and the predictor compares runs that have the same dimensions. So
the scan needs no weights. But it must not read anything into how many runs of a cohort were judged. When a
rare old value becomes suspect, many of its runs are suddenly judged, and among the judged runs it looks like
a release. So releases are found among all the runs, which also shows a real one much sooner.
"""

import numpy as np

from fleetlens_analytics.cohorts.scan.history import ABSENT, AGENT, Cohort, History, members
from fleetlens_analytics.statistics import Floats, Ints, Mask
from fleetlens_core.clock import DAY

MIN_JUDGED_RUNS = 20
"""An agent needs this many judged runs before it can have a release. The test allows for their being few."""
REFIT_JUDGED_RUNS = 3
"""A new value needs a refit once it has this many judged runs. Until then, the screen misses them."""

_NEVER = np.iinfo(np.int64).max


def certainly_new_in_all_runs(
    history: History, metric: str, agent: int, column: int, min_earlier_runs: int, min_evidence: float
) -> Mask:
    """Return, for each code of a column, whether it is certainly new to this agent and has a judged run."""
    of_agent = history.codes[:, AGENT] == agent
    first, earlier, evidence = _appearance(history, np.flatnonzero(of_agent), column, min_earlier_runs)
    judged = of_agent & ~np.isnan(history.metrics[metric].values)
    first_judged = _first_starts(history, np.flatnonzero(judged), column)
    # A value that went unjudged for a day was never steered to, so it is not a release now.
    is_new: Mask = (earlier >= min_earlier_runs) & (first_judged != _NEVER) & (first > first_judged - DAY)
    is_new[ABSENT] = False
    if (is_new & (evidence <= min_evidence)).any():
        # A release to several agents is certain sooner in the whole fleet than in any one of them.
        in_fleet = _appearance(history, np.arange(len(history)), column, min_earlier_runs)[2]
        evidence = np.maximum(evidence, in_fleet)
    return is_new & (evidence > min_evidence)


def share_of_all_sessions(history: History, cohort: Cohort, since: int, until: int) -> float:
    """Return the cohort's share of the sessions of a period, whether or not they were judged."""
    period = (history.started >= since) & (history.started <= until)
    own = history.sessions[period & members(history.codes, cohort)]
    return len(np.unique(own)) / len(np.unique(history.sessions[period]))


def _appearance(
    history: History, rows: Ints, column: int, min_earlier_runs: int
) -> tuple[Ints, Ints, Floats]:
    """Return each code's first start among `rows`, the runs before it, and the evidence that it is new.

    For an old value, the chance that all its sessions fall so late is share_since ** sessions.
    """
    first = _first_starts(history, rows, column)
    earlier = np.searchsorted(np.sort(history.started[rows]), first)
    share_since = 1 - np.minimum(earlier, len(rows) - 1) / len(rows)
    rows = rows[earlier[history.codes[rows, column]] >= min_earlier_runs]
    values = history.codes[rows, column]
    # Adding the code to a session's hash gives a hash of the pair.
    _, distinct = np.unique(history.sessions[rows] + values.astype(np.uint64), return_index=True)
    sessions = np.bincount(values[distinct], minlength=len(first)).astype(np.float64)
    return first, earlier, sessions * -np.log(share_since)


def _first_starts(history: History, rows: Ints, column: int) -> Ints:
    first = np.full(len(history.value_by_code[column]), _NEVER)
    np.minimum.at(first, history.codes[rows, column], history.started[rows])
    return first
