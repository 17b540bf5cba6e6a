import threading
import time

from fleetlens.runner import Runner
from tests.support.server import eventually


class Stage:
    interval = 0.01

    def __init__(self, name, tick):
        self.name, self.ticks, self._tick = name, 0, tick

    def tick(self):
        self.ticks += 1
        return self._tick()


def test_a_writer_waits_for_a_swamped_reader_but_not_for_a_broken_one(monkeypatch):
    monkeypatch.setattr("fleetlens.runner._SWAMPED_AFTER", 0)
    monkeypatch.setattr("fleetlens.runner._LONGEST_PAUSE", 600)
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
        eventually(lambda: reader.swamped, every=0.01)
        writer.start()
        eventually(lambda: reading.ticks > 30, every=0.01)
        assert writing.ticks == 0
        broken.set()
        eventually(lambda: writing.ticks, every=0.01)
    finally:
        for runner in (reader, writer):
            runner.stop()
    assert all(runner.join(time.monotonic() + 60) for runner in (reader, writer))
