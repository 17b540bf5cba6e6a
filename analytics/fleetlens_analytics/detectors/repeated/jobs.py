"""Sets each labelled run beside the earlier ones. Without such runs it reads no row and holds nothing."""

from collections.abc import Callable
from typing import NamedTuple

from fleetlens_analytics.detectors.repeated import replay_divergence, split_leak
from fleetlens_analytics.detectors.repeated.closed import Closed, Memory
from fleetlens_core.clock import DAY, HOUR
from fleetlens_core.jobs import JobFactory
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import Feed, Stream, write_batch


class _Check(NamedTuple):
    memory: Callable[[], Memory]
    days: int
    restored: str
    """Which of the runs of those days to read after a restart."""


_CHECKS = {
    # Each task's first run. Splits take turns, so that a small one is read whole.
    split_leak.LABEL: _Check(
        split_leak.Splits,
        90,
        "SELECT * FROM (SELECT * FROM ({runs}) ORDER BY started_at LIMIT 1 BY labels['dataset_split'],"
        f" labels['task_id'], JSONExtractRaw(details, '{split_leak.KIND}'))"
        " ORDER BY row_number() OVER (PARTITION BY labels['dataset_split'] ORDER BY started_at DESC)"
        f" LIMIT {split_leak.MOST_TASKS}",
    ),
    replay_divergence.LABEL: _Check(
        replay_divergence.Messages,
        14,
        f"{{runs}} ORDER BY started_at DESC LIMIT {replay_divergence.MOST_MESSAGES}",
    ),
}
_OWN_DETAILS = ", ',', ".join(
    f"""'"{kind}":', ifNull(nullIf(JSONExtractRaw(summaries.details, '{kind}'), ''), 'null')"""
    for kind in (split_leak.KIND, replay_divergence.KIND)
)
_COLUMNS = (
    "trace_id, agent, dimensions['environment'] AS environment, started_at, labels, finding_kinds,"
    f" concat(char(123), {_OWN_DETAILS}, char(125)) AS details"
)
_CLOSED = "is_run AND state != 'open'"


class RepeatedWork:
    name = "repeated_work"
    interval = 15.0

    def __init__(self, settings: Settings, store: Store) -> None:
        self._store = store
        self._feed = Feed(store, Stream.RUNS, self.name)
        self._memories: dict[str, Memory] = {}

    def tick(self) -> bool:
        if manifests := self._feed.poll():
            runs = self._store.select(
                Closed,
                f"FROM (SELECT {_COLUMNS} FROM summaries WHERE batch_id IN {{ids:Array(String)}}"
                f" AND {_CLOSED} AND hasAny(mapKeys(labels), {{labels:Array(String)}})"
                " ORDER BY version DESC LIMIT 1 BY trace_id) ORDER BY started_at, trace_id",
                {"ids": [manifest.batch_id for manifest in manifests], "labels": list(_CHECKS)},
            )
            for label in _CHECKS:
                if labelled := [run for run in runs if label in run.labels]:
                    self._check(label, labelled)
        self._feed.commit()
        return self._feed.behind

    def _check(self, label: str, runs: list[Closed]) -> None:
        """A memory is put back only once its notes are written, since it does not give them twice."""
        memory = self._memories.pop(label, None)
        if memory is None:
            memory = _CHECKS[label].memory()
            memory.remember(self._earlier(label))
        if notes := memory.observe(runs):
            write_batch(self._store, Stream.SPANS, "notes", notes)
        self._memories[label] = memory

    def _earlier(self, label: str) -> list[Closed]:
        check = _CHECKS[label]
        runs = (
            f"SELECT {_COLUMNS} FROM summaries FINAL WHERE hour >= {{hour:UInt32}} AND {_CLOSED}"
            " AND mapContains(labels, {label:String})"
        )
        return self._store.select(
            Closed,
            f"FROM ({check.restored.replace('{runs}', runs)}) ORDER BY started_at, trace_id",
            {"hour": max(self._store.now() - check.days * DAY, 0) // HOUR, "label": label},
            {"max_execution_time": 600},
        )


JOBS: list[JobFactory] = [RepeatedWork]
