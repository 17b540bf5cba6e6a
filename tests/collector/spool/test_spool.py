import asyncio
import errno
import os
import threading

import pytest
from prometheus_client import REGISTRY

from fleetlens_collector.otlp.errors import MalformedError
from fleetlens_collector.record import Record, Signal
from fleetlens_collector.spool import disk, segment
from fleetlens_collector.spool.commit import Committer
from fleetlens_collector.spool.directory import SEGMENT_BYTES, Spool, SpoolFullError
from fleetlens_collector.spool.job import SpoolJob
from fleetlens_core.clock import SECOND, SimulatedClock
from fleetlens_core.errors import FleetlensError
from fleetlens_core.model.score import Source
from fleetlens_core.store.errors import OverLimitError, RefusedError, StoreError
from testkit.traces import START, Trace
from tests.support.requests import spans_in


def record(*names):
    trace = Trace()
    payload = b"".join(trace.span(name).request(trace.spans[-1:]).SerializeToString() for name in names)
    return Record(signal=Signal.TRACES, payload=payload, items=len(names), received_at=START)


def names(records):
    return [span.name for each in records for span in spans_in(each.payload)]


class SpoolRig:
    """A spool and its job, with a loader that records what it is given."""

    def __init__(self, directory):
        self.directory = directory
        self.clock = SimulatedClock(START)
        self.spool = None
        self.attempts = []
        self.loaded = []
        self.fault = lambda records: None
        self.restart()

    def restart(self, max_bytes=2**30):
        if self.spool:
            self.spool.close()
        self.spool = Spool(self.directory, max_bytes, self.clock)
        self.spool.open()
        self.job = SpoolJob(self.spool, self._load)

    def _load(self, batch_id, records):
        self.attempts.append((batch_id, records))
        if error := self.fault(records):
            raise error
        self.loaded += records

    def drain(self):
        while self.job.tick():
            pass

    def files(self, pattern="*.spool"):
        return sorted(self.directory.glob(pattern))


@pytest.fixture
def rig(tmp_path):
    rig = SpoolRig(tmp_path / "spool")
    yield rig
    rig.spool.close()


def test_writes_between_ticks_are_one_batch_with_every_field(rig):
    log = Record(
        signal=Signal.LOGS, payload=b"", items=2, received_at=5, source=Source.GRADER, derived=b"rows"
    )
    records = [record("a"), log]
    for each in records:
        rig.spool.write([each])
    rig.drain()
    assert [batch for _, batch in rig.attempts] == [records]
    assert (rig.files(), rig.spool.size) == ([], 0)


def test_a_failed_load_is_repeated_with_the_same_id_and_records_after_a_restart(rig):
    rig.spool.write([record("a"), record("b")])
    rig.fault = lambda records: StoreError("down")
    for _ in range(3):
        with pytest.raises(StoreError):
            rig.job.tick()
        rig.clock.move_to(rig.clock.now() + SECOND)
        rig.spool.write([record("later")])
    assert rig.spool.oldest_age() == 3 * SECOND
    rig.fault = lambda records: None
    rig.restart()
    rig.drain()
    assert rig.attempts[:4] == rig.attempts[:1] * 4
    assert [names(records) for _, records in rig.attempts[3:]] == [["a", "b"], ["later"] * 3]


def test_a_segment_is_sealed_by_size(rig):
    large = Record(signal=Signal.TRACES, payload=bytes(SEGMENT_BYTES // 2), items=1, received_at=START)
    for _ in range(3):
        rig.spool.write([large])
    rig.job.tick()
    rig.job.tick()
    assert [len(records) for _, records in rig.attempts] == [2, 1]


def test_a_file_torn_at_any_byte_keeps_its_whole_records():
    encoder, records = segment.Encoder(), [record("a"), record("b")]
    data = encoder.header + encoder.encode(records)
    for size in range(len(data) + 1):
        whole = [each for n, each in enumerate(records) if segment.encoded_size(records[: n + 1]) <= size]
        assert segment.decode(data[:size]) == segment.Contents(whole, damaged=False)
    assert segment.decode(data + bytes(4096)) == segment.Contents(records, damaged=False)


@pytest.mark.parametrize(
    ("victim", "survivors"), [(b"first", ["second"]), (b"second", ["first"]), (b"FLS", ["first", "second"])]
)
def test_damage_loses_only_the_damaged_records_and_a_copy_is_kept(rig, victim, survivors):
    rig.spool.write([record("first"), record("second")])
    (path,) = rig.files()
    damaged = path.read_bytes().replace(victim, victim[::-1])
    path.write_bytes(damaged)
    rig.restart()
    rig.drain()
    assert names(rig.loaded) == survivors
    assert [copy.read_bytes() for copy in rig.files("set-aside/*.damaged")] == [damaged]


def test_a_file_from_a_newer_release_is_refused_and_left_alone(rig):
    (rig.directory / "next.spool").write_bytes(b"FLSPOOL\2" + bytes(50))
    with pytest.raises(FleetlensError, match="newer Fleetlens"):
        rig.restart()
    assert len(rig.files()) == 1


def test_two_processes_cannot_share_a_spool(rig):
    second = Spool(rig.directory, 1000, rig.clock)
    with pytest.raises(FleetlensError, match="Another process"):
        second.open()
    second.close()


def test_a_full_spool_refuses_until_it_is_loaded_also_after_a_restart(rig):
    limit = segment.encoded_size([record("a")])
    rig.restart(max_bytes=limit)
    rig.spool.write([record("a")])
    for _ in range(2):
        with pytest.raises(SpoolFullError, match=r"spool\.max_bytes"):
            rig.spool.write([record("b")])
        assert not rig.spool.has_room()
        rig.restart(max_bytes=limit)
    rig.drain()
    assert rig.spool.has_room()
    rig.spool.write([record("c")])
    rig.drain()
    assert names(rig.loaded) == ["a", "c"]


def test_a_write_that_fails_halfway_harms_no_earlier_or_later_write(rig, monkeypatch):
    def fail_halfway(descriptor, data):
        os.write(descriptor, data[:-10])
        raise OSError(errno.ENOSPC, "No space left on device")

    rig.spool.write([record("before")])
    with monkeypatch.context() as patch:
        patch.setattr(disk, "write_all", fail_halfway)
        for _ in range(2):
            with pytest.raises(SpoolFullError, match="No space"):
                rig.spool.write([record("refused"), record("refused")])
    rig.spool.write([record("after")])
    rig.drain()
    rig.drain()
    assert names(rig.loaded) == ["before", "after"]
    assert (rig.files("**/*"), rig.spool.size) == ([], 0)


class Panic(BaseException):
    pass


@pytest.mark.parametrize("error", [RefusedError("the cause"), KeyError("the cause"), Panic("the cause")])
def test_only_the_spans_at_fault_are_set_aside_and_they_can_be_queued_again(rig, error):
    def set_aside():
        return REGISTRY.get_sample_value("fleetlens_spans_total", {"stage": "set_aside"})

    before = set_aside()
    rig.fault = lambda records: "bad" in names(records) and error
    rig.spool.write([record("a"), record("b", "c", "bad", "d", "e"), record("f"), record("bad")])
    rig.drain()
    assert names(rig.loaded) == list("abcdef")
    assert sum(each.items for each in rig.loaded) == 6
    assert set_aside() - before == 2
    assert "the cause" in rig.files("set-aside/*.txt")[0].read_text()

    rig.fault = lambda records: None
    for path in rig.files("set-aside/*.spool"):
        path.rename(rig.directory / path.name)
    rig.drain()
    assert names(rig.loaded[-2:]) == ["bad", "bad"]
    assert len({batch_id for batch_id, _ in rig.attempts}) == len(rig.attempts)


def test_a_divided_batch_is_divided_the_same_way_after_a_restart(rig):
    rig.fault = lambda records: "bad" in names(records) and RefusedError("no")
    rig.spool.write([record("a"), record("b", "bad"), record("c")])
    for _ in range(4):
        rig.job.tick()
    rig.restart()
    rig.drain()
    assert rig.attempts[4:8] == rig.attempts[:4]


def test_a_batch_in_which_every_span_fails_is_set_aside_after_a_limited_search(rig):
    rig.fault = lambda records: RefusedError("no")
    rig.spool.write([record(*["bad"] * 500) for _ in range(4)])
    rig.drain()
    assert len(rig.attempts) < 500
    assert len(names(segment.decode(rig.files("set-aside/*.spool")[0].read_bytes()).records)) == 2000


def test_a_batch_over_the_stores_limits_is_halved_but_never_set_aside(rig):
    rig.fault = lambda records: OverLimitError("memory")
    rig.spool.write([record("a"), record("b")])
    with pytest.raises(OverLimitError):
        rig.drain()
    rig.fault = lambda records: len(records) > 1 and OverLimitError("memory")
    rig.drain()
    assert names(rig.loaded) == ["a", "b"]


def test_one_request_over_the_stores_limits_is_split_and_loaded(rig):
    rig.fault = lambda records: len(names(records)) > 2 and OverLimitError("memory")
    rig.spool.write([record(*"abcdefgh"), record("i")])
    rig.drain()
    assert (names(rig.loaded), rig.files("set-aside/*")) == ([*"abcdefghi"], [])


def test_what_is_set_aside_counts_towards_the_limit_until_it_is_deleted(rig):
    rig.restart(max_bytes=20_000)
    rig.fault = lambda records: RefusedError("no")
    rig.spool.write([record("x" * 12_000)])
    rig.drain()
    with pytest.raises(SpoolFullError):
        rig.spool.write([record("x" * 12_000)])
    for path in rig.files("set-aside/*"):
        path.unlink()
    rig.drain()
    rig.spool.write([record("x" * 12_000)])


def test_requests_that_arrive_during_a_sync_share_the_next(rig):
    groups, writing, go_on = [], threading.Event(), threading.Event()

    def prepare(records):
        groups.append(len(records))
        writing.set()
        go_on.wait()
        return records

    async def send():
        committer = Committer(rig.spool, prepare)
        commits = [committer.commit(record("first"))]
        await asyncio.to_thread(writing.wait)
        commits += [committer.commit(record("next")) for _ in range(20)]
        acknowledged_early = any(commit.done() for commit in commits)
        go_on.set()
        await asyncio.gather(*commits)
        await committer.close()
        return acknowledged_early

    assert not asyncio.run(send())
    assert groups == [1, 20]


def test_a_request_whose_content_cannot_be_stripped_fails_alone_and_reaches_no_disk(rig):
    def prepare(records):
        if "secret" in names(records):
            raise KeyError
        return records

    async def send():
        committer = Committer(rig.spool, prepare)
        commits = [committer.commit(record(name)) for name in ("a", "secret", "b")]
        await committer.close()
        return [type(commit.exception()) for commit in commits]

    assert asyncio.run(send()) == [type(None), MalformedError, type(None)]
    assert names(segment.decode(rig.files()[0].read_bytes()).records) == ["a", "b"]
