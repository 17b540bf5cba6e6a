"""Measures the leader's jobs, fed directly with the rows that the trackers of a large fleet would write.

The jobs tick as often as in `serve`, but on the simulated clock and one at a time. A job's `own` CPU time is
that of Python, Polars and NumPy, which is all that the leader needs beside a ClickHouse server. `with_engine`
adds the embedded engine's time during the job's ticks. Writing the trackers' rows is not counted, nor are the
merges between ticks. The shared read of summaries counts for whichever job made it. No judge and no alert
destination is set.
"""

import argparse
import gc
import json
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import psutil
from clickhouse_connect.driver._backend.chdb_backend import ChdbBackend

from benchmarks.speed.leader_feed import Trackers, make_models
from benchmarks.speed.usage import Usage
from fleetlens_analytics import pipeline
from fleetlens_analytics.cohorts.scan.scanner import Scanner
from fleetlens_analytics.detectors.environment.finder import FaultFinder
from fleetlens_core.clock import SECOND, SimulatedClock
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.connection import Connections
from fleetlens_core.store.migrations import migrate
from testkit.traces import START

_WARMING_SECONDS = 45  # not timed, because the first runs have not closed yet
_DRAINING_SECONDS = 150  # not timed. The cohort scan may hold a run back for two minutes.
_FED_TABLES = ("summaries", "findings", "trace_index", "prompts", "batches")


class _Meter:
    """Adds up each job's CPU time and statements, and the runs that reach the two statistical jobs."""

    def __init__(self):
        self.seconds, self.engine_seconds, self.statements = Counter(), Counter(), Counter()
        self.observed = defaultdict(int)
        self._job = None

    def watch(self):
        query, borrow = ChdbBackend._query_locked, Connections.borrow

        def timed(*arguments, **named):
            began = time.process_time()
            try:
                return query(*arguments, **named)
            finally:
                self.engine_seconds[self._job] += time.process_time() - began

        def counted(connections):
            self.statements[self._job] += 1
            return borrow(connections)

        patch.object(ChdbBackend, "_query_locked", timed).start()
        patch.object(Connections, "borrow", counted).start()
        self._count_runs(Scanner)
        self._count_runs(FaultFinder)

    def _count_runs(self, owner):
        observe = owner.observe

        def counted(target, runs, *rest):
            self.observed[owner] += len(runs)
            return observe(target, runs, *rest)

        patch.object(owner, "observe", counted).start()

    def tick(self, job):
        self._job, began = job.name, time.process_time()
        while job.tick():
            pass
        worked = time.process_time() - began
        self.seconds[job.name] += worked
        self._job = None
        return worked

    def reset(self):
        for counter in (self.seconds, self.engine_seconds, self.statements):
            counter.clear()


def _merge_fed_tables(store):
    """Let the merges of the trackers' rows run now, so that they are not counted in a tick."""
    for table in _FED_TABLES:
        store.command(f"SYSTEM START MERGES {table}")
    time.sleep(0.02)
    while store.scalar("SELECT count() FROM system.merges"):
        time.sleep(0.05)
    for table in _FED_TABLES:
        store.command(f"SYSTEM STOP MERGES {table}")


def _seconds_to_next_tick(job, worked):
    """As in `serve`, a busy job rests twenty times as long as it worked, up to four seconds."""
    return max(job.interval, round(min(20 * worked, 4)))


def _check(store, trackers, meter, seconds):
    """Check that the jobs did their work on every run."""
    fed = f"first_seen >= {trackers.began}"
    closed = store.scalar(f"SELECT count() FROM runs WHERE {fed} AND state != 'open'")
    for owner in (Scanner, FaultFinder):
        runs = meter.observed[owner]
        assert runs >= closed, f"{owner.__name__} got {runs} of {closed} runs"
    for kind in ("variant", "repeats_earlier_trace", "session_loop"):
        expected = trackers.expected_notes(kind, seconds)
        noted = f"SELECT trace_id FROM notes WHERE kind = '{kind}'"
        if kind == "variant":
            noted += " AND JSONExtractString(value, 'variant') != ''"
        missing = store.scalar(f"SELECT count() FROM ({expected} EXCEPT {noted})")
        assert not missing, f"{missing} runs have no note of the kind {kind}"
    unplaced = store.scalar(
        f"SELECT count() FROM findings FINAL WHERE inserted_at >= {trackers.began} AND trace_id != ''"
        " AND status = 'active' AND NOT informational"
        " AND id NOT IN (SELECT finding_id FROM incident_findings)"
    )
    assert not unplaced, f"{unplaced} findings are in no incident"
    assert store.scalar("SELECT sum(runs) FROM traffic FINAL WHERE score = ''") >= closed


def _run(settings, store, runs_a_second, seconds):
    trackers = Trackers(store, runs_a_second)
    # The jobs are new, as after a change of leader.
    jobs, meter, due = pipeline.leader_jobs(settings, store, send=True), _Meter(), defaultdict(int)
    meter.watch()
    gc.set_threshold(50_000)  # as in `serve`
    gc.freeze()
    usage = Usage(psutil.Process())
    megabytes_before = usage.megabytes()

    def tick_due_jobs(second):
        for job in jobs:
            if second >= due[job.name]:
                due[job.name] = second + _seconds_to_next_tick(job, meter.tick(job))

    end = _WARMING_SECONDS + seconds
    for second in range(end):
        store.clock.move_to(trackers.began + second * SECOND)
        if runs_a_second:
            trackers.write(second)
            _merge_fed_tables(store)
        if second == _WARMING_SECONDS:
            meter.reset()
        tick_due_jobs(second)
    figures = _figures(store, trackers, meter, seconds)
    figures |= {"megabytes_before": megabytes_before, "peak_megabytes_with_engine": usage.peak_megabytes()}
    for second in range(end, end + _DRAINING_SECONDS, 15):
        store.clock.move_to(trackers.began + second * SECOND)
        tick_due_jobs(second)
    if runs_a_second:
        _check(store, trackers, meter, end)
    return figures


def _figures(store, trackers, meter, seconds):
    since = trackers.began + _WARMING_SECONDS * SECOND
    closed = store.scalar(f"SELECT count() FROM runs WHERE first_closed >= {since}")
    summaries, findings = (
        store.scalar(f"SELECT sum(rows) FROM batches WHERE stream = '{stream}' AND inserted_at >= {since}")
        for stream in ("runs", "findings")
    )

    def cost(names):
        whole = sum(meter.seconds[name] for name in names)
        own = whole - sum(meter.engine_seconds[name] for name in names)
        return {
            "own_cores": round(own / seconds, 4),
            "cores_with_engine": round(whole / seconds, 4),
            "statements_a_minute": round(sum(meter.statements[name] for name in names) * 60 / seconds, 1),
        }

    return {
        "seconds": seconds,
        "closed_runs_a_second": round(closed / seconds),
        "summaries_a_second": round(summaries / seconds),
        "finding_rows_a_second": round(findings / seconds),
        **cost(meter.seconds),
        "by_job": {name: cost([name]) for name, _ in meter.seconds.most_common()},
    }


def measure(runs_a_second, seconds):
    with tempfile.TemporaryDirectory() as directory:
        # Each tracker has the budget to write every open run at once, so the leader reads the most rows.
        settings = Settings(data_dir=Path(directory), analytics={"routine_steps_per_second": 10**6})
        with closing(Store(settings, SimulatedClock(START))) as store:
            migrate(store, settings)
            make_models(settings, store)
            return _run(settings, store, runs_a_second, seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs_a_second", nargs="?", type=int, default=10_000, help="0 for an idle fleet")
    parser.add_argument("--seconds", type=int, default=120, help="of simulated time that are measured")
    arguments = parser.parse_args()
    print(json.dumps(measure(arguments.runs_a_second, arguments.seconds)))
