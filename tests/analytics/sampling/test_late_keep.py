from fleetlens_analytics.sampling.sweep import Sweep
from testkit.traces import Trace


def test_a_keep_that_lands_after_the_sweep_dropped_the_trace_still_gets_its_spans(open_fleet):
    fleet = open_fleet(sampling={"baseline_rate": 0, "first_runs": 0, "hot_window": "10m"})
    trace = Trace().llm().root()
    fleet.send(trace)
    fleet.advance(60)
    fleet.simulation.jobs = fleet.simulation.jobs[:1]
    fleet.advance(21 * 60)
    sweep = Sweep(fleet.settings, fleet.store)
    assert sweep.advance(fleet.clock.now())
    verdict = fleet.verdict(trace)
    assert (verdict.final, verdict.kept) == (True, False)

    verdict.kept, verdict.final, verdict.version = True, False, verdict.version + 1
    fleet.store.insert("verdicts", [verdict])
    while sweep.advance(fleet.clock.now()):
        pass

    assert [fleet.store.scalar(f"SELECT count() FROM {table}") for table in ("hot_spans", "spans")] == [0, 2]
