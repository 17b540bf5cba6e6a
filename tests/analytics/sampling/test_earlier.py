from msgspec.structs import replace

from fleetlens_analytics.sampling.job import EarlierVerdicts, Sampler
from fleetlens_core.clock import HOUR, MINUTE
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.verdict import Pin, Reason, Verdict
from fleetlens_core.queries.pins import publish_pins
from fleetlens_core.store.feeds import Feed, Stream
from testkit.traces import START
from tests.support.summaries import summary, write


def test_every_earlier_verdict_is_found_however_long_ago_it_was_given(open_store):
    _, store = open_store()
    earlier = EarlierVerdicts(store)

    def decide(run, *, closed):
        verdict = Verdict(
            trace_id=run.trace_id, first_seen=run.first_seen, kept=True, reason=Reason.FINDING, closed=closed
        )
        store.insert("verdicts", [verdict])
        return [verdict]

    closing = START + HOUR
    before_the_start = summary(closing, first_seen=START)
    kept_while_open, just_decided, new = (summary(closing, first_seen=START + MINUTE) for _ in range(3))
    reopened = summary(closing, first_seen=START + MINUTE, first_closed=START + MINUTE)
    decide(before_the_start, closed=False)
    assert earlier.find([], (), []) == {}
    store.clock.move_to(START + MINUTE)
    earlier.before_writing(decide(kept_while_open, closed=False))
    decide(reopened, closed=True)
    decided = [before_the_start, kept_while_open, reopened, just_decided]
    write(store, [*decided, new])
    decide(just_decided, closed=True)

    found = earlier.find([*decided, new], (), Feed(store, Stream.RUNS, "test").poll())
    assert found.keys() == {run.trace_id for run in decided}


def test_a_pin_that_came_first_survives_a_merge_in_the_middle_of_a_tick(open_store, monkeypatch):
    settings, store = open_store(sampling={"baseline_rate": 0, "first_runs": 0})
    sampler, run = Sampler(settings, store), summary(START + MINUTE)
    publish_pins(store, [Pin(trace_id=run.trace_id, reason=Reason.PINNED)])
    sampler.tick()
    write(store, [run])

    def replace_the_summary(*_):
        write(store, [replace(run, version=run.version + 2)])
        store.command("OPTIMIZE TABLE summaries FINAL")

    monkeypatch.setattr(Learned, "load", replace_the_summary)
    sampler.tick()
    assert store.rows("SELECT kept, reason FROM verdicts FINAL") == [(True, "pinned")]
