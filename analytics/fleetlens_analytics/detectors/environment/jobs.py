"""Feeds the watch from the stream of runs, and writes its findings.

Nothing else is saved. After a restart, or a tick that failed half way, the watch is rebuilt from its
findings and the latest runs.
"""

from fleetlens_analytics.baselines.visible_work import WorkLearner
from fleetlens_analytics.cohorts.acceptance import ACCEPTANCES, accepted_among
from fleetlens_analytics.detectors.environment import trials
from fleetlens_analytics.detectors.environment.watch import MOST_FAULTS, Watch
from fleetlens_core.jobs import JobFactory
from fleetlens_core.model.finding import Finding
from fleetlens_core.model.kinds import Kind
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import Feed, Stream, progress, publish_stranded, write_batch


class EnvironmentFaults:
    name = "environment_faults"
    interval = 15.0

    def __init__(self, settings: Settings, store: Store) -> None:
        self._store = store
        self._feed = Feed(store, Stream.RUNS, self.name)
        self._watch: Watch | None = None
        self._version = 0
        self._acceptances_seen = -1

    def tick(self) -> bool:
        store = self._store
        watch = self._watch or self._restore()
        manifests = self._feed.poll()
        new = trials.in_batches(store, [manifest.batch_id for manifest in manifests]) if manifests else []
        self._watch = None
        watch.observe(new)
        self._accept(watch)
        if findings := watch.news():
            self._version = max(self._version + 1, store.clock.now())
            for finding in findings:
                finding.version = self._version
            write_batch(store, Stream.FINDINGS, "findings", findings)
        self._watch = watch
        self._feed.commit()
        return self._feed.behind

    def _restore(self) -> Watch:
        store = self._store
        self._feed, self._acceptances_seen = Feed(store, Stream.RUNS, self.name), -1
        findings = store.select(
            Finding,
            f"FROM findings FINAL WHERE trace_id = '' AND kind = '{Kind.ENVIRONMENT_FAULT}'"
            " AND JSONHas(evidence, 'errors')"
            f" ORDER BY status = 'active' DESC, detected_at DESC LIMIT {5 * MOST_FAULTS}",
        )
        self._version = max((finding.version for finding in findings), default=0)
        watch = Watch(reversed(findings))
        if position := progress(store, self.name):
            publish_stranded(store, Stream.FINDINGS, "findings", position)
            watch.observe(trials.closed_before(store, position))
        return watch

    def _accept(self, watch: Watch) -> None:
        store, standing = self._store, watch.standing()
        requests = store.writes[ACCEPTANCES]
        if standing and not (store.embedded and requests == self._acceptances_seen):
            for finding_id in accepted_among(store, set(standing)):
                standing[finding_id].accept()
            self._acceptances_seen = requests


JOBS: list[JobFactory] = [WorkLearner, EnvironmentFaults]
