import io

import pytest

from fleetlens.replay.timeline import Timeline
from fleetlens_collector.record import Signal
from fleetlens_core.clock import DAY, HOUR, MINUTE
from testkit.traces import START, Trace


def batches(*traces, now=START + DAY):
    timeline = Timeline(io.BytesIO(), now)
    for trace in traces:
        timeline.add(Signal.TRACES, trace.request().SerializeToString())
    return [(batch[0].received_at, sum(record.items for record in batch)) for batch in timeline.batches()]


@pytest.fixture
def batch_per_minute(monkeypatch):
    monkeypatch.setattr("fleetlens.replay.timeline.MIN_BATCH_SPANS", 1)


def test_spans_are_replayed_in_the_minute_they_end_whatever_the_files_order(batch_per_minute):
    late, early = Trace(at=START + HOUR).llm(), Trace().llm().llm(seconds=120).root()
    assert batches(late, early) == [(START + MINUTE, 1), (START + 3 * MINUTE, 2), (START + 61 * MINUTE, 1)]


@pytest.mark.parametrize("at", [0, START + 30 * 365 * DAY, 2**64 - 2 * 10**9])
def test_an_implausible_timestamp_never_moves_the_clock(batch_per_minute, at):
    assert batches(Trace(at=at).llm(), Trace().llm(), Trace().llm()) == [(START + MINUTE, 3)]
