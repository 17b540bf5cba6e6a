"""Opens a data directory that a release wrote, and reports what it holds and what the jobs then do.

The release's own report is recorded beside the directory, and is what later versions must match.
"""

import json
import lzma
import multiprocessing
import tarfile
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

from fleetlens_collector.service import Collector
from fleetlens_core.clock import HOUR, SimulatedClock, WallClock
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.migrations import migrate
from testkit.api import every_item
from tests.support.busy_fleet import BusyFleet, destinations, pages

DIRECTORY = "data.tar.xz"
RECORD = "record.json.xz"

# Release 377c917 paged on loops of eight rounds, which by default are now only suspected. With this setting
# they are confirmed, so its unfinished loops must still give the pages and incidents that it recorded.
_SETTINGS = {"377c917": {"loops": {"poll_budget": 7}}}
_RUN_FACTS = ("state", "spans", "llm_calls", "tool_calls", "input_tokens", "output_tokens", "scores")


def in_new_process(function, *arguments):
    """A process can host only one embedded engine."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def read_record(sample):
    return json.loads(lzma.decompress((sample / RECORD).read_bytes()))


def start(data_dir, values, now, before_migrating=lambda store: None):
    """Gives `(settings, store)`. The tables are migrated as `serve` does it, with their TTLs."""
    ports = {"otlp_grpc_port": 0, "otlp_http_port": 0}
    settings = Settings.model_validate({**values, **ports, "data_dir": data_dir})
    store = Store(settings, SimulatedClock(now))
    store.scalar("SELECT 1")  # keeps the engine open
    before_migrating(store)
    with closing(Store(settings, WallClock())) as on_wall_clock:
        migrate(on_wall_clock, settings)
    return settings, store


def reopen(sample, now, paths):
    """The API's answers to `paths` before any job runs, and the outcome of running on for two hours."""
    with tempfile.TemporaryDirectory() as directory, destinations() as (pager, backend, values):
        with tarfile.open(sample / DIRECTORY) as archive:
            archive.extractall(directory, filter="data")
        stored, values = {}, values | _SETTINGS.get(sample.name, {})
        settings, store = start(directory, values, now, lambda store: stored.update(_rows_by_table(store)))
        with closing(store):
            migrated = _rows_by_table(store)
            lost = {name: rows for name, rows in stored.items() if migrated.get(name, 0) < rows}
            fleet = BusyFleet(settings, store, pager)
            answers = {path: _answer(fleet.api.get(path)) for path in paths}
            _load_spool(fleet)
            fleet.advance(2)
            fleet.advance(120, every=60)
            fleet.clock.move_to(now + 2 * HOUR)  # past the hot window, so that every span is swept
            fleet.advance(120, every=60)
            outcome = {
                "left_in_spool": [path.name for path in Path(directory, "spool").rglob("*.spool")],
                "pages": [page for page in pages(pager) if page[1] != "incident.resolved"],
                "forwarded": sorted((span.trace_id + span.span_id).hex() for span in backend.spans),
                **_counts(fleet),
            }
            # The API does not show every table. Neither fact depends on a record.
            assert not lost, f"Migrating removed rows from these tables: {lost}"
            assert store.rows("SELECT table, name FROM system.detached_parts") == []
            return {"answers": answers, "outcome": outcome}


def _rows_by_table(store):
    names = store.rows(
        "SELECT name FROM system.tables WHERE database = currentDatabase() AND engine LIKE '%MergeTree'"
    )
    return {name: store.scalar(f"SELECT count() FROM {name}", limits={"final": 1}) for (name,) in names}


def _answer(reply):
    assert reply.is_success, (reply.url, reply.text)
    if reply.url.path.endswith("/export"):
        return [json.loads(line) for line in reply.text.splitlines()]
    return {key: value for key, value in reply.json().items() if key != "next"}  # cursors are internal


def _load_spool(fleet):
    with closing(Collector(fleet.settings, fleet.store)) as collector:
        collector.start()
        while collector.job.tick():
            pass


def _counts(fleet):
    runs, findings, incidents = (
        every_item(fleet.api, f"/api/v1/{name}", limit=1000) for name in ("runs", "findings", "incidents")
    )
    spans = fleet.store.rows("SELECT TraceId, count() FROM otel_traces GROUP BY TraceId")
    return {
        "runs": sorted([run["trace_id"], *(run[fact] for fact in _RUN_FACTS)] for run in runs),
        "findings": sorted([each["kind"], each["trace_id"] or ""] for each in findings),
        "incidents": sorted(
            [each["kind"], each["subject"] or "", each["impact"]["findings"]] for each in incidents
        ),
        "kept_spans": dict(spans),
    }
