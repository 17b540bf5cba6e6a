"""New values of the dimensions that name something rolled out, and what each is compared with.

A new tenant or task brings its own level, which has to be learned. A new prompt version does the
same work as the last, so its runs are expected to do as well as if they had the value it displaced.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fleetlens_analytics.cohorts.history import ABSENT, AGENT
from fleetlens_analytics.cohorts.layout import FEWEST_RUNS
from fleetlens_analytics.cohorts.sample import Sample
from fleetlens_analytics.statistics import Floats, Ints, Mask
from fleetlens_core.clock import DAY

_INCUMBENT_RUNS = 150  # a value that first shows after fewer runs of its agent was probably always there
_NEWNESS = 11  # nats against a value that was always there having all of its sessions so late
_RECENT = 0.2  # of its agent's runs
_PROBATION_RUNS = 4_000  # enough to have shown a loss of 4 points; from here on its own past is its baseline
_PROBATION = 3 * DAY
_RETIRED_AFTER = 1_000  # runs of its agent without it
_DONORS = 2_000
_MOST_RELEASES = 40
_MODEL = ("model", "response_model", "provider")


@dataclass(frozen=True)
class Release:
    agent: int
    column: int
    code: int
    born: int
    runs: int
    donors: Ints
    """The dimensions of earlier runs of the agent, drawn so that displaced values are the likeliest."""
    replaced: list[int]
    """The columns that change with this one."""

    def members(self, codes: Ints) -> Mask:
        inside: Mask = (codes[:, AGENT] == self.agent) & (codes[:, self.column] == self.code)
        return inside


def find_releases(
    sample: Sample, held: Mapping[int, int] | None = None, *, eager: bool = False
) -> list[Release]:
    """Those on probation, and any of the values in `held` that was ever a release.

    `eager` adds values too recent to tell from rare ones that were always there.
    """
    found: list[Release] = []
    agents = sample.codes[:, AGENT]
    for agent in np.flatnonzero(np.bincount(agents) > _INCUMBENT_RUNS).tolist():
        rows = np.flatnonzero(agents == agent)
        for column in sample.release_columns:
            found += _of_agent(sample, rows, column, (held or {}).get(column), eager)
    return sorted(found, key=lambda release: -release.runs)[:_MOST_RELEASES]


def as_incumbents(codes: Ints, draws: Ints, releases: Sequence[Release]) -> tuple[Ints, Mask]:
    """The codes with each release replaced by an incumbent, and which rows that changed."""
    changed = np.zeros(len(codes), bool)
    result = codes.copy() if releases else codes
    for release in releases:
        rows = np.flatnonzero(release.members(codes))
        donors = release.donors[draws[rows] % len(release.donors)]
        result[rows[:, None], release.replaced] = donors[:, release.replaced]
        changed[rows] = True
    return result, changed


def _of_agent(sample: Sample, rows: Ints, column: int, held: int | None, eager: bool) -> list[Release]:
    values = sample.codes[rows, column]
    runs = np.bincount(values)
    first, last = np.full(len(runs), len(rows)), np.zeros(len(runs), np.intp)
    np.minimum.at(first, values, np.arange(len(rows)))
    late = (first >= _INCUMBENT_RUNS) & (runs >= FEWEST_RUNS)
    late[ABSENT] = False
    if late.any():
        since = 1 - np.minimum(first, len(rows) - 1) / len(rows)
        visits = np.unique((sample.sessions[rows] * len(runs) + values)[late[values]]) % len(runs)
        late &= (np.bincount(visits, minlength=len(runs)) * -np.log(since) > _NEWNESS) | (
            eager & (since < _RECENT)
        )
    if not late.any():
        return []
    np.maximum.at(last, values, np.arange(len(rows)))
    born = sample.started[rows[np.minimum(first, len(rows) - 1)]]
    trusted = np.bincount(values, ~sample.suspect[rows])
    young = (
        (trusted < _PROBATION_RUNS) & (born > sample.now - _PROBATION) & (last > len(rows) - _RETIRED_AFTER)
    )
    accepted = np.bincount(values, sample.accepted[rows]) > runs / 2
    new = late & ~accepted & (young | (trusted < runs / 2) | (np.arange(len(runs)) == held))
    established = np.flatnonzero(~new[values] & ~sample.suspect[rows])
    name = sample.history.dimensions[column]
    together = [c for c, other in enumerate(sample.history.dimensions) if {name, other} <= set(_MODEL)]
    releases = []
    for code in sorted(np.flatnonzero(new).tolist(), key=lambda code: -runs[code])[:_MOST_RELEASES]:
        before = established[established < first[code]][-_DONORS:]
        if len(before) >= _INCUMBENT_RUNS // 2:
            weights = np.cumsum(_displacement(values[before], values[first[code] : last[code] + 1]))
            drawn = before[np.searchsorted(weights, (np.arange(499) + 0.5) / 499 * weights[-1])]
            donors = sample.codes[rows[drawn]]
            agent, size = int(donors[0, AGENT]), int(runs[code])
            releases.append(Release(agent, column, code, int(born[code]), size, donors, together or [column]))
    return releases


def _displacement(before: Ints, since: Ints) -> Floats:
    """For each earlier run, the part of its value's share of the traffic that has since gone."""
    width = int(max(before.max(), since.max())) + 1
    then, now = (
        np.bincount(before, minlength=width) / len(before),
        np.bincount(since, minlength=width) / len(since),
    )
    lost: Floats = np.maximum(1 - now[before] / then[before], 0.01)
    return lost
