"""The job that runs the fault finder on closed runs."""

import msgspec
import polars as pl

from fleetlens_analytics.detectors.environment.finder import MAX_FAULTS, FaultFinder
from fleetlens_analytics.new_runs.reader import RunReader, latest_revisions
from fleetlens_core.model.blame import Blame, EnvironmentRun
from fleetlens_core.queries import acceptances
from fleetlens_core.queries.findings import (
    environment_fault_findings,
    publish_findings,
    publish_findings_after_crash,
)
from fleetlens_core.queries.summaries.environment_runs import recent_runs
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import progress


class EnvironmentFaults:
    """Reads closed runs and users' acceptances, and writes `environment_fault` findings.

    It holds a `FaultFinder` in memory, which is never saved. After a restart or a failed tick, the job
    rebuilds the finder from the stored findings and the latest runs.
    """

    name = "environment_faults"
    interval = 15.0

    def __init__(self, settings: Settings, store: Store, reader: RunReader | None = None) -> None:
        self._store = store
        self._reader = reader or RunReader(store)
        self._feed = self._reader.feed(self.name, _closed_runs)
        self._finder: FaultFinder | None = None
        self._version = 0

    def tick(self) -> bool:
        store = self._store
        finder = self._finder or self._restore()
        batches = self._feed.poll()
        runs = _to_runs(self._feed.rows(batches)) if batches else []
        self._finder = None  # if anything below fails, the next tick rebuilds the finder
        finder.observe(runs)
        self._apply_acceptances(finder)
        if findings := finder.changed_findings():
            self._version = max(self._version + 1, store.clock.now())
            for finding in findings:
                finding.version = self._version
            publish_findings(store, findings)
        self._finder = finder
        self._feed.commit()
        return self._feed.behind

    def _restore(self) -> FaultFinder:
        store = self._store
        self._feed = self._reader.feed(self.name, _closed_runs)
        findings = environment_fault_findings(store, limit=5 * MAX_FAULTS)
        self._version = max((finding.version for finding in findings), default=0)
        finder = FaultFinder(reversed(findings))
        if position := progress(store, self.name):
            publish_findings_after_crash(store, position)
            finder.observe(recent_runs(store, closed_by=position))
        return finder

    def _apply_acceptances(self, finder: FaultFinder) -> None:
        faults = finder.active_faults()
        for finding_id in acceptances.accepted_among(self._store, faults):
            faults[finding_id].accept()


def _closed_runs(rows: pl.DataFrame) -> pl.DataFrame:
    # A run cannot end after its last span arrived. If it seems to, its sender's clock is ahead.
    at = pl.min_horizontal("ended_at", "last_seen")
    names = "trace_id", "agent", "node", "session_id", "blame", "failure_dimensions", "owners_json"
    return rows.lazy().filter("is_run", "closed").select("batch_id", "version", *names, at=at).collect()


def _to_runs(rows: pl.DataFrame) -> list[EnvironmentRun]:
    """Return the runs in order of end time. Runs share equal values, so none may be changed."""
    rows = latest_revisions(rows).sort("at", "trace_id")
    blames = {each: msgspec.json.decode(each or "{}", type=Blame) for each in rows["blame"].unique()}
    owners = {each: msgspec.json.decode(each) for each in rows["owners_json"].unique()}
    return [
        EnvironmentRun(
            trace_id=trace_id,
            agent=agent,
            node=node,
            session_id=session_id,
            at=at,
            blame=blames[blame],
            failure_dimensions=msgspec.json.decode(dimensions) if dimensions else {},
            owners=owners[owned_by],
        )
        for trace_id, agent, node, session_id, blame, dimensions, owned_by, at in rows.iter_rows()
    ]
