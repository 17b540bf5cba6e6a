"""A simulated judge behind the product's own steering, for frames of runs. It does no I/O.

judge = SteeredJudge(seed, "score:success")
findings = scanner.observe(judge.sample(runs, suspects), now)
"""

import numpy as np
import polars as pl

from fleetlens_analytics.cohorts.frames import KNOWN, WEIGHT
from fleetlens_analytics.judges.pacing import ROUND, Pacer
from fleetlens_analytics.judges.steering import Steering
from fleetlens_core.settings.analytics import CohortSettings


class SteeredJudge:
    def __init__(self, seed, metric, *, runs_per_hour=100, error_rate=0.05, steered=True):
        """The column `metric` holds the truth. Unless `steered`, the same budget goes to a uniform sample."""
        self.calls = []
        """The time of each call."""
        self._seed, self._rng = seed, np.random.default_rng([seed, 1])
        self._metric, self._cap, self._error_rate, self._steered = metric, runs_per_hour, error_rate, steered
        self._steering = self._undrawn = None

    def sample(self, runs, suspects=()):
        """Return the runs, with the judge's answer in place of the truth, or null if it read none.

        Give batches in time order. A run from an earlier batch is returned again if it is judged only now.
        `suspects` are the cohorts of the active findings.
        """
        runs = runs.sort("ended_at")
        rounds = runs["ended_at"].to_numpy() // ROUND
        if self._steering is None:
            pacer = Pacer(self._cap, int(rounds[0]) * ROUND)
            self._steering = Steering(pacer, CohortSettings(), seed=self._seed)
            self._undrawn = runs.clear()
        offered = runs.select(pl.col("trace_id", "^dimension:.*$") if self._steered else "trace_id")
        chosen, drawn_until = [], 0
        for number in np.unique(rounds).tolist():
            first, end = np.searchsorted(rounds, [number, number + 1]).tolist()
            now = (number + 1) * ROUND
            self._steering.offer(offered[first:end], now)
            if choices := self._steering.draw(now, suspects):
                chosen += [(trace_id, 1 / chance, now) for trace_id, chance in choices]
                drawn_until = end
        self.calls += [now for _, _, now in chosen]
        metric, known, weight = self._metric, KNOWN + self._metric, WEIGHT + self._metric
        schema = {"trace_id": pl.String, weight: pl.Float64, known: pl.Int64}
        earlier = self._undrawn.with_columns(is_earlier=True)
        self._undrawn = (
            runs[drawn_until:] if drawn_until else pl.concat([self._undrawn, runs], how="diagonal")
        )
        result = (
            pl.concat([earlier, runs], how="diagonal")
            .join(
                pl.DataFrame(chosen, schema, orient="row"), on="trace_id", how="left", maintain_order="left"
            )
            .filter(pl.col("is_earlier").is_null() | pl.col(known).is_not_null())
            .drop("is_earlier")
        )
        errs = pl.Series(self._rng.random(len(result)) < self._error_rate).cast(pl.Float64)
        answer = pl.when(pl.col(known).is_not_null()).then((pl.col(metric) - errs).abs())
        return result.with_columns(answer.alias(metric))
