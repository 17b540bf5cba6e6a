"""The job that offers closed runs to the judges."""

import polars as pl

from fleetlens_analytics.cohorts.frames import DIMENSION, map_columns
from fleetlens_analytics.cohorts.releases import is_release_dimension
from fleetlens_analytics.judges.caller import Caller, Redact, wait_for_an_answer
from fleetlens_analytics.judges.pacing import Pacer
from fleetlens_analytics.judges.steering import MAX_VALUES, Steering
from fleetlens_analytics.new_runs.reader import RunReader
from fleetlens_core.clock import MINUTE, SECOND
from fleetlens_core.model.dimensions import BUILT_IN_DIMENSIONS
from fleetlens_core.queries.judge_calls import start_times_in_last_hour
from fleetlens_core.queries.summaries import judged_runs
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

# A run is offered only this soon after it first closed. A later revision, such as for a score that someone
# posts, must not give it a second chance.
_MAX_AGE = 10 * MINUTE
_MAX_QUEUE_TIME = 15 * MINUTE
_SUSPECTS_EVERY = 30 * SECOND
_MAX_WAIT_SECONDS = 0.2  # long enough for a fast judge to answer within the same tick


class Judges:
    """Reads closed runs, their spans and the active findings. Writes `scores` and `judge_calls`.

    It holds each judge's `Steering` and `Caller`, and a hash of each run that closed in the last ten minutes.
    A restart loses the runs that were waiting, but never the count of calls. With no judge, it does nothing.
    """

    name = "judges"
    interval = 2.0

    def __init__(self, settings: Settings, store: Store, reader: RunReader | None = None) -> None:
        self.redact: Redact | None = None
        """The command sets this. Until then, no reason is stored."""
        self._settings, self._store = settings, store
        self._callers = [Caller(judge, settings, store) for judge in settings.judges]
        self._feed = (reader or RunReader(store)).feed(self.name) if self._callers else None
        self._steering: dict[Caller, Steering] = {}
        self._drawn_at: dict[Caller, int] = {}
        self._offered = pl.DataFrame(schema={"hash": pl.UInt64, "first_closed": pl.Int64})
        self._suspects: list[dict[str, str]] = []
        self._suspects_due = 0

    def tick(self) -> bool:
        if self._feed is None:
            return False
        now = self._store.now()
        if not self._steering:
            self._feed.start_now_if_new()
            self._steering = {caller: self._restore(caller, now) for caller in self._callers}
        if batches := self._feed.poll():
            self._offer(judged_runs.closed_in_batches(self._store, batches.ids, now - _MAX_AGE), now)
        self._feed.commit()
        if batches and now >= self._suspects_due:
            self._suspects = judged_runs.suspect_cohorts(self._store)
            self._suspects_due = now + _SUSPECTS_EVERY
        for caller, steering in self._steering.items():
            if caller.queue and now - self._drawn_at[caller] > _MAX_QUEUE_TIME:
                caller.give_up()
            # While the judge is busy, new runs wait for a later draw. Their chances then stay true.
            if not caller.queue:
                caller.queue.extend(steering.draw(now, self._suspects))
                self._drawn_at[caller] = now
            caller.start_calls()
        # A simulated clock stands still during a call, so the answers must arrive before it moves on.
        simulated = self._store.clock.simulated
        wait_for_an_answer(self._callers, None if simulated else _MAX_WAIT_SECONDS)
        for caller in self._callers:
            caller.save_results(self.redact)
        busy = any(caller.can_start or (simulated and caller.in_progress) for caller in self._callers)
        return busy or self._feed.behind

    def _restore(self, caller: Caller, now: int) -> Steering:
        store, cohorts, judge = self._store, self._settings.cohorts, caller.judge
        known = (*BUILT_IN_DIMENSIONS, *self._settings.dimensions)
        dimensions = [name for name in known if is_release_dimension(name, cohorts)]
        pacer = Pacer(judge.runs_per_hour, now, start_times_in_last_hour(store, judge.name, now))
        return Steering(
            pacer, cohorts, judged_runs.seen_values(store, judge.name, dimensions, now, MAX_VALUES)
        )

    def _offer(self, rows: pl.DataFrame, now: int) -> None:
        if rows.is_empty():
            return
        rows = rows.with_columns(hash=pl.col("trace_id").hash()).join(self._offered, on="hash", how="anti")
        if rows.is_empty():
            return
        recent = self._offered.filter(pl.col("first_closed") > now - _MAX_AGE)
        self._offered = pl.concat([recent, rows.select(recent.columns)], rechunk=True)
        runs = rows.select("trace_id", *map_columns(rows, "dimension", DIMENSION))
        for steering in self._steering.values():
            steering.offer(runs, now)
