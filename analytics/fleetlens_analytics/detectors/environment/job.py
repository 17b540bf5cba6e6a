"""The job that runs the fault finder on closed runs."""

from fleetlens_analytics.detectors.environment.finder import MAX_FAULTS, FaultFinder
from fleetlens_core.queries import acceptances
from fleetlens_core.queries.findings import (
    environment_fault_findings,
    publish_findings,
    publish_findings_after_crash,
)
from fleetlens_core.queries.summaries.environment_runs import recent_runs, runs_in_batches
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import Feed, Stream, progress


class EnvironmentFaults:
    """Reads closed runs and users' acceptances, and writes `environment_fault` findings.

    It holds a `FaultFinder` in memory, which is never saved. After a restart or a failed tick, the job
    rebuilds the finder from the stored findings and the latest runs.
    """

    name = "environment_faults"
    interval = 15.0

    def __init__(self, settings: Settings, store: Store) -> None:
        self._store = store
        self._feed = Feed(store, Stream.RUNS, self.name)
        self._finder: FaultFinder | None = None
        self._version = 0

    def tick(self) -> bool:
        store = self._store
        finder = self._finder or self._restore()
        batches = self._feed.poll()
        runs = runs_in_batches(store, batches.ids) if batches else []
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
        self._feed = Feed(store, Stream.RUNS, self.name)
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
