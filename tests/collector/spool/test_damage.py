"""Spool files that were cut short, zeroed or removed."""

import os
from contextlib import closing

import pytest
from prometheus_client import REGISTRY

from fleetlens_collector.service import Collector
from fleetlens_collector.spool import segment
from fleetlens_collector.spool.directory import Spool
from fleetlens_collector.spool.job import SpoolJob
from fleetlens_core.clock import SimulatedClock
from testkit.traces import START, Trace
from tests.support.otlp import record_of
from tests.support.requests import spans_in

NAMES = ["first", "second", "third"]


def damaged_files():
    return REGISTRY.get_sample_value("fleetlens_spool_damaged_segments_total")


class Spooled:
    """A spool with three requests of one span each, in one file. `ends` has the file's size after each.

    With `crash`, the file is left open, as it is when the process is killed.
    """

    def __init__(self, directory, *, crash):
        self.directory = directory
        self.ends = []
        spool = self._open()
        for name in NAMES:
            spool.write([record_of(Trace().span(name).request())])
            self.ends.append(self.path.stat().st_size)
        open_path = self.path
        spool.close()
        if crash:
            self.path.rename(open_path)
        self.data = self.path.read_bytes()

    @property
    def path(self):
        (path,) = self.directory.glob("*.spool")
        return path

    def restart(self, after_start=lambda: None):
        """Load the spool. Return the names of the loaded spans, and the contents of the set-aside files."""
        spool, loaded = self._open(), []
        self.job = SpoolJob(spool, lambda _, records: loaded.extend(records))
        after_start()
        while self.job.tick():
            pass
        spool.close()
        names = [span.name for record in loaded for span in spans_in(record.payload)]
        return names, [path.read_bytes() for path in self.directory.glob("set-aside/*") if path.is_file()]

    def _open(self):
        spool = Spool(self.directory, 2**30, SimulatedClock(START))
        spool.open()
        return spool


@pytest.fixture
def spooled(tmp_path):
    return lambda crash=False: Spooled(tmp_path / "spool", crash=crash)


def zeroed(data, start, end):
    return data[:start] + bytes(end - start) + data[end:]


FAULTS = {
    "emptied": (lambda data, ends: b"", []),
    "cut within a request": (lambda data, ends: data[: ends[1] + 50], NAMES[:2]),
    "cut between requests": (lambda data, ends: data[: ends[0]], NAMES[:1]),
    "all zeros": (lambda data, ends: bytes(len(data)), []),
    "zeros at the start": (lambda data, ends: zeroed(data, 0, 100), NAMES[1:]),
    "zeros in the middle": (lambda data, ends: zeroed(data, *ends[:2]), NAMES[::2]),
    "zeros at the end": (lambda data, ends: zeroed(data, *ends[1:]), NAMES[:2]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_damaged_sealed_file_is_reported_and_kept_and_its_intact_requests_load(spooled, caplog, fault):
    spool, before = spooled(), damaged_files()
    damage, intact = FAULTS[fault]
    spool.path.write_bytes(data := damage(spool.data, spool.ends))

    assert spool.restart() == (intact, [data])
    assert damaged_files() == before + 1
    (loss,) = spool.job.take_losses()
    assert loss.spans == len(NAMES) - len(intact)
    assert (spool.directory / "set-aside" / loss.file).exists()
    assert loss.file in caplog.text
    assert spool.job.take_losses() == []


@pytest.mark.parametrize(
    ("tear", "intact"),
    [
        (lambda data, ends: b"", []),
        (lambda data, ends: data[: ends[1] + 50], NAMES[:2]),
        (lambda data, ends: zeroed(data, ends[1], ends[2]), NAMES[:2]),
        (lambda data, ends: zeroed(data, ends[1] + 50, ends[2]), NAMES[:2]),
    ],
)
def test_a_write_torn_by_a_crash_is_not_reported_as_damage(spooled, tear, intact):
    spool, before = spooled(crash=True), damaged_files()
    spool.path.write_bytes(tear(spool.data, spool.ends))
    assert spool.restart() == (intact, [])
    assert (damaged_files(), spool.job.take_losses()) == (before, [])
    assert list(spool.directory.iterdir()) == []


@pytest.mark.parametrize("fault", ["all zeros", "zeros at the start", "zeros in the middle"])
def test_damage_that_no_crash_explains_is_reported_in_an_unsealed_file_too(spooled, fault):
    spool = spooled(crash=True)
    damage, intact = FAULTS[fault]
    spool.path.write_bytes(data := damage(spool.data, spool.ends))
    assert spool.restart() == (intact, [data])
    assert [loss.spans for loss in spool.job.take_losses()] == [None]


def test_the_file_that_a_crash_left_open_is_sealed_at_the_next_start(spooled):
    spool = spooled(crash=True)
    stored, kept = spool.restart(lambda: os.truncate(spool.path, spool.ends[0]))
    assert (stored, len(kept)) == (NAMES[:1], 1)


def test_a_file_that_is_removed_while_it_waits_is_reported(spooled):
    spool = spooled()
    spool.restart(lambda: spool.path.unlink())
    assert [loss.spans for loss in spool.job.take_losses()] == [3]


def test_files_named_as_the_first_release_did_load_and_one_of_zeros_is_reported(spooled):
    spool, encoder = spooled(), segment.Encoder()
    spool.path.unlink()
    data = encoder.header + encoder.encode(record_of(Trace().span(name).request()) for name in NAMES)
    (spool.directory / f"{1:028x}.spool").write_bytes(data[:-5])
    (spool.directory / f"{2:028x}.spool").write_bytes(bytes(500))
    assert spool.restart() == (NAMES[:2], [bytes(500)])


@pytest.mark.parametrize("crash", [False, True])
def test_a_flipped_bit_in_the_version_is_damage_and_does_not_stop_the_start(spooled, crash):
    spool = spooled(crash)
    spool.path.write_bytes(data := spool.data.replace(b"FLSPOOL\1", b"FLSPOOL\3"))
    assert spool.restart() == (NAMES, [data])


def test_a_file_that_cannot_be_read_is_set_aside_and_those_behind_it_load(spooled):
    spool = spooled()
    unreadable = spool.directory / f"{1:028x}.500.7.spool"
    unreadable.mkdir()  # reading it fails, as it would on a bad sector
    assert spool.restart() == (NAMES, [])
    assert [(loss.file, loss.spans) for loss in spool.job.take_losses()] == [(unreadable.name, 7)]
    assert (spool.directory / "set-aside" / unreadable.name).exists()


def test_a_collector_stores_the_intact_requests_of_a_damaged_file_and_reports_the_loss(
    spooled, open_store, tmp_path
):
    spool = spooled()
    spool.path.write_bytes(zeroed(spool.data, *spool.ends[:2]))
    settings, store = open_store(otlp_grpc_port=0, otlp_http_port=0)
    with closing(Collector(settings.model_copy(update={"data_dir": tmp_path}), store)) as collector:
        collector.start()
        while collector.job.tick():
            pass
    assert store.rows("SELECT name FROM hot_spans ORDER BY name") == [("first",), ("third",)]
    assert [loss.spans for loss in collector.take_losses()] == [1]
