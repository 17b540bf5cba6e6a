"""What is learned from summaries. A run is revised many times, and must still count once."""

import pytest
from msgspec.structs import replace

from fleetlens_analytics.baselines.entry_points import EntryPoints
from fleetlens_analytics.baselines.job import Baselines
from fleetlens_analytics.baselines.norms import Norms
from fleetlens_analytics.baselines.visible_work import SHOWS_WORK, USES_TOOLS, VisibleWork
from fleetlens_analytics.runs.tree import ENTRY_POINTS
from fleetlens_core.clock import MINUTE
from fleetlens_core.model.norm import NORMS, Norm
from fleetlens_core.model.run import REMOTE_PARENTS, State
from fleetlens_core.queries.learned import learned_value
from fleetlens_core.queries.summaries.baselines import RecentRuns
from testkit.traces import START
from tests.support.summaries import summary, write


class Lesson:
    """Runs one learner on the summaries that a test writes."""

    def __init__(self, settings, store, learner):
        self.store, self.job = store, Baselines(settings, store, [learner])

    def add(self, runs, minute=0):
        self.store.clock.move_to(START + minute * MINUTE)
        write(self.store, runs)
        self.job.tick()

    def learned(self, topic, key, value_type):
        return learned_value(self.store, topic, key, value_type)


@pytest.fixture
def learning(open_store):
    return lambda learner: Lesson(*open_store(), learner)


def called_remotely(count, *, parent_arrived=False, at=START):
    return [summary(at, details={REMOTE_PARENTS: {"shop": parent_arrived}}) for _ in range(count)]


def test_a_norm_comes_from_complete_runs_that_did_not_loop_once_few_runs_are_open(learning):
    lesson = learning(Norms)
    still_open = [summary(START, state=State.OPEN) for _ in range(20)]
    looping = [summary(START, llm_calls=500, finding_kinds=["loop"]) for _ in range(5)]
    lesson.add([*still_open, *looping, *(summary(START, llm_calls=4) for _ in range(30))])
    assert lesson.learned(NORMS, "support", Norm) is None

    lesson.add([replace(run, version=2, state=State.COMPLETE, llm_calls=4) for run in still_open])
    norm = lesson.learned(NORMS, "support", Norm)
    assert (norm.runs, norm.llm_calls.p99, norm.cost_usd) == (50, 4, None)


def test_an_entry_point_is_learned_over_several_ticks_and_a_late_parent_undoes_that(learning):
    lesson, first = learning(EntryPoints), called_remotely(10)
    lesson.add(first)
    lesson.add(first, minute=10)
    assert lesson.learned(ENTRY_POINTS, "shop", bool) is None

    lesson.add(called_remotely(10, at=START + 20 * MINUTE), minute=20)
    assert lesson.learned(ENTRY_POINTS, "shop", bool) is True

    lesson.add([replace(first[0], version=2, details={REMOTE_PARENTS: {"shop": True}})], minute=26)
    assert lesson.learned(ENTRY_POINTS, "shop", bool) is False


@pytest.mark.parametrize("learner", [Norms, EntryPoints])
def test_a_learner_reports_its_windows_size_so_that_it_is_not_run_for_every_new_run(open_store, learner):
    _, store = open_store()
    write(store, [summary(START) for _ in range(40)])
    assert learner(store).learn(RecentRuns(since=START)) == 40


def test_revisions_of_one_trace_do_not_count_as_many_arrived_parents(learning):
    lesson, (with_parent,) = learning(EntryPoints), called_remotely(1, parent_arrived=True)
    lesson.add([with_parent, *called_remotely(150)])
    for version in (2, 3):
        lesson.add([replace(with_parent, version=version)], minute=6 * version)
    assert lesson.learned(ENTRY_POINTS, "shop", bool) is True


def test_many_revisions_of_one_run_are_not_enough_to_learn_that_an_agent_shows_work(learning):
    lesson, run = learning(VisibleWork), summary(START, llm_calls=1)
    for first_version in (0, 10):
        lesson.add([replace(run, version=first_version + n) for n in range(10)])
    lesson.add([summary(START, llm_calls=1) for _ in range(8)])
    assert lesson.learned(SHOWS_WORK, "support", bool) is None

    lesson.add([summary(START, llm_calls=1)])
    assert lesson.learned(SHOWS_WORK, "support", bool) is True


def test_a_revision_replaces_the_work_that_was_counted_for_its_run(learning):
    lesson, only_roots = learning(VisibleWork), [summary(START) for _ in range(15)]
    lesson.add(only_roots)
    assert lesson.learned(SHOWS_WORK, "support", bool) is False

    with_work = [replace(run, version=2, llm_calls=1, tool_calls=1) for run in only_roots[:10]]
    failed = [replace(run, version=2, failing_score=True) for run in only_roots[10:]]
    lesson.add(with_work + failed, minute=1)
    assert lesson.learned(SHOWS_WORK, "support", bool) is True
    assert lesson.learned(USES_TOOLS, "support", float) == 1
