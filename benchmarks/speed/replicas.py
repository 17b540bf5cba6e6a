"""Bytes read and CPU of one analytics replica among eight, against a lone replica's.

    python -m benchmarks.speed.replicas [SPANS_A_SECOND] [--batch SPANS] [--seconds N] [--content]

Both get the same batches, in a store with a server's layout, on a simulated clock. Every per-slot job runs:
the tracker, the linker, the sampler with its sweep, and the forwarder. Traffic comes in eight bursts, ten
minutes apart, so that each replica has one turn at linking and sweeping.

The engine is in this process, so CPU includes the statements. Merges run between the jobs' rounds and are not
counted, because they do not depend on the replicas. Bytes are ClickHouse's `SelectedBytes`.
"""

import argparse
import gc
import json
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import closing
from pathlib import Path
from statistics import mean

from benchmarks.speed.workloads import Workload, requests
from fleetlens_analytics import pipeline
from fleetlens_collector.loader import Loader
from fleetlens_collector.record import Record, Signal
from fleetlens_core.clock import MINUTE, SECOND, SimulatedClock
from fleetlens_core.model.slots import TURN, Slots
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import new_batch_id
from fleetlens_core.store.migrations import migrate, sort_steps_by_slot
from testkit.backend import Backend

REPLICAS = 8
_SETTLE_SECONDS = 2
_SPANS_A_REQUEST = 250
_MERGED = ("steps", "summaries", "verdicts", "trace_index", "hot_spans", "scores", "batches")


def measure(rate=100_000, batch=10_000, seconds=2, content=False):
    steps = Workload(content).steps
    runs = rate * seconds // (steps + 1)
    workload = Workload(content, open_runs=runs, runs=runs, spans_per_request=_SPANS_A_REQUEST)
    bursts = [list(requests(workload, seed)) for seed in range(REPLICAS)]
    spans = sum(request.spans for burst in bursts for request in burst)
    # As in `serve`. Otherwise garbage collection would slow the lone replica most, and flatter the ratio.
    gc.set_threshold(50_000)
    gc.freeze()
    with tempfile.TemporaryDirectory() as directory:
        [lone], lone_results = _run(Path(directory), 1, bursts, rate, batch)
        shared, shared_results = _run(Path(directory), REPLICAS, bursts, rate, batch)
    assert lone_results == shared_results, f"one replica: {lone_results}; eight: {shared_results}"
    assert lone_results["spans counted"] == spans, f"{spans} spans were stored: {lone_results}"
    assert lone_results["spans kept"] == lone_results["spans forwarded"] > 0, lone_results

    result = {"spans": spans, "spans a second": rate, "spans a batch": batch, "content": content}
    for name, unit, scale in (("bytes read", "a span", 1), ("CPU", "µs a span", 1e6)):
        whole, totals = lone[name].total(), [used[name].total() for used in shared]
        result[f"{name}, % of a lone replica's: mean, highest"] = [
            round(100 * figure(totals) / whole, 1) for figure in (mean, max)
        ]
        result[f"{name} by job, {unit}: lone, mean of eight"] = {
            job: [
                round(each * scale / spans, 2) for each in (alone, mean(used[name][job] for used in shared))
            ]
            for job, alone in lone[name].items()
        }
    return result


def _run(directory, count, bursts, rate, batch):
    """Return what each replica used, and what they stored and sent together."""
    clock = SimulatedClock(time.time_ns() // TURN * TURN)
    with Backend("http") as backend:
        settings = Settings(
            data_dir=directory,
            clickhouse={"database": f"replicas_{count}"},
            analytics={"correct_clocks": False},
            # Replicas only estimate these two limits, which would make their verdicts differ.
            sampling={
                "settle": _SETTLE_SECONDS,
                "hot_window": "2h",
                "first_runs": 0,
                "cap_per_minute": 10**6,
            },
            forwarding={"destinations": [{"endpoint": backend.endpoint, "protocol": "http"}]},
        )
        with closing(Store(settings, clock)) as store:
            migrate(store, settings)
            sort_steps_by_slot(store, settings)
            replicas = _Replicas(settings, store, count)
            replicas.run_for(SECOND)
            for burst in bursts:
                replicas.receive(burst, rate, batch)
                replicas.run_for(4 * _SETTLE_SECONDS * SECOND, every=2 * _SETTLE_SECONDS * SECOND)
                replicas.run_for(TURN - clock.now() % TURN)
            replicas.run_for(135 * MINUTE)
            replicas.run_for(4 * MINUTE, every=MINUTE)
            assert store.scalar("SELECT count() FROM hot_spans") == 0
            return replicas.used, {**_stored(store), "spans forwarded": len(backend.spans)}


class _Replicas:
    def __init__(self, settings, store, count):
        self._store, self._loader = store, Loader(settings, store)
        self._jobs = [
            pipeline.slot_jobs(settings, store, Slots.share(n, count), send=True) for n in range(count)
        ]
        self._due = defaultdict(int)
        self.used = [{"bytes read": Counter(), "CPU": Counter()} for _ in range(count)]

    def receive(self, burst, rate, batch):
        in_batch, waiting = max(1, batch // _SPANS_A_REQUEST), 0
        for first in range(0, len(burst), in_batch):
            now = self._store.clock.now()
            records = [
                Record(signal=Signal.TRACES, payload=each.body, items=each.spans, received_at=now)
                for each in burst[first : first + in_batch]
            ]
            self._loader.load(new_batch_id(now), records)
            waiting += sum(record.items for record in records)
            if waiting >= rate:
                self.run_for(waiting * SECOND // rate)
                waiting = 0

    def run_for(self, duration, every=None):
        store, end = self._store, self._store.clock.now() + duration
        while store.clock.now() < end:
            store.clock.move_to(min(end, store.clock.now() + (every or duration)))
            self._merge("STOP")
            for stage in zip(*self._jobs, strict=True):
                for job, used in zip(stage, self.used, strict=True):
                    self._tick_if_due(job, used)
            self._merge("START")

    def _tick_if_due(self, job, used):
        now = self._store.clock.now()
        if now < self._due[job]:
            return
        self._due[job] = now + job.interval * SECOND
        before = self._bytes_read()
        own = self._bytes_read() - before  # reading the counter adds to it
        began = time.process_time()
        while job.tick():
            pass
        used["CPU"][job.name] += time.process_time() - began
        used["bytes read"][job.name] += max(0, self._bytes_read() - before - 2 * own)

    def _bytes_read(self):
        return self._store.scalar("SELECT sum(value) FROM system.events WHERE event = 'SelectedBytes'")

    def _merge(self, verb):
        while self._store.scalar("SELECT count() FROM system.merges"):
            time.sleep(0.01)
        for table in _MERGED:
            self._store.command(f"SYSTEM {verb} MERGES {table}")


def _stored(store):
    checksum = "count(), sum(cityHash64({}))".format
    return {
        "spans counted": store.scalar("SELECT sum(spans) FROM runs"),
        "spans kept": store.scalar("SELECT count() FROM spans"),
        "runs": store.rows(f"SELECT {checksum('trace_id, spans, llm_calls, state, outcome')} FROM runs"),
        "findings": store.rows(f"SELECT {checksum('trace_id, kind, status')} FROM findings FINAL"),
        "verdicts": store.rows(f"SELECT {checksum('trace_id, kept, reason, final')} FROM verdicts FINAL"),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "rate", nargs="?", type=int, default=100_000, help="spans a second, in the whole fleet"
    )
    parser.add_argument("--batch", type=int, default=10_000, help="spans in each batch")
    parser.add_argument("--seconds", type=int, default=2, help="the length of each of the eight bursts")
    parser.add_argument("--content", action="store_true")
    print(json.dumps(measure(**vars(parser.parse_args())), ensure_ascii=False))
