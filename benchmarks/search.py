"""Times phrase searches over hot spans with content, and measures what search adds to ingest.

    python -m benchmarks.search [--spans 1000000]

The spans are the speed benchmark's content workload, about 7 kB each. Every one goes through the real loader
and tracker, on a simulated clock. Searches go through the API in this process. Each result is checked.
"""

import argparse
import json
import statistics
import tempfile
import time
from contextlib import closing, contextmanager
from itertools import islice
from unittest.mock import patch

import pyarrow as pa

from benchmarks.speed.workloads import Workload, requests
from fleetlens.replay.simulation import Simulation
from fleetlens_collector.record import Record, Signal
from fleetlens_collector.search_text import SearchText
from fleetlens_core.clock import SECOND, SimulatedClock
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import TRACKER
from fleetlens_core.store.migrations import migrate
from testkit.api import api_client
from testkit.traces import Trace

_SPANS_PER_RUN = 21
_REQUESTS_PER_BATCH = 8
_COST_SPANS = 21_000  # loaded with and without search, in turn
_REPEATS = 5
_NEEDLE = "Your refund for order 7731-QX was declined"


@contextmanager
def _pipeline():
    with tempfile.TemporaryDirectory() as directory:
        settings = Settings(data_dir=directory)
        with closing(Store(settings, SimulatedClock(time.time_ns()))) as store:
            migrate(store, settings)
            simulation = Simulation(settings, store)
            simulation.jobs[:] = [job for job in simulation.jobs if job.name == TRACKER]
            yield settings, store, simulation


def _batches(spans):
    made = requests(Workload(content=True, runs=max(1, spans // _SPANS_PER_RUN)))
    while batch := list(islice(made, _REQUESTS_PER_BATCH)):
        yield [_record(request.body, request.spans) for request in batch]


def _record(body, spans):
    return Record(signal=Signal.TRACES, payload=body, items=spans, received_at=time.time_ns())


def _without_text(_, spans, now):
    for name, value in (("search_text", ""), ("has_content", True), ("is_cut", False)):
        spans = spans.append_column(name, pa.repeat(value, spans.num_rows))
    return spans, set()


def _load_cost(batches, *, text, index):
    """Return the CPU µs and the bytes on disk for each span. The CPU time includes ClickHouse's."""
    add_columns = SearchText.add_columns if text else _without_text
    with _pipeline() as (_, store, simulation), patch.object(SearchText, "add_columns", add_columns):
        if not index:
            store.command("ALTER TABLE hot_spans DROP INDEX by_text")
        store.command("SYSTEM STOP MERGES hot_spans")
        began = time.process_time()
        for batch in batches:
            simulation.load(batch)
        used = time.process_time() - began
        rows, size = store.rows(
            "SELECT sum(rows), sum(bytes_on_disk) FROM system.parts WHERE active AND table = 'hot_spans'"
        )[0]
    return used / rows * 1e6, size / rows


def measure_ingest(spans):
    batches = list(_batches(min(spans, _COST_SPANS)))
    arms = {"no search": (False, False), "text only": (True, False), "text and index": (True, True)}
    rounds = [
        {name: _load_cost(batches, text=text, index=index) for name, (text, index) in arms.items()}
        for _ in range(3)
    ]
    print("Loading, least of 3 rounds:")
    for name in arms:
        cpu, size = min(each[name] for each in rounds)
        print(f"  {name:16}{cpu:6.0f} CPU µs a span {size:6.0f} bytes a hot span", flush=True)


def measure_search(spans):
    with _pipeline() as (settings, store, simulation):
        # The oldest run has the phrase, so a search must pass every other run to find it.
        needle = Trace(at=store.clock.now()).llm(text=_NEEDLE).root()
        simulation.load([_record(needle.request().SerializeToString(), len(needle.spans))])
        for batch in _batches(spans):
            simulation.run_at(store.clock.now() + SECOND)
            simulation.load(batch)
        simulation.finish()
        stored, runs = store.rows("SELECT count(), uniqExact(trace_id) FROM hot_spans")[0]
        text = store.scalar("SELECT search_text FROM hot_spans WHERE length(search_text) > 1000 LIMIT 1")
        words = store.scalar(
            "SELECT topK(8)(word) FROM (SELECT arrayJoin(splitByChar(' ', search_text)) AS word"
            " FROM hot_spans LIMIT 100000) WHERE length(word) > 3"
        )
        phrases = {
            "in the oldest run only": _NEEDLE.upper(),
            "in no run": "the parcel never left the depot",
            # The index can rule out little or nothing for these three.
            "in no run, of common words": " ".join(words),
            "in no run, of 2 characters": "z!",
            "of the workload's own text": text[500:560].strip(),
            "in most runs": words[0],
        }
        print(f"Searching {stored:,} hot spans in {runs:,} runs, first and median of {_REPEATS}:")
        api = api_client(settings, store)
        for name, phrase in phrases.items():
            seconds, page = zip(*(_search(api, phrase) for _ in range(_REPEATS)), strict=True)
            found, search = [run["trace_id"] for run in page[0]["items"]], page[0]["search"]
            assert not search["out_of_time"], name
            assert page[0]["next"] or search["searched"] == runs, json.dumps(search)[:500]
            assert bool(found) != name.startswith("in no run"), name
            assert phrase != _NEEDLE.upper() or found == [needle.id]
            times = f"{seconds[0]:6.2f} s {statistics.median(seconds):6.2f} s"
            print(f"  A phrase {name:28}{times}  {len(found)} found")


def _search(api, phrase):
    began = time.perf_counter()
    page = api.get("/api/v1/runs", params={"q": phrase, "limit": 50}).raise_for_status().json()
    return time.perf_counter() - began, page


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--spans", type=int, default=1_000_000)
    parser.add_argument("--only", choices=("ingest", "search"))
    arguments = parser.parse_args()
    if arguments.spans < 1000:
        parser.error("--spans must be at least 1000")
    if arguments.only != "search":
        measure_ingest(arguments.spans)
    if arguments.only != "ingest":
        measure_search(arguments.spans)


if __name__ == "__main__":
    main()
