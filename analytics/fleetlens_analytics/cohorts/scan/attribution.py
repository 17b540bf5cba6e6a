"""Chooses the simplest cohort that explains the excess in a set of runs.

Method: penalised maximum likelihood. A cheap approximation ranks all cohorts, and the best few are then
scored exactly. It assumes that the predictions are exact, so it only names a cohort and guarantees no error
rate.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from fleetlens_analytics.cohorts.scan.cohort_index import (
    FLEET,
    MIN_COHORT_RUNS,
    TOO_SMALL,
    CohortIndex,
    distinct_rows,
)
from fleetlens_analytics.cohorts.scan.history import ABSENT, Cohort, members
from fleetlens_analytics.cohorts.scan.new_values import Release, matching_releases
from fleetlens_analytics.cohorts.scan.prompt_variants import ROLES
from fleetlens_analytics.cohorts.scan.snapshot import BETTER, Snapshot
from fleetlens_analytics.statistics import Floats, Ints, Mask

_MAX_CANDIDATES = 16
_MAX_ALTERNATIVES = 6
_SAME_RUNS_SHARE = 0.8  # a variant can lack its first few runs, so it rarely equals a tag's cohort exactly

# These four are in nats.
_PAIR_PENALTY = 1.5  # a second dimension has to improve the explanation
_RELEASE_BONUS = 3.0  # a release is the most common cause
_DRIFT_PENALTY = 1.0
_TIE_MARGIN = 2.0  # cohorts this close explain the runs about equally well

# The largest change in the rest of the fleet that counts as drift. The limit in log odds matters for a rate
# near zero, where a few percentage points are a real change.
_MAX_DRIFT_EFFECTS = 1.5  # times the minimum effect
_MAX_DRIFT_LOG_ODDS = 0.5
_AFFECTED_ERRORS = 3.0  # standard errors by which runs must have changed to count as affected


@dataclass(frozen=True)
class Attribution:
    cohort: Cohort
    penalty: float
    """The cohort's entry in `CohortIndex.penalties`."""
    evidence: float
    """The evidence for a change in the cohort, if the predictions were exact."""
    alternatives: list[Cohort]
    """Other cohorts that explain the runs about as well."""


class CohortSearch:
    """A search among the runs in `rows`. Its private methods identify a cohort by its number in the index."""

    def __init__(
        self,
        snapshot: Snapshot,
        rows: Mask,
        expected: Floats,
        direction: int,
        noise: float,
        releases: list[Release],
    ) -> None:
        """`noise` is the factor by which the variance of a sum exceeds that of independent runs."""
        self._bounded, self._min_effect, self._noise = snapshot.metric.bounded, snapshot.min_effect, noise
        self._releases = releases
        self._values, self._expected = snapshot.values[rows], expected[rows]
        if direction == BETTER:  # flip the scale, so that the search is always for a rise
            self._values, self._expected = 1 - self._values, 1 - self._expected
        self._excess = self._values - self._expected
        self._variance = (
            self._expected * (1 - self._expected) if self._bounded else np.ones(len(self._values))
        )
        self._codes = snapshot.codes[rows]
        distinct, self._group = distinct_rows(self._codes)
        varying = [c for c in snapshot.columns if (snapshot.codes[:, c] != snapshot.codes[0, c]).any()]
        varying = [c for c in varying if snapshot.history.dimensions[c] != ROLES]
        self._variant_column, self._tag_columns = snapshot.variant_column, snapshot.tag_columns
        self._index = CohortIndex(distinct, np.bincount(self._group), varying)
        self._cohorts_of_group = self._index.numbers_for(distinct)
        self._runs = self._sum_by_cohort(np.ones(len(self._values)))
        definitions = self._index.definitions
        named = (definitions[:, 1] != ABSENT) & (definitions[:, 3] != ABSENT)
        self._eligible = named & (self._runs >= MIN_COHORT_RUNS)
        self._eligible[TOO_SMALL] = False
        self._penalties = self._index.penalties + _PAIR_PENALTY * (definitions[:, 2] >= 0)

    def best(self, current: Cohort | None = None) -> Attribution | None:
        """Return the best cohort, if any has risen. `current` is kept unless another is clearly better."""
        candidates = self._candidates()
        if not candidates:
            return None
        evidence = {number: self._evidence(self._members(number)) for number in candidates}
        scores = {
            number: evidence[number] - self._penalty(number, candidates[number]) for number in candidates
        }
        for number in scores:
            scores[number] += self._drift_evidence(~self._members(number))
            scores[number] += _TIE_MARGIN * (self._index.cohort(number) == current)
        best = max(scores, key=scores.__getitem__)
        best = self._prefer_tag(self._widen(self._narrow(best, scores), candidates), scores)
        ties = [
            number
            for number in evidence
            if number != best and evidence[number] > evidence[best] - _TIE_MARGIN
        ]
        ties.sort(key=lambda number: -scores[number])
        others = [self._index.cohort(number) for number in (*candidates[best], *ties) if number != FLEET]
        cohort = self._index.cohort(best)
        others = [other for other in others if not cohort.items() <= other.items()]
        return Attribution(
            cohort, float(self._index.penalties[best]), evidence[best], others[:_MAX_ALTERNATIVES]
        )

    def _candidates(self) -> dict[int, list[int]]:
        """Return the most likely cohorts and their parents, each with its synonyms.

        Synonyms are cohorts that have exactly the same runs. Of those, the key is the one with the fewest
        dimensions, and a release wins a tie.
        """
        rough = self._rough_scores(np.ones(len(self._values), bool))
        # Give each run a random number. Two cohorts then have the same sum only if they have the same runs.
        random_numbers = np.random.default_rng(0).integers(1 << 30, size=len(self._values))
        fingerprints = self._sum_by_cohort(random_numbers.astype(float))
        likely = np.flatnonzero(self._eligible & (rough > -self._penalties))
        likely = likely[np.argsort(-rough[likely], kind="stable")]
        first = np.sort(np.unique(fingerprints[likely], return_index=True)[1])[:_MAX_CANDIDATES]
        wanted = {FLEET, *likely[first].tolist()}
        wanted.update(parent for number in list(wanted) for parent in self._parents(number))
        candidates = {}
        for number in wanted:
            synonyms = np.flatnonzero(self._eligible & (fingerprints == fingerprints[number])).tolist()
            synonyms.sort(
                key=lambda each: (len(self._index.cohort(each)) == 2, not self._is_release(each), each)
            )
            if synonyms and len(likely):
                candidates[synonyms[0]] = synonyms[1:]
        return candidates

    def _narrow(self, best: int, scores: dict[int, float]) -> int:
        """Return a smaller cohort if `best` is really two separate changes, or else `best`.

        Two narrow changes can look like one wide change. They can be told apart because the rest of the wide
        cohort is healthy.
        """
        inside = self._members(best)
        smaller = [number for number in scores if self._runs[number] < 0.8 * self._runs[best]]
        if not smaller:
            return best
        first = max(smaller, key=scores.__getitem__)
        outside_first = ~self._members(first)
        rough = np.where(self._eligible, self._rough_scores(outside_first), -np.inf)
        second = int(rough.argmax())
        rest = inside & outside_first & ~self._members(second)
        score_of_two = self._evidence(~outside_first) - self._penalties[first] + rough[second]
        two_are_better = score_of_two > self._evidence(inside) - self._penalties[best] + 2 * _TIE_MARGIN
        healthy = rest.sum() > 0.1 * inside.sum() and self._mean_excess(rest) < self._mean_excess(inside) / 4
        return first if two_are_better and healthy else best

    def _widen(self, best: int, candidates: dict[int, list[int]]) -> int:
        """Return a parent of `best` if the rest of that parent is affected too, or else `best`.

        One cause can affect some parts of a cohort more than others.
        """
        inside = self._members(best)
        for parent in self._parents(best):
            whole = self._members(parent)
            rest = whole & ~inside
            if parent in candidates and rest.any():
                rise = self._mean_excess(rest) - max(self._mean_excess(~whole), 0)
                error = np.sqrt(self._noise * self._variance[rest].sum()) / rest.sum()
                if rise > max(_AFFECTED_ERRORS * error, self._min_effect, self._mean_excess(inside) / 4):
                    return parent
        return best

    def _prefer_tag(self, best: int, scores: dict[int, float]) -> int:
        """If `best` names a prompt variant, return a cohort of the user's tags with about the same runs."""
        if self._variant_column not in self._index.cohort(best):
            return best
        inside = self._members(best)
        for number in sorted(scores, key=lambda each: -scores[each]):
            columns, other = self._index.cohort(number).keys(), self._members(number)
            is_tag = self._variant_column not in columns and not columns.isdisjoint(self._tag_columns)
            if is_tag and (inside & other).sum() >= _SAME_RUNS_SHARE * (inside | other).sum():
                return number
        return best

    def _evidence(self, inside: Mask) -> float:
        """Return the log likelihood ratio for a rise in these runs.

        A score or rate may rise by a fixed number of points or by a fixed factor in the odds. Both are
        fitted, and the better fit counts.
        """
        values, expected = self._values[inside], self._expected[inside]
        rise = float(self._excess[inside].mean())
        if rise <= 0 or not self._bounded:
            return max(rise, 0) ** 2 * len(values) / (2 * self._noise)
        expit = scipy.special.expit
        log_odds, shift = scipy.special.logit(expected), 0.0
        for _ in range(4):  # Newton's method
            shifted = expit(log_odds + shift)
            shift += float(np.clip((values - shifted).sum() / (shifted @ (1 - shifted) + 1e-9), -1.5, 1.5))
        ratios = [
            values @ np.log(shifted / expected) + (1 - values) @ np.log((1 - shifted) / (1 - expected))
            for shifted in (np.minimum(expected + rise, 0.999), np.minimum(expit(log_odds + shift), 1 - 1e-6))
        ]
        return float(max(ratios)) / self._noise

    def _drift_evidence(self, outside: Mask) -> float:
        """Return the evidence for a small drift in the runs outside a cohort.

        It is added to the cohort's score. Otherwise such a drift would make the whole fleet the best cohort.
        """
        if not outside.any():
            return 0
        mean, variance = self._mean_excess(outside), float(self._variance[outside].mean())
        odds_limit = _MAX_DRIFT_LOG_ODDS * variance if self._bounded else np.inf
        drift = min(max(mean, 0), _MAX_DRIFT_EFFECTS * self._min_effect, odds_limit)
        evidence = drift * (mean - drift / 2) * outside.sum() / (variance * self._noise)
        return max(float(evidence) - _DRIFT_PENALTY, 0)

    def _rough_scores(self, rows: Mask) -> Floats:
        """Return every cohort's evidence in `rows`, by a quadratic approximation, minus its penalty."""
        excess = np.maximum(self._sum_by_cohort(self._excess * rows), 0)
        # A third of the excess is the term that Bernstein's inequality adds for bounded values. Without it,
        # a few failures in a small cohort would score too high.
        variance = self._sum_by_cohort(self._variance * rows) + self._bounded * excess / 3
        scores: Floats = excess**2 / (2 * self._noise * variance + 1e-9) - self._penalties
        return scores

    def _penalty(self, number: int, synonyms: list[int]) -> float:
        return float(self._penalties[[number, *synonyms]].min()) - _RELEASE_BONUS * self._is_release(number)

    def _is_release(self, number: int) -> bool:
        """Return True if the cohort names releases, and almost all of its runs belong to them."""
        releases = matching_releases(self._index.cohort(number), self._releases)
        release_runs = sum(int(release.members(self._codes).sum()) for release in releases)
        return release_runs > 0.9 * float(self._runs[number])

    def _parents(self, number: int) -> list[int]:
        """Return the one-dimension cohorts that a two-dimension cohort is part of."""
        definitions = self._index.definitions
        if definitions[number, 2] < 0:
            return []
        halves = definitions[number].reshape(2, 1, 2)
        matches_a_half = (definitions[:, :2] == halves).all(axis=2).any(axis=0)
        parents: Ints = np.flatnonzero(matches_a_half & (definitions[:, 2] < 0))
        return [int(parent) for parent in parents]

    def _members(self, number: int) -> Mask:
        return members(self._codes, self._index.cohort(number))

    def _mean_excess(self, rows: Mask) -> float:
        return float(self._excess[rows].mean()) if rows.any() else 0.0

    def _sum_by_cohort(self, values: Floats) -> Floats:
        by_group = np.repeat(np.bincount(self._group, values), self._cohorts_of_group.shape[1])
        return np.bincount(self._cohorts_of_group.ravel(), by_group, len(self._index)).astype(np.float64)
