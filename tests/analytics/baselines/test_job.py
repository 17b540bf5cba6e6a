import pytest

from fleetlens_analytics.baselines.job import Baselines
from fleetlens_analytics.baselines.learner import Learner
from fleetlens_analytics.detectors.context.session_linker import SessionLinker
from fleetlens_core.clock import DAY, HOUR, MINUTE, SECOND
from fleetlens_core.queries.summaries.baselines import count_traces
from fleetlens_core.store.feeds import Feed, Stream
from testkit.traces import START
from tests.support.summaries import summary, write


class Counting(Learner):
    """Records how many summaries each call was given."""

    def __init__(self, store, *, window=0, claimed_size=None, broken=False):
        super().__init__(store)
        self.name = f"{window} {broken}"
        self.window, self.claimed_size, self.broken = window, claimed_size, broken
        self.counts = []

    def learn(self, recent):
        if self.broken:
            raise ZeroDivisionError
        self.counts.append(count_traces(self.store, recent))
        return (self.claimed_size or self.counts[-1]) if self.window else 0


def job_with(settings, store, *learners):
    return Baselines(settings, store, [lambda _, learner=learner: learner for learner in learners])


def add_runs(store, count, at):
    write(store, [summary(at, seconds=0) for _ in range(count)])


def test_a_window_is_read_again_after_it_grows_by_a_tenth_or_after_a_wait(open_store):
    settings, store = open_store()
    windowed, incremental = Counting(store, window=DAY), Counting(store)
    job = job_with(settings, store, windowed, incremental)
    for count in (100, 10, 1, 2):
        add_runs(store, count, START)
        job.tick()
    assert (windowed.counts, incremental.counts) == ([100, 111], [100, 10, 1, 2])

    for minutes in (16, 60):  # the second wait has no new runs
        store.clock.move_to(START + minutes * MINUTE)
        job.tick()
    assert (windowed.counts, incremental.counts) == ([100, 111, 113], [100, 10, 1, 2])


def test_runs_older_than_the_window_are_not_read(open_store):
    settings, store = open_store()
    add_runs(store, 50, START)
    add_runs(store, 3, START + DAY + 2 * HOUR)
    learner = Counting(store, window=DAY)
    job_with(settings, store, learner).tick()
    assert learner.counts == [3]


def test_a_huge_window_waits_longer_but_is_read_again_within_an_hour(open_store):
    settings, store = open_store()
    learner = Counting(store, window=DAY, claimed_size=10**8)
    job = job_with(settings, store, learner)
    for minutes in (0, 50, 61):
        add_runs(store, 1, START + minutes * MINUTE)
        job.tick()
    assert learner.counts == [1, 3]


@pytest.mark.parametrize("restart", [False, True])
def test_a_learner_that_raises_stops_no_other_and_catches_up_later(open_store, restart):
    settings, store = open_store()
    failing, healthy = Counting(store, broken=True), Counting(store)
    job = job_with(settings, store, failing, healthy)
    for hours, count in enumerate((2, 3)):
        add_runs(store, count, START + hours * HOUR)
        with pytest.raises(ZeroDivisionError):
            job.tick()
    assert healthy.counts == [2, 3]

    failing.broken = False
    (job_with(settings, store, failing) if restart else job).tick()
    assert failing.counts == [5]


def test_a_slow_window_is_not_read_again_until_ten_times_as_long_has_passed(open_store):
    settings, store = open_store()

    class Slow(Counting):
        def learn(self, recent):
            store.clock.move_to(store.clock.now() + 10 * MINUTE)
            return super().learn(recent)

    learner = Slow(store, window=DAY, claimed_size=10**8)
    job = job_with(settings, store, learner)
    for minutes in (0, 11, 109, 111):
        add_runs(store, 1, START + minutes * MINUTE)
        job.tick()
    assert learner.counts == [1, 4]


def test_a_learner_that_times_out_pauses_while_the_others_go_on(open_store):
    settings, store = open_store()

    class TimingOut(Counting):
        def learn(self, recent):
            self.counts.append(None)
            store.clock.move_to(store.clock.now() + 5 * MINUTE)
            raise TimeoutError

    slow, healthy = TimingOut(store, window=DAY), Counting(store)
    job = job_with(settings, store, healthy, slow)
    for minutes in (0, 6, 7, 11):
        add_runs(store, 1, START + minutes * MINUTE)
        with pytest.raises(TimeoutError):
            job.tick()
    assert (len(slow.counts), healthy.counts) == (2, [1, 1, 1, 1])


def test_after_an_upgrade_the_job_continues_where_the_released_job_stopped(open_store):
    settings, store = open_store()
    add_runs(store, 50, START)
    store.clock.move_to(START + HOUR)
    released = Feed(store, Stream.RUNS, "context")
    released.poll()
    released.commit()
    add_runs(store, 3, START + 2 * HOUR)
    store.clock.move_to(START + 3 * HOUR)

    learner = Counting(store)
    SessionLinker(settings, store).tick()  # it continues from the same reader, and must not move its position
    job_with(settings, store, learner).tick()
    assert learner.counts == [3]


def test_a_large_window_that_has_grown_still_waits_a_little(open_store):
    settings, store = open_store()
    learner = Counting(store, window=DAY, claimed_size=4000)
    job = job_with(settings, store, learner)
    for seconds in (0, 10, 30):
        add_runs(store, 500, START + seconds * SECOND)
        job.tick()
    assert learner.counts == [500, 1500]
