"""Decides from its runs whether a regression has a cause of its own, or belongs to an incident that exists.

It belongs to an incident in two cases:

- *It disappears without that incident's runs.* Looping runs also fail and cost more, so the cohort scan
  reports them again. This is tested again at each revision, and a regression that remains gets its own
  incident.
- *It is the same change as another regression:* it began at the same time, in the same runs. One bad prompt
  moves several metrics, and can be named by its tag or by its variant.

The tests compare the mean badness of some runs with the finding's expected level, by a normal approximation
that treats runs as independent. When they cannot decide that runs are unaffected, the regression keeps its
own incident, because a second alert costs less than a hidden cause.
"""

import math
from collections.abc import Mapping, Sequence
from datetime import datetime

import numpy as np
import polars as pl

from fleetlens_analytics.cohorts.frames import to_badness
from fleetlens_analytics.cohorts.metrics import LATENCY, configured_metrics, metric_named
from fleetlens_analytics.detectors.registry import DETECTORS
from fleetlens_analytics.incidents.findings import IncomingFinding
from fleetlens_analytics.incidents.grouping import Grouping
from fleetlens_analytics.statistics import Floats, Mask
from fleetlens_core.clock import HOUR, MINUTE, from_datetime
from fleetlens_core.model.finding import Finding, FindingStatus
from fleetlens_core.model.incident import Incident, IncidentFinding
from fleetlens_core.model.symptom import SYMPTOM_RATE, is_symptom_metric
from fleetlens_core.queries import incident_findings, incidents
from fleetlens_core.queries.findings import findings_by_key
from fleetlens_core.queries.summaries import regression_runs
from fleetlens_core.queries.summaries.cohorts import Selection
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

_MAX_RUNS = 5000
_MAX_OTHERS = 100
# Standard errors. The tests are repeated at each revision, so the usual two would often be passed by chance.
_CLEARLY = 3.0
# Runs that never vary would make any difference clear, so an amount's logarithm is given this variance.
_MIN_VARIANCE = 0.01
_MOST_OF_THE_LOSS = 0.5
_NEARLY_ALL_RUNS = 0.8
# Two sets of bad runs can overlap by chance if one is very small, or holds most runs.
_MIN_BAD_RUNS, _MOSTLY_BAD = 10, 0.6
# Two estimates of one onset differ by about this much. With no runs to test, they may differ by the second.
_SAME_ONSET, _UNTESTED_ONSET = 10 * MINUTE, HOUR
_COST_METRICS = ("tokens", "cost_usd", LATENCY)


class _Runs:
    """Some of a regression's runs, newest first, with how much worse than expected each one is."""

    def __init__(self, finding: Finding, rows: pl.DataFrame, settings: Settings) -> None:
        metric = metric_named(finding.metric)
        expected, observed = to_badness(
            metric.name, pl.Series([float(finding.evidence[name]) for name in ("expected", "observed")])
        )
        values = to_badness(metric.name, rows["value"])
        self.rows = rows.filter(~np.isnan(values))
        self.excess: Floats = values[~np.isnan(values)] - expected
        self._bounded, self._expected, self._effect = metric.bounded, expected, observed - expected
        self._least_effect = metric.least_effect(settings.cohorts)
        self._baseline_runs = finding.evidence.get("baseline_runs") or math.inf

    def everything(self) -> Mask:
        return np.ones(len(self.excess), bool)

    def in_cohort(self, number: int) -> Mask:
        return np.asarray(self.rows[f"in{number}"].to_numpy(), bool)

    def since(self, onset: int) -> Mask:
        return np.asarray(self.rows["started_at"].to_numpy() >= onset)

    def hold_most_of_the_loss(self, runs: Mask) -> bool:
        return bool(0 < _MOST_OF_THE_LOSS * self.excess.sum() <= self.excess[runs].sum())

    def bad_ids(self) -> set[str]:
        """Return the runs that are worse than expected, or none if chance could make them overlap."""
        bad = self.excess > 0
        is_telling = self._bounded and bad.sum() >= _MIN_BAD_RUNS and bad.mean() < _MOSTLY_BAD
        return set(self.rows["trace_id"].filter(bad)) if is_telling else set()

    def are_worse(self, runs: Mask) -> bool:
        """Return True if the runs are clearly worse than expected. A new cause shows first in the newest."""
        for part in (self.excess[runs], self.excess[runs][: max(int(runs.sum()) // 4, 1)]):
            if len(part):
                error = self._error(part, self._expected, 1 / self._baseline_runs)
                if part.mean() > max(self._least_effect, _CLEARLY * error):
                    return True
        return False

    def are_unaffected(self, runs: Mask) -> bool:
        """Return True if the runs are clearly better than the regression's level, and not clearly bad."""
        part = self.excess[runs]
        if not len(part) or self.are_worse(runs):
            return False
        return bool(part.mean() + _CLEARLY * self._error(part, self._expected + self._effect) < self._effect)

    def _error(self, part: Floats, level: float, extra: float = 0) -> float:
        """Return the standard error of a mean. A few runs may be alike by chance, so all runs count too."""
        least = min(level * (1 - level), self.excess.var()) if self._bounded else _MIN_VARIANCE
        if len(part) < len(self.excess) / 10:
            least = max(least, self.excess.var())
        return math.sqrt(max(part.var(), least) * (1 / len(part) + extra))


class Regressions:
    """Places the regressions of one update. The findings about single runs must be stored first."""

    def __init__(self, settings: Settings, store: Store, grouping: Grouping, now: int) -> None:
        self._settings, self._store, self._grouping, self._now = settings, store, grouping, now
        self._metrics = configured_metrics(settings)
        self._active: dict[str, tuple[Finding, Incident]] = {}
        """The active regressions that are main findings of open incidents, by id."""

    def place(self, findings: Sequence[IncomingFinding], stored: Mapping[str, IncidentFinding]) -> None:
        """`stored` holds the rows of earlier versions, by finding id."""
        if not findings:
            return
        grouping = self._grouping
        ids = [i.id for i in grouping.incidents.values() if i.kind is findings[0].kind and i.ended_at is None]
        active = incident_findings.active(self._store, ids)
        rows = {each.finding_id: each for each in active if not each.informational}
        for each in findings_by_key(self._store, [("", key) for key in list(rows)[:_MAX_OTHERS]]):
            self._active[each.id] = each, grouping.incidents[rows[each.id].incident_id]
        for finding in findings:
            assert finding.source
            row = self._place(finding, finding.source, stored.get(finding.row.finding_id))
            if row is not None:
                self._active.pop(row.finding_id, None)
                if (
                    row.status is FindingStatus.ACTIVE
                    and not (row.related or row.informational)
                    and grouping.is_open(row.incident_id)
                ):
                    self._active[row.finding_id] = finding.source, grouping.incidents[row.incident_id]

    def _place(
        self, incoming: IncomingFinding, finding: Finding, stored: IncidentFinding | None
    ) -> IncidentFinding | None:
        grouping = self._grouping
        others = [(other, where) for other, where in self._active.values() if other.id != finding.id]
        taken = {where.id for _, where in others}
        others = [(other, where) for other, where in others if _may_share_runs(finding, other)][-_MAX_OTHERS:]
        current = stored if grouping.stays(incoming, stored) else None
        if current:
            # The scan may narrow a cohort, and so show that two regressions are not the same change.
            renamed = current.incident_id in taken and current.cohort != incoming.row.cohort
            is_news = finding.status is FindingStatus.ACTIVE and finding.version >= current.version
            if not (is_news and (current.related or current.informational or renamed)):
                return grouping.assign(incoming, current)
        elif finding.status is FindingStatus.WITHDRAWN:
            return None

        runs = self._runs(finding, [other for other, _ in others])
        numbered = [(n, *each) for n, each in enumerate(others) if not self._began_apart(finding, each[0])]
        host = runs and self._explaining_incident(finding, runs, numbered, current)
        if current and current.informational:
            # An earlier release gave an explained regression an incident of its own, which sent no alert.
            incoming.row.informational = bool(host)
            return grouping.assign(incoming, current)
        host = host or next(
            (i for n, other, i in numbered if self._same_change(finding, runs, other, n)), None
        )
        if current and host and host.id == current.incident_id:
            return grouping.assign(incoming, current)
        if current:
            grouping.remove(current)
            incoming.row.joined_at = max(self._now, current.joined_at + 1)
        if host:
            return grouping.add(incoming, host, related=not host.standing)
        # An open incident about the same cohort is now known to be about another change.
        return grouping.assign(incoming, None, apart_from=taken)

    def _explaining_incident(
        self,
        finding: Finding,
        runs: _Runs,
        others: Sequence[tuple[int, Finding, Incident]],
        current: IncidentFinding | None,
    ) -> Incident | None:
        """If the regression disappears without other incidents' runs, return the one that has most."""
        held, certain = self._runs_of_incidents(finding, runs)
        for number, other, incident in others:
            theirs = runs.in_cohort(number) & runs.since(_onset(other))
            # Any regression disappears without nearly all of its runs. `_same_change` decides that case.
            if runs.are_unaffected(~theirs):
                held[incident.id] = held.get(incident.id, False) | theirs
        if not held:
            return None
        explained = np.any(list(held.values()), axis=0)
        if runs.are_worse(~explained):
            return None
        if current and current.related and current.incident_id in held:
            return self._grouping.incidents[current.incident_id]
        if not runs.hold_most_of_the_loss(explained):
            return None
        best = max(held, key=lambda key: (runs.excess[held[key]].sum(), key))
        return self._grouping.incidents[best] if best in certain or runs.are_unaffected(~explained) else None

    def _runs_of_incidents(self, finding: Finding, runs: _Runs) -> tuple[dict[str, Mask], set[str]]:
        """Return the regression's runs in each incident whose problem can move its metric, by incident id.

        Also return the ids of those whose problem certainly moves it. They need no other runs as a control.
        """
        detectors = {each.kind.value: each for each in DETECTORS}
        certain = {
            kind
            for kind, each in detectors.items()
            if each.explains_regressions or (each.rate and each.rate.name == finding.metric)
        }
        costly = {k for k, each in detectors.items() if each.raises_cost and finding.metric in _COST_METRICS}
        held: dict[str, Mask] = {}
        certain_ids = set()
        trace_ids = runs.rows["trace_id"]
        groups = incident_findings.runs_by_incident(self._store, certain | costly, trace_ids, _onset(finding))
        known = self._grouping.incidents
        self._grouping.include(incidents.by_ids(self._store, {g.incident_id for g in groups} - known.keys()))
        for group in groups:
            incident = known.get(group.incident_id)
            # Runs at an agent's usual rate are part of the expected level.
            if not incident or incident.background:
                continue
            kind = group.kind or incident.kind
            # Doubtful findings send no alert, so they must not hide one, unless only money is at stake.
            if kind in certain | costly and (group.sure or detectors[kind].only_costs_money):
                inside = trace_ids.is_in(group.trace_ids).to_numpy()
                held[incident.id] = held.get(incident.id, False) | inside
                certain_ids |= {incident.id} if kind in certain else set()
        return held, certain_ids

    def _same_change(self, finding: Finding, runs: _Runs | None, other: Finding, number: int) -> bool:
        """Return True if two regressions that began together are about the same runs."""
        inside, around = _is_within(finding, other), _is_within(other, finding)
        if inside and around:
            return True
        # Each metric is located on its own few bad runs, so one change may get a narrower cohort for one.
        if (inside and other.release) or (around and finding.release):
            return True
        metrics = finding.metric, other.metric
        if (inside or around) and SYMPTOM_RATE in metrics and all(map(is_symptom_metric, metrics)):
            return True
        if not runs or not runs.in_cohort(number).any() or not (theirs := self._runs(other, [finding])):
            return False
        shared = theirs.in_cohort(0)
        if min(runs.in_cohort(number).mean(), shared.mean()) >= _NEARLY_ALL_RUNS:
            return True
        fewer, more = sorted((runs.bad_ids(), theirs.bad_ids()), key=len)
        if fewer and len(fewer & more) >= _NEARLY_ALL_RUNS * len(fewer):
            return True
        # The new regression may be the part of the older one that holds all of its loss.
        return theirs.hold_most_of_the_loss(shared) and theirs.are_unaffected(~shared)

    def _began_apart(self, one: Finding, other: Finding) -> bool:
        """Return True if the later regression was not yet there when the earlier one began."""
        earlier, later = sorted((one, other), key=_onset)
        gap = _onset(later) - _onset(earlier)
        if gap <= _SAME_ONSET:
            return False
        if between := self._runs(later, period=(_onset(earlier), _onset(later))):
            return between.are_unaffected(between.everything())
        return bool(later.release) or gap > _UNTESTED_ONSET

    def _runs(
        self, finding: Finding, others: Sequence[Finding] = (), period: tuple[int, int] | None = None
    ) -> _Runs | None:
        """Read the runs that the finding measured, or its cohort's runs in another period."""
        evidence = finding.evidence
        if not evidence.keys() >= {"expected", "observed"}:
            return None
        metric = self._metrics.get(finding.metric) or metric_named(finding.metric)
        # The findings about later runs may not have reached their incidents yet.
        as_of = _time(evidence.get("as_of"), self._now)
        since, until = period or (_onset(finding), _time(evidence.get("ended_at"), as_of) + 1)
        rows = regression_runs.newest(
            self._store,
            Selection(since, until, finding.cohort),
            metric.number,
            metric.parameters,
            ended_by=as_of,
            cohorts=[each.cohort for each in others],
            limit=_MAX_RUNS,
        )
        runs = None if rows.is_empty() else _Runs(finding, rows, self._settings)
        return runs if runs and len(runs.excess) else None


def _onset(finding: Finding) -> int:
    return finding.onset or finding.detected_at


def _time(text: str | None, default: int) -> int:
    return from_datetime(datetime.fromisoformat(text)) if text else default


def _values(finding: Finding) -> dict[str, str]:
    """Return the dimension values that all of the finding's runs have."""
    return finding.dimensions | finding.cohort


def _may_share_runs(one: Finding, other: Finding) -> bool:
    theirs = _values(other)
    return all(theirs.get(name, value) == value for name, value in _values(one).items())


def _is_within(inner: Finding, outer: Finding) -> bool:
    return outer.cohort.items() <= _values(inner).items()
