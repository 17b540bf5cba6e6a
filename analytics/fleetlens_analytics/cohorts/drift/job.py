"""The job that finds new releases, and writes a finding for each one that behaves differently."""

from collections.abc import Collection
from functools import reduce
from typing import NamedTuple

import polars as pl

from fleetlens_analytics.cohorts.drift.behaviour import MIN_SESSIONS, Move, what_moved
from fleetlens_analytics.cohorts.drift.control import Comparison, with_control
from fleetlens_analytics.cohorts.releases import MAX_RELEASE_AGE
from fleetlens_analytics.cohorts.wording import cohort_words
from fleetlens_analytics.variants.changes import add_prompt_change
from fleetlens_core.clock import HOUR, rfc3339
from fleetlens_core.model.dimensions import RELEASE_DIMENSIONS
from fleetlens_core.model.finding import Finding, FindingStatus, finding_id
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.owners import together
from fleetlens_core.model.prompt import PROMPT_CHANGE, PROMPT_VARIANT
from fleetlens_core.queries.findings import drift_findings, publish_findings
from fleetlens_core.queries.owners import owners_of_agents
from fleetlens_core.queries.summaries import drift
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

_HISTORY_HOURS = 7 * 24
_UNUSED_HOURS = 24
_RECOUNTED_HOURS = 3  # a run is counted when it closes, under the hour in which it was first seen
_GROWTH_BETWEEN_TESTS = 1.25
_MAX_RUNS = 2_000
_MAX_COUNTS = 100_000
_MAX_FINDINGS = 1_000
_TESTS_PER_TICK = 5
_EXAMPLES = 3


class _Release(NamedTuple):
    agent: str
    dimension: str
    value: str
    runs: int
    onset: int
    first_hour: int
    last_hour: int

    @property
    def cohort(self) -> dict[str, str]:
        return {"agent": self.agent, self.dimension: self.value}

    @property
    def id(self) -> str:
        return finding_id(Kind.DRIFT, self.agent, self.dimension, self.value)


class Drift:
    """Reads closed runs, and writes `drift` findings. The incidents job ignores these, so they never alert.

    It holds a week's hourly counts of each agent's release values, and the size at which it last tested each
    release. After a restart it counts and tests again.
    """

    name = "drift"
    interval = 120.0

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._counts: pl.DataFrame | None = None
        self._counted_hour = 0
        self._tested_runs: dict[str, int] = {}

    def tick(self) -> bool:
        now = self._store.now()
        releases = self._releases(now // HOUR)
        findings = {each.id: each for each in drift_findings(self._store, _MAX_FINDINGS)}
        in_use = {each.id: each for each in releases if now // HOUR - each.last_hour <= _UNUSED_HOURS}
        for finding in findings.values():
            if finding.status is FindingStatus.ACTIVE and finding.id not in in_use:
                self._end(finding, "normal" if self._is_used(finding, now // HOUR) else "unused", now)
        tested = self._tested_runs = {key: runs for key, runs in self._tested_runs.items() if key in in_use}
        due = [
            release
            for key, release in in_use.items()
            if tested.get(key, 0) < _MAX_RUNS and release.runs >= _GROWTH_BETWEEN_TESTS * tested.get(key, 0)
            if key not in findings or findings[key].status is FindingStatus.ACTIVE
        ]
        for release in due[:_TESTS_PER_TICK]:
            tested[release.id] = self._test(release, findings, now)
        # A release whose runs are too recent stays due. Ticking again at once would only repeat its test.
        done = all(_GROWTH_BETWEEN_TESTS * tested[each.id] > each.runs for each in due[:_TESTS_PER_TICK])
        return done and len(due) > _TESTS_PER_TICK

    def _releases(self, hour: int) -> list[_Release]:
        """Return the recent values that appeared after another value of their agent and dimension."""
        oldest = max(hour - _HISTORY_HOURS, 0)
        since = max(self._counted_hour - (1 if hour == self._counted_hour else _RECOUNTED_HOURS), oldest)
        names = [*RELEASE_DIMENSIONS, *self._settings.cohorts.release_dimensions]
        parts = [drift.values_by_hour(self._store, since, names, _MAX_COUNTS)]
        if self._counts is not None:
            parts.append(self._counts.filter(pl.col("seen_hour").is_between(oldest, since, closed="left")))
        parts = [each for each in parts if not each.is_empty()]
        self._counts = pl.concat(parts).top_k(_MAX_COUNTS, by="runs") if parts else None
        self._counted_hour = hour
        if self._counts is None:
            return []
        values = self._counts.group_by("agent_name", "dimension", "value").agg(
            pl.sum("runs"), pl.min("onset"), first=pl.min("seen_hour"), last=pl.max("seen_hour")
        )
        new = values.filter(
            pl.col("onset") > pl.min("onset").over("agent_name", "dimension"),
            pl.col("first") > hour - MAX_RELEASE_AGE // HOUR,
            pl.col("runs") >= MIN_SESSIONS,
        )
        order = {name: n for n, name in enumerate(RELEASE_DIMENSIONS)}  # versions come before these
        return sorted(map(_Release._make, new.rows()), key=lambda each: (order.get(each.dimension, -1), each))

    def _is_used(self, finding: Finding, hour: int) -> bool:
        [(dimension, value)] = [each for each in finding.cohort.items() if each[0] != "agent"]
        recent = pl.col("seen_hour") >= hour - _UNUSED_HOURS
        names = {"agent_name": finding.cohort["agent"], "dimension": dimension, "value": value}
        return self._counts is not None and not self._counts.filter(recent, **names).is_empty()

    def _test(self, release: _Release, findings: dict[str, Finding], now: int) -> int:
        """Write, update or end the release's finding. Return how many of its runs need no further test."""
        agent, dimension, value, runs, onset, first_hour, _ = release
        hours = max(first_hour - _HISTORY_HOURS, 0), first_hour
        rows = drift.runs_around(self._store, agent, dimension, value, onset, hours, _MAX_RUNS)
        if rows.is_empty():
            return runs
        # Short runs close first. Leave out the runs that started so recently that a long one is still open.
        latest_start = now - int((rows["ended_at"] - rows["started_at"]).quantile(0.99) or 0)
        if onset > latest_start:
            return 0
        comparison = with_control(rows, dimension, value, onset, self._settings.cohorts)
        earlier = findings.get(release.id)
        if not comparison or (not earlier and _is_reported(release, comparison, findings.values())):
            return runs
        settled = comparison.runs.filter(pl.col("started_at") <= latest_start)
        if settled.is_empty():
            return 0
        reported = [each["what"] for each in earlier.evidence["moved"]] if earlier else []
        if moves := what_moved(settled, reported):
            findings[release.id] = _to_finding(release, comparison, moves, earlier, now)
            owners = owners_of_agents(self._store, [agent], hours[0] * HOUR).values()
            findings[release.id].owners = reduce(together, owners) if owners else {}
            self._write(findings[release.id], now)
        elif earlier:
            self._end(earlier, "recovered", now)
        return runs * int(settled["is_new"].sum()) // int(comparison.runs["is_new"].sum())

    def _end(self, finding: Finding, resolution: str, now: int) -> None:
        finding.status = FindingStatus.RESOLVED
        finding.evidence |= {"resolution": resolution, "resolved_at": rfc3339(now)}
        self._write(finding, now)

    def _write(self, finding: Finding, now: int) -> None:
        add_prompt_change(self._store, finding, with_text=self._settings.redaction.store_content)
        finding.version = max(finding.version + 1, now)
        publish_findings(self._store, [finding])


def _is_reported(release: _Release, comparison: Comparison, findings: Collection[Finding]) -> bool:
    """Return True if a finding names another value that arrived together with this one."""
    together = {"agent": release.agent, **comparison.came_with}.items()
    return any(each.cohort.items() <= together for each in findings)


def _to_finding(
    release: _Release, comparison: Comparison, moves: list[Move], earlier: Finding | None, now: int
) -> Finding:
    dimension, new = release.dimension, comparison.runs.filter("is_new")
    evidence = {
        "moved": [
            {
                "what": move.what,
                "before": round(move.before, 3),
                "after": round(move.after, 3),
                "runs": move.runs,
                "control_runs": move.control_runs,
            }
            for move in moves
        ],
        "runs": max(move.runs for move in moves),
        "compared_with": [{dimension: comparison.control}],
        "came_with": comparison.came_with,
        "as_of": rfc3339(now),
    }
    variant = (comparison.came_with | release.cohort).get(PROMPT_VARIANT)
    if variant and (variants := comparison.control_variants):
        evidence[PROMPT_CHANGE] = {"agent": release.agent, "variant": variant, "earlier": variants}
    return Finding(
        id=release.id,
        kind=Kind.DRIFT,
        summary=f"{release.agent} behaves differently with {cohort_words({dimension: release.value})}"
        f" than with {comparison.control}: {'; '.join(map(str, moves))}."
        " This does not show that it is worse.",
        detected_at=earlier.detected_at if earlier else now,
        evidence=evidence,
        informational=True,
        onset=release.onset,
        dimensions=release.cohort,
        cohort=release.cohort,
        examples=earlier.examples if earlier else new["trace_id"].tail(_EXAMPLES).to_list(),
        version=earlier.version if earlier else 0,
    )
