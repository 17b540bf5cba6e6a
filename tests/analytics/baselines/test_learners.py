from fleetlens_analytics.baselines.entry_points import EntryPointLearner
from fleetlens_analytics.baselines.norms import NormLearner
from fleetlens_analytics.runs.tree import ENTRY_POINTS
from fleetlens_core.clock import MINUTE
from fleetlens_core.model.norm import NORMS, Norm
from fleetlens_core.model.run import State
from fleetlens_core.queries.learned import Learned
from testkit.traces import START
from tests.support.summaries import summary, write


def learned(store, topic, key, value_type):
    snapshot = Learned()
    snapshot.refresh(store)
    return snapshot.get(topic, key, value_type)


def test_the_day_is_not_read_again_for_every_run_while_no_norm_can_be_learned(open_store, monkeypatch):
    settings, store = open_store()
    learner = NormLearner(settings, store)
    write(store, [summary(START, state=State.OPEN) for _ in range(100)])
    learner.tick()
    statements, rows = [], store.rows
    monkeypatch.setattr(store, "rows", lambda sql, *rest: statements.append(sql) or rows(sql, *rest))
    write(store, [summary(START, state=State.OPEN)])
    learner.tick()
    assert statements
    assert not any("FROM runs" in sql for sql in statements)


def test_however_large_the_fleet_a_new_agent_has_a_norm_within_an_hour(open_store, monkeypatch):
    monkeypatch.setattr("fleetlens_analytics.baselines.norms._WAIT_PER_RUN", MINUTE)
    settings, store = open_store()
    learner = NormLearner(settings, store)
    write(store, [summary(START) for _ in range(1000)])
    learner.tick()
    write(store, [summary(START + 20 * MINUTE, {"agent": "new"}) for _ in range(40)])
    learner.tick()
    assert learned(store, NORMS, "new", Norm) is None
    store.clock.move_to(START + 62 * MINUTE)
    learner.tick()
    assert learned(store, NORMS, "new", Norm).runs == 40


def test_silent_callers_add_up_across_ticks_and_a_late_one_undoes_the_lesson(open_store):
    settings, store = open_store()
    learner = EntryPointLearner(settings, store)

    def tick(minute, runs):
        store.clock.move_to(START + minute * MINUTE)
        write(store, runs)
        learner.tick()
        return learned(store, ENTRY_POINTS, "shop", bool)

    runs = [
        summary(START + n // 10 * 20 * MINUTE, details={"remote_parents": {"shop": False}}) for n in range(20)
    ]
    assert tick(0, runs[:10]) is None
    assert tick(10, runs[:10]) is None, "a revision is no new trace"
    assert tick(20, runs[10:]) is True
    runs[0].details, runs[0].version = {"remote_parents": {"shop": True}}, 2
    assert tick(30, runs[:1]) is False
