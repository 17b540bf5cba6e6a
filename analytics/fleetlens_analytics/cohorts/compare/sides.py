"""Suggests what to compare: the newest release as the candidate, and an older one as the baseline.

The order matters. A comparison asks only whether the candidate is worse, so with the sides the wrong way
round a worse release passes.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fleetlens_analytics.cohorts.releases import MIN_EVIDENCE_OF_NEW, evidence_of_new, is_release_dimension
from fleetlens_core.clock import DAY, SECOND
from fleetlens_core.queries.summaries import cohort_runs
from fleetlens_core.queries.summaries.cohorts import Lifetime, Selection, lifetimes
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.errors import OverLimitError

_LOOK_BACK = 7 * DAY  # a canary may have begun before the period
_MAX_VALUES = 50


class Sides(NamedTuple):
    baseline: str
    candidate: str


def common_values(store: Store, settings: Settings, dimension: str, selection: Selection) -> list[str]:
    return cohort_runs.common_values(store, selection, dimension, _MAX_VALUES, settings.queries.limits())


def sides_by_age(
    store: Store, settings: Settings, dimension: str, values: Sequence[str], selection: Selection
) -> Sides | None:
    """Choose two of a dimension's values, or return None if nothing shows which is the newest.

    The candidate is the value that appeared last. If none is clearly new, it is the highest version number.
    """
    if len(values) < 2 or not is_release_dimension(dimension, settings.cohorts):
        return None
    longer = Selection(max(selection.since - _LOOK_BACK, 0), selection.until, selection.where)
    try:
        lives = lifetimes(store, longer, dimension, values, settings.queries.limits())
    except OverLimitError:
        return None  # a suggestion is not worth a failed page
    # Two agents' versions have nothing to do with each other.
    rivals = {
        value: [other for other in lives if other != value and {*lives[other].agents} & {*life.agents}]
        for value, life in lives.items()
    }
    arrivals = {value: _arrival(value, lives, others) for value, others in rivals.items() if others}
    named = [value for value in arrivals if value]
    if not named or not (any(arrivals[value] for value in named) or dimension.endswith("version")):
        return None
    candidate = max(named, key=lambda value: (arrivals[value], _version_order(value)))
    baseline = max(rivals[candidate], key=lambda value: (bool(value), arrivals[value], lives[value].runs))
    return Sides(baseline, candidate)


def _arrival(value: str, lives: Mapping[str, Lifetime], others: Sequence[str]) -> int:
    """Return the start of the value's first run, or 0 if it may have been in use as long as the others."""
    life = lives[value]
    start = min(life.first, *(lives[other].first for other in others))
    end = max(life.last, *(lives[other].last for other in others))
    evidence = evidence_of_new(life.runs, (life.first - start) // SECOND, (end - start) // SECOND + 1)
    return life.first if evidence > MIN_EVIDENCE_OF_NEW else 0


def _version_order(value: str) -> str:
    """Pad the numbers, so that v10 follows v9."""
    return re.sub("[0-9]+", lambda number: number[0].zfill(20), value)
