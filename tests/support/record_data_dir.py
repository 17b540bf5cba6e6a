"""Writes a data directory with the code at hand, and records it. `scripts.record_release` runs this."""

import json
import lzma
import sys
import tarfile
import tempfile
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import httpx

from fleetlens_collector.service import Collector
from fleetlens_core.clock import SECOND, from_datetime
from fleetlens_core.store.migrations import tables
from testkit.api import every_item
from testkit.traces import Trace
from tests.support import released
from tests.support.busy_fleet import BusyFleet, destinations

# The tables have their real TTLs, which ClickHouse applies by the wall clock. Rows dated this late outlast
# the project, and still expire before its DateTime ends in 2106.
_START = from_datetime(datetime(2090, 1, 1, tzinfo=UTC))


def _write_data_dir(data_dir: Path) -> tuple[int, list[str]]:
    """Gives the time at which the process stopped, and the API paths that show what it had stored."""
    with destinations() as (pager, _, values):
        settings, store = released.start(data_dir, values, _START)
        with closing(store):
            fleet = BusyFleet(settings, store, pager)
            fleet.play()
            _fill_spool(fleet)
            for table in tables():
                if not store.scalar(f"SELECT count() FROM {table.name}"):
                    print(f"{table.name} has no rows. Add some in tests/support/busy_fleet.py.")
            paths = _paths(fleet)
            time.sleep(90)  # for the engine to delete the parts that it has merged
            return fleet.clock.now(), paths


def _fill_spool(fleet: BusyFleet) -> None:
    """Leave a file that was loaded but not yet deleted, a sealed one, and one that was still open."""
    spool = fleet.settings.data_dir / "spool"
    files: dict[Path, bytes] = {}

    def receive(traces: list[Trace], *, seal: bool, load: bool = False) -> None:
        fleet.clock.move_to(fleet.clock.now() + SECOND)
        with closing(Collector(fleet.settings, fleet.store)) as collector:
            collector.start()
            for trace in traces:
                httpx.post(
                    f"http://127.0.0.1:{collector.http_port}/v1/traces",
                    content=trace.request().SerializeToString(),
                    headers={"Content-Type": "application/x-protobuf"},
                    trust_env=False,
                ).raise_for_status()
            if seal:
                collector.stop()
            files.update((path, path.read_bytes()) for path in spool.glob("*.spool"))
            while load and collector.job.tick():
                pass
        for path in spool.glob("*.spool"):
            path.unlink()

    receive([fleet.trace().llm().root() for _ in range(3)], seal=True, load=True)
    fleet.advance(2)
    receive([trace.root() for trace in fleet.open_runs[:3]], seal=True)
    receive([trace.root() for trace in fleet.loop("invoice")], seal=False)
    for path, content in files.items():
        path.write_bytes(content)


def _paths(fleet: BusyFleet) -> list[str]:
    def listed(name: str) -> list[dict[str, str]]:
        return list(every_item(fleet.api, f"/api/v1/{name}", limit=1000))

    runs = listed("runs")
    swept = next(run["trace_id"] for run in reversed(runs) if run["kept"])
    traces = [swept, fleet.graded.id, fleet.open_runs[0].id]
    paths = [f"{name}?limit=1000" for name in ("runs", "findings", "incidents", "silences", "deliveries")]
    paths += [path.format(each) for each in traces for path in ("runs/{}", "traces/{}", "traces/{}/export")]
    paths += [f"incidents/{each['id']}{part}" for each in listed("incidents") for part in ("", "/findings")]
    paths += [f"erasures/{fleet.erasure}", "cohorts?metric=score:success&by=prompt_version"]
    return [f"/api/v1/{path}" for path in [*paths, "budgets?agent=support"]]


def _without_owner(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def _record_data_dir(sample: Path) -> None:
    sample.mkdir()
    with tempfile.TemporaryDirectory() as directory:
        now, paths = released.in_new_process(_write_data_dir, Path(directory))
        with tarfile.open(sample / released.DIRECTORY, "w:xz") as archive:
            archive.add(directory, ".", filter=_without_owner)
    record = {"now": now, **released.in_new_process(released.reopen, sample, now, paths)}
    (sample / released.RECORD).write_bytes(lzma.compress(json.dumps(record).encode()))


if __name__ == "__main__":
    _record_data_dir(Path(sys.argv[1]))
