"""Spool files that were cut short or zeroed, through the real receiver, loader and store."""

import os
import shutil

import httpx
import pytest
from prometheus_client import REGISTRY

from fleetlens_collector.service import Collector
from fleetlens_collector.spool import segment
from testkit.traces import Trace
from tests.support.otlp import record_of

NAMES = ["first", "second", "third"]


def damaged_files():
    return REGISTRY.get_sample_value("fleetlens_spool_damaged_segments_total")


class Spooled:
    """Three acknowledged requests of one span each, in one file. `ends` has the file's size after each."""

    def __init__(self, settings, store, *, crash):
        self.settings, self.store = settings, store
        self.directory = settings.data_dir / "spool"
        self.ends = []
        collector = Collector(settings, store)
        collector.start()
        for name in NAMES:
            httpx.post(
                f"http://127.0.0.1:{collector.http_port}/v1/traces",
                content=Trace().span(name).request().SerializeToString(),
                headers={"content-type": "application/x-protobuf"},
                trust_env=False,
            ).raise_for_status()
            self.ends.append(self.path.stat().st_size)
        if crash:
            shutil.copytree(self.directory, settings.data_dir / "at the crash")
        collector.close()
        if crash:
            shutil.rmtree(self.directory)
            (settings.data_dir / "at the crash").rename(self.directory)
        self.data = self.path.read_bytes()

    @property
    def path(self):
        (path,) = self.directory.glob("*.spool")
        return path

    def restart(self, after_start=lambda: None):
        """The names of the spans that were stored, and the contents of the files that were kept."""
        self.collector = Collector(self.settings, self.store)
        self.collector.start()
        after_start()
        while self.collector.job.tick():
            pass
        self.collector.close()
        stored = [name for (name,) in self.store.rows("SELECT name FROM hot_spans ORDER BY name")]
        return stored, [path.read_bytes() for path in self.directory.glob("set-aside/*")]


@pytest.fixture
def spooled(open_store, tmp_path):
    settings, store = open_store(otlp_grpc_port=0, otlp_http_port=0)
    return lambda crash=False: Spooled(settings.model_copy(update={"data_dir": tmp_path}), store, crash=crash)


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
    (loss,) = spool.collector.take_losses()
    assert loss.spans == len(NAMES) - len(intact)
    assert (spool.directory / "set-aside" / loss.file).exists()
    assert loss.file in caplog.text
    assert spool.collector.take_losses() == []


@pytest.mark.parametrize(
    ("tear", "intact"),
    [
        (lambda data, ends: b"", []),
        (lambda data, ends: data[: ends[1] + 50], NAMES[:2]),
        (lambda data, ends: zeroed(data, ends[1], ends[2]), NAMES[:2]),
        (lambda data, ends: zeroed(data, ends[1] + 50, ends[2]), NAMES[:2]),
    ],
)
def test_a_write_that_a_crash_tore_raises_no_alarm(spooled, tear, intact):
    spool, before = spooled(crash=True), damaged_files()
    spool.path.write_bytes(tear(spool.data, spool.ends))
    assert spool.restart() == (intact, [])
    assert (damaged_files(), spool.collector.take_losses()) == (before, [])
    assert list(spool.directory.iterdir()) == []


@pytest.mark.parametrize("fault", ["all zeros", "zeros at the start", "zeros in the middle"])
def test_damage_that_no_crash_explains_is_reported_in_an_unsealed_file_too(spooled, fault):
    spool = spooled(crash=True)
    damage, intact = FAULTS[fault]
    spool.path.write_bytes(data := damage(spool.data, spool.ends))
    assert spool.restart() == (intact, [data])
    assert [loss.spans for loss in spool.collector.take_losses()] == [None]


def test_the_file_that_a_crash_left_open_is_sealed_at_the_next_start(spooled):
    spool = spooled(crash=True)
    stored, kept = spool.restart(lambda: os.truncate(spool.path, spool.ends[0]))
    assert (stored, len(kept)) == (NAMES[:1], 1)


def test_a_file_that_is_removed_while_it_waits_is_reported(spooled):
    spool = spooled()
    spool.restart(lambda: spool.path.unlink())
    assert [loss.spans for loss in spool.collector.take_losses()] == [3]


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
    collector = Collector(spool.settings, spool.store)
    collector.start()
    while collector.job.tick():
        pass
    collector.close()
    assert spool.store.rows("SELECT count() FROM hot_spans")[0][0] == len(NAMES)
    assert [(loss.file, loss.spans) for loss in collector.take_losses()] == [(unreadable.name, 7)]
    assert (spool.directory / "set-aside" / unreadable.name).exists()
