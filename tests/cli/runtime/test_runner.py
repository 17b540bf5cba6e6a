import threading
import time
from datetime import timedelta

import polars
import pytest
from prometheus_client import REGISTRY

from fleetlens.runtime.runner import Runner, Supervisor
from fleetlens_core.settings import Settings
from fleetlens_core.settings.alerts import HealthSettings
from testkit.server import eventually


class FakeJob:
    interval = 0.01

    def __init__(self, name, tick):
        self.name, self.ticks, self._tick = name, 0, tick

    def tick(self):
        self.ticks += 1
        return self._tick()


def test_a_writer_waits_for_an_overloaded_reader_but_not_for_a_broken_one(monkeypatch):
    monkeypatch.setattr("fleetlens.runtime.runner.OVERLOADED_AFTER_SECONDS", 0)
    monkeypatch.setattr("fleetlens.runtime.runner.MAX_PAUSE_SECONDS", 600)
    broken = threading.Event()

    def read():
        if broken.wait(0.01):
            raise OSError
        return True

    reading, writing = FakeJob("reading", read), FakeJob("writing", lambda: False)
    reader = Runner(reading)
    writer = Runner(writing, reader_is_overloaded=lambda: reader.overloaded)
    try:
        reader.start()
        eventually(lambda: reader.overloaded, every=0.01)
        writer.start()
        eventually(lambda: reading.ticks > 30, every=0.01)
        assert writing.ticks == 0
        broken.set()
        eventually(lambda: writing.ticks, every=0.01)
    finally:
        for runner in (reader, writer):
            runner.stop()
    assert all(runner.join(time.monotonic() + 60) for runner in (reader, writer))


def test_a_job_that_panics_is_counted_and_tried_again():
    def panic_once():
        if job.ticks == 1:
            raise polars.exceptions.PanicException("index out of bounds")
        return False

    job = FakeJob("panicking", panic_once)
    runner = Runner(job)
    runner.start()
    try:
        eventually(lambda: job.ticks > 1, seconds=20, every=0.05)
    finally:
        runner.stop()
    assert REGISTRY.get_sample_value("fleetlens_job_failures_total", {"stage": "panicking"}) == 1


def test_a_stuck_job_is_stalled_and_after_much_longer_asks_for_a_restart(caplog):
    free = threading.Event()
    stuck, idle = (
        FakeJob("stuck", lambda: stuck.ticks > 1 and not free.wait()),
        FakeJob("idle", lambda: False),
    )
    limit = HealthSettings.model_construct(stalled_after=timedelta(seconds=0.05))
    supervisor = Supervisor(Settings().model_copy(update={"health": limit}))
    supervisor.start([Runner(stuck), Runner(idle)])
    try:
        assert eventually(supervisor.why_restart, every=0.05) == "The stuck job has hung."
        assert ("stuck", "has been stuck") in [(each.job, each.problem) for each in supervisor.stalls()]
        assert REGISTRY.get_sample_value("fleetlens_job_stalled", {"stage": "stuck"}) == 1
        assert caplog.text.count("stuck is stuck here") == 1
        assert "free.wait()" in caplog.text
        free.set()
        eventually(lambda: not supervisor.stalls() and not supervisor.why_restart(), every=0.05)
    finally:
        free.set()
        for runner in supervisor.runners:
            runner.stop()


@pytest.mark.parametrize(("replicas", "stops_alerts"), [(1, True), (2, False)])
def test_a_stuck_tracker_is_not_critical_while_another_replica_may_take_over(replicas, stops_alerts):
    free = threading.Event()
    stuck = FakeJob("tracker", lambda: stuck.ticks > 1 and not free.wait())
    limit = HealthSettings.model_construct(stalled_after=timedelta(seconds=0.05))
    settings = Settings(analytics={"replicas": replicas, "takeover_after": "1h"})
    supervisor, runner = Supervisor(settings.model_copy(update={"health": limit})), Runner(stuck)
    supervisor.start([runner])
    try:
        assert [each.stops_alerts for each in eventually(supervisor.stalls, every=0.05)] == [stops_alerts]
    finally:
        runner.stop()
        free.set()


def test_a_long_retry_after_one_failure_is_not_a_stall(monkeypatch):
    monkeypatch.setattr("fleetlens.runtime.runner.MAX_PAUSE_SECONDS", 0)

    def fail_then_work():
        if job.ticks == 1:
            raise OSError
        return not free.wait()

    free, job = threading.Event(), FakeJob("sampler", fail_then_work)
    limit = HealthSettings.model_construct(stalled_after=timedelta(seconds=1))
    supervisor, runner = Supervisor(Settings().model_copy(update={"health": limit})), Runner(job)
    supervisor.start([runner])
    try:
        eventually(lambda: runner.in_tick_for > 1, every=0.05)
        assert supervisor.stalls() == []
    finally:
        free.set()
        runner.stop()
