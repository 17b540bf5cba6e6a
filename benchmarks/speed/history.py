"""Measures whether a round of the analytics jobs costs more with ten times the history.

Every job processes the same spans and scores on the simulated clock: once after a day with few runs, and
once after a day with ten times as many. One day is enough, because jobs read further back only once a day.
The rounds cover over an hour, so they include all periodic work except the sweep and the daily reload of
dimension values. The CPU time includes ClickHouse's threads and merges, but not loading the spans.
"""

import json
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.speed.past_runs import MODEL_RUNS, made_up_run, record
from benchmarks.speed.past_store import NOW, Past, opened
from fleetlens.replay.simulation import Simulation
from fleetlens_core.clock import DAY, MINUTE
from fleetlens_core.model.score import Score, Source
from fleetlens_core.store.feeds import TRACKER, Feed, Stream, write_batch

HISTORIES = (50_000, 500_000)
_ROUND = MINUTE
_ROUNDS = 62
_WARMING_ROUNDS = 3  # not timed as rounds, because the jobs are restoring their state
_NEW_RUNS = 400  # per round. A run arrives over two rounds, and closes in the next.
_LATE_SCORES = 10  # per round, for runs from anywhere in the history


def _fill(past, settings):
    past.make_models(settings)
    for stretch in past.stretches():
        past.add_runs(*stretch)
        past.add_steps(*stretch)
    # Simulate a restart: each job has a saved feed position, and restores its state from earlier rows.
    for reader in (TRACKER, "cohorts", "environment_faults", "sampler"):
        Feed(past.store, Stream.RUNS, reader).start_now_if_new()
    while past.store.scalar("SELECT count() FROM system.merges"):
        time.sleep(0.5)


class _Timed:
    def __init__(self, job, seconds):
        self.name, self.interval, self._job, self._seconds = job.name, job.interval, job, seconds

    def tick(self):
        began = time.process_time()
        more = self._job.tick()
        self._seconds[self.name] += time.process_time() - began
        return more


def _new_run(rng, now):
    """Make a run like the earlier runs. Different runs would add the cost of investigating a change."""
    return made_up_run(rng.randrange(MODEL_RUNS), rng, now - MINUTE, size=0.5 + rng.random())


def _rounds(past, settings):
    store, rng, seconds = past.store, random.Random(1), Counter()
    simulation = Simulation(settings, store)
    simulation.jobs[:] = [_Timed(job, seconds) for job in simulation.jobs]
    begun, scored = [], set()
    for turn in range(1, _WARMING_ROUNDS + _ROUNDS + 1):
        now = NOW + turn * _ROUND
        store.clock.move_to(now)
        ending, begun = begun, [_new_run(rng, now) for _ in range(_NEW_RUNS)]
        records = [record(trace, trace.spans[:2], now) for trace in begun]
        simulation.load([*records, *(record(trace, trace.spans[2:], now) for trace in ending)])
        old = past.trace_ids([int(rng.random() * past.runs) for _ in range(_LATE_SCORES)])
        scores = [
            Score(trace_id=i, name="review", value=1.0, source=Source.GRADER, scored_at=now) for i in old
        ]
        write_batch(store, Stream.SPANS, "scores", scores)
        scored.update(old)
        simulation.run_at(now)
        if turn == _WARMING_ROUNDS:
            starting = seconds.total()
            seconds.clear()

    closed = (_WARMING_ROUNDS + _ROUNDS - 2) * _NEW_RUNS
    assert store.scalar("SELECT count() FROM runs WHERE state = 'complete'") == past.runs + closed
    assert store.scalar("SELECT count() FROM verdicts FINAL WHERE closed") == past.runs + closed
    assert store.scalar("SELECT count() FROM runs WHERE mapContains(scores, 'review')") == len(scored)
    return {
        "runs_in_history": past.runs,
        "cpu_seconds_to_start": round(starting, 1),
        "cpu_ms_a_round": round(seconds.total() / _ROUNDS * 1000),
        "cpu_ms_a_round_by_job": {
            job: round(used / _ROUNDS * 1000, 1) for job, used in seconds.most_common()
        },
    }


def _with_history(runs):
    with tempfile.TemporaryDirectory() as directory, opened(Path(directory)) as (settings, store):
        past = Past(store, runs, DAY)
        _fill(past, settings)
        return _rounds(past, settings)


def measure():
    short, long = map(_with_history, HISTORIES)
    return {
        "rounds": _ROUNDS,
        "new_runs_a_round": _NEW_RUNS,
        "late_scores_a_round": _LATE_SCORES,
        "short_history": short,
        "long_history": long,
        "ratio": round(long["cpu_ms_a_round"] / short["cpu_ms_a_round"], 2),
    }


if __name__ == "__main__":
    print(json.dumps(measure()))
