import threading
import time
from datetime import timedelta

import polars
from prometheus_client import REGISTRY

from fleetlens.runtime.runner import Runner, Supervisor
from fleetlens_core.settings import Settings
from fleetlens_core.settings.health import HealthSettings
from testkit.server import eventually


class Stage:
    interval = 0.01

    def __init__(self, name, tick):
        self.name, self.ticks, self._tick = name, 0, tick

    def tick(self):
        self.ticks += 1
        return self._tick()


def test_a_writer_waits_for_a_overloaded_reader_but_not_for_a_broken_one(monkeypatch):
    monkeypatch.setattr("fleetlens.runtime.runner.OVERLOADED_AFTER_SECONDS", 0)
    monkeypatch.setattr("fleetlens.runtime.runner.MAX_PAUSE_SECONDS", 600)
    broken = threading.Event()

    def read():
        if broken.wait(0.01):
            raise OSError
        return True

    reading, writing = Stage("reading", read), Stage("writing", lambda: False)
    reader = Runner(reading)
    writer = Runner(writing, reader=reader)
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
    def panic_twice():
        if stage.ticks <= 2:
            raise polars.exceptions.PanicException("index out of bounds")
        return False

    stage = Stage("panicking", panic_twice)
    runner = Runner(stage)
    runner.start()
    try:
        eventually(lambda: stage.ticks > 2, seconds=20, every=0.05)
    finally:
        runner.stop()
    assert REGISTRY.get_sample_value("fleetlens_job_failures_total", {"stage": "panicking"}) == 2


def test_a_stuck_job_is_stalled_and_after_much_longer_asks_for_a_restart(caplog):
    free = threading.Event()
    stuck, idle = Stage("stuck", lambda: stuck.ticks > 1 and not free.wait()), Stage("idle", lambda: False)
    limit = HealthSettings.model_construct(stalled_after=timedelta(seconds=0.2))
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


def test_a_long_retry_after_one_failure_is_not_a_stall():
    def fail_then_work():
        if stage.ticks == 1:
            raise OSError
        return not free.wait()

    free, stage = threading.Event(), Stage("sampler", fail_then_work)
    limit = HealthSettings.model_construct(stalled_after=timedelta(seconds=3))
    supervisor, runner = Supervisor(Settings().model_copy(update={"health": limit})), Runner(stage)
    supervisor.start([runner])
    try:
        eventually(lambda: runner.in_tick_for > 3, every=0.05)
        assert supervisor.stalls() == []
    finally:
        free.set()
        runner.stop()
