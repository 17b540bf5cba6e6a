"""A run is revised many times, and every learner must still count it as one."""

from msgspec.structs import replace

from fleetlens_analytics.baselines.entry_points import EntryPointLearner
from fleetlens_analytics.baselines.visible_work import SHOWS_WORK, USES_TOOLS, WorkLearner
from fleetlens_analytics.runs.tree import ENTRY_POINTS
from fleetlens_analytics.sampling.caps import Caps
from fleetlens_core.clock import MINUTE
from fleetlens_core.model.verdict import Reason
from testkit.traces import START
from tests.analytics.test_learners import learned
from tests.support.summaries import summary, write


def test_one_run_that_is_revised_often_teaches_nothing_about_its_agent(open_store):
    settings, store = open_store()
    learner, run = WorkLearner(settings, store), summary(START, llm_calls=1)
    for version in range(12):
        write(store, [replace(run, version=version)])
        learner.tick()
    assert learned(store, SHOWS_WORK, "support", bool) is None

    write(store, [summary(START, llm_calls=1) for _ in range(9)])
    learner.tick()
    assert learned(store, SHOWS_WORK, "support", bool) is True


def test_a_revision_replaces_what_was_counted_for_its_run(open_store):
    settings, store = open_store()
    learner = WorkLearner(settings, store)
    only_roots = [summary(START) for _ in range(15)]
    write(store, only_roots)
    learner.tick()
    write(store, [replace(run, version=2, llm_calls=1, tool_calls=1) for run in only_roots[:10]])
    write(store, [replace(run, version=2, failing_score=True) for run in only_roots[10:]])
    learner.tick()
    assert learned(store, SHOWS_WORK, "support", bool) is True
    assert learned(store, USES_TOOLS, "support", float) == 1


def test_late_scores_on_one_trace_do_not_make_it_many_answers_from_a_caller(open_store):
    settings, store = open_store()
    learner = EntryPointLearner(settings, store)
    answered = summary(START, details={"remote_parents": {"shop": True}})
    write(
        store, [answered, *(summary(START, details={"remote_parents": {"shop": False}}) for _ in range(150))]
    )
    for version in range(2, 6):
        store.clock.move_to(store.clock.now() + 5 * MINUTE)
        write(store, [replace(answered, version=version)])
        learner.tick()
    assert learned(store, ENTRY_POINTS, "shop", bool) is True


def test_revisions_of_a_trace_do_not_use_up_the_cap_of_the_others():
    caps, (first, second, third) = Caps(), (summary(START) for _ in range(3))
    assert caps.chance(Reason.FAILED, first, 1) == 1
    assert {caps.chance(Reason.FAILED, second, 1) for _ in range(5)} == {1 / 4}
    assert caps.chance(Reason.FAILED, third, 1) == (1 / 3) ** 2
