"""The job that compares each run with earlier runs of the same task or message."""

from typing import Any, Protocol

import polars as pl

from fleetlens_analytics.detectors.repeated.replay_divergence import MAX_MESSAGES, MessageIndex
from fleetlens_analytics.detectors.repeated.split_leak import MAX_TASKS, SplitIndex
from fleetlens_analytics.new_runs.reader import RunReader
from fleetlens_core.clock import DAY
from fleetlens_core.model.note import OTHER_OWNERS, Note
from fleetlens_core.queries.notes import publish_notes
from fleetlens_core.queries.summaries import find_summaries
from fleetlens_core.queries.summaries.labelled_runs import (
    MESSAGE_LABEL,
    SPLIT_LABEL,
    LabelledRun,
    first_run_of_each_task,
    labelled_runs_in_batches,
    latest_runs_with_message_id,
)
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

# How far back the indexes are rebuilt after a restart.
_TASK_HISTORY = 90 * DAY
_MESSAGE_HISTORY = 14 * DAY


class _Index(Protocol):
    def observe(self, runs: list[LabelledRun]) -> list[Note]:
        """Add runs, and return a note for each run that repeats an earlier one.

        The runs are in order of start time, and may have been seen before. A note without a value withdraws
        a finding.
        """


def _labelled(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.select("batch_id", "closed", "labelled").filter("closed", "labelled")


class RepeatedWork:
    """Reads closed runs that name a data set split or a message, and writes notes that become findings.

    It holds an index of the latest tasks and an index of the latest messages in memory. Each is built from
    the store when it is first needed, so a fleet without these labels costs no memory.
    """

    name = "repeated_work"
    interval = 15.0

    def __init__(self, settings: Settings, store: Store, reader: RunReader | None = None) -> None:
        self._store = store
        self._feed = (reader or RunReader(store)).feed(self.name, _labelled)
        self._indexes: dict[str, _Index] = {}

    def tick(self) -> bool:
        batches = self._feed.poll()
        if batches and not self._feed.rows(batches).is_empty():
            runs = labelled_runs_in_batches(self._store, batches.ids)
            for label in (SPLIT_LABEL, MESSAGE_LABEL):
                if labelled := [run for run in runs if label in run.labels]:
                    self._compare(label, labelled)
        self._feed.commit()
        return self._feed.behind

    def _compare(self, label: str, runs: list[LabelledRun]) -> None:
        # An index returns each note only once. If the write fails, the index must be dropped and rebuilt.
        index = self._indexes.pop(label, None) or self._restore(label)
        if notes := index.observe(runs):
            self._add_other_owners([note.value for note in notes if note.value])
            publish_notes(self._store, notes)
        self._indexes[label] = index

    def _add_other_owners(self, values: list[dict[str, Any]]) -> None:
        """A finding that compares two teams' runs belongs to both, so neither may see it alone."""
        others = find_summaries(self._store, {value["other_trace_id"] for value in values})
        for value in values:
            other = others.get(value["other_trace_id"])
            value[OTHER_OWNERS] = other.owners if other else {}

    def _restore(self, label: str) -> _Index:
        store, now = self._store, self._store.now()
        if label == SPLIT_LABEL:
            return SplitIndex(first_run_of_each_task(store, now - _TASK_HISTORY, MAX_TASKS))
        return MessageIndex(latest_runs_with_message_id(store, now - _MESSAGE_HISTORY, MAX_MESSAGES))
