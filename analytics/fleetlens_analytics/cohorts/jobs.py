"""Feeds the scan from the stream of runs, and writes what it finds.

Nothing but findings is saved. After a restart, or a tick that failed half way, the scan is rebuilt
from them and from the stored runs, and it knows a run that it is given again by its trace id.
"""

from fleetlens_analytics.cohorts import observations
from fleetlens_analytics.cohorts.acceptance import ACCEPTANCES, accepted_among
from fleetlens_analytics.cohorts.scan import Scan
from fleetlens_core.jobs import JobFactory
from fleetlens_core.model.finding import Finding, FindingStatus
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import Feed, Stream, progress, write_batch

_MOST_FINDINGS = 5_000


class CohortScan:
    name = "cohorts"
    interval = 15.0

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings.cohorts
        self._store = store
        self._feed = Feed(store, Stream.RUNS, self.name)
        self._scan: Scan | None = None
        self._unwritten: dict[str, Finding] = {}
        self._active: set[str] = set()
        self._version = 0
        self._acceptances_seen = -1

    def tick(self) -> bool:
        store = self._store
        scan = self._scan or self._restore()
        if manifests := self._feed.poll():
            runs = observations.in_batches(store, [manifest.batch_id for manifest in manifests])
            if not runs.is_empty():
                self._scan = None
                self._note(scan.observe(runs, store.now()))
        self._scan = scan
        self._write()
        self._feed.commit()
        self._accept(scan)
        return self._feed.behind

    def _restore(self) -> Scan:
        store = self._store
        findings = store.select(
            Finding,
            "FROM findings FINAL WHERE trace_id = '' AND metric != ''"
            " AND JSONHas(evidence, 'cannot_tell_from')"
            f" ORDER BY status = 'active' DESC, detected_at DESC LIMIT {_MOST_FINDINGS}",
        )
        scan = Scan(self._settings, reversed(findings))
        self._active = {finding.id for finding in findings if finding.status is FindingStatus.ACTIVE}
        self._version = max((finding.version for finding in findings), default=0)
        self._feed = Feed(store, Stream.RUNS, self.name)
        if position := progress(store, self.name):
            runs = observations.closed_before(store, position, self._settings.history_runs * 3 // 4)
            if not runs.is_empty():
                self._note(scan.restore(runs, store.now()))
        self._scan = scan
        return scan

    def _accept(self, scan: Scan) -> None:
        store = self._store
        requests = store.writes[ACCEPTANCES]
        if self._active and not (store.embedded and requests == self._acceptances_seen):
            for finding_id in accepted_among(store, self._active):
                self._note(scan.accept(finding_id, store.clock.now()))
            self._acceptances_seen = requests
            self._write()

    def _note(self, findings: list[Finding]) -> None:
        for finding in findings:
            self._unwritten[finding.id] = finding
            (self._active.add if finding.status is FindingStatus.ACTIVE else self._active.discard)(finding.id)

    def _write(self) -> None:
        if not self._unwritten:
            return
        self._version = max(self._version + 1, self._store.clock.now())
        for finding in self._unwritten.values():
            finding.version = self._version
        write_batch(self._store, Stream.FINDINGS, "findings", list(self._unwritten.values()))
        self._unwritten = {}


JOBS: list[JobFactory] = [CohortScan]
