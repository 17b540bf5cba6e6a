"""Judges the runs of trace files, for `analyze` and `compare`.

A file's runs may span weeks, but its calls are all made now. So one command makes at most `runs_per_hour`
calls to each judge. Its store is temporary, so it does not know the calls of a server or of another command.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from fleetlens_analytics.cohorts.frames import DIMENSION, map_columns
from fleetlens_analytics.cohorts.releases import is_release_dimension
from fleetlens_analytics.judges.caller import Caller, Redact, wait_for_an_answer
from fleetlens_analytics.judges.steering import Choice, chances_for, systematic_sample
from fleetlens_analytics.judges.usage import JudgeUsage, judge_usage
from fleetlens_core.clock import END_OF_TIME, SECOND, SimulatedClock
from fleetlens_core.queries.summaries.cohorts import Selection
from fleetlens_core.queries.summaries.judged_runs import in_task_order
from fleetlens_core.queries.summaries.totals import read_totals
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

_MAX_UNANSWERED = 20  # calls in a row, after which a command stops waiting for a judge
_MAX_SLEEP_SECONDS = 30
_MAX_CONSIDERED = 100_000
_EVEN_SHARE = 0.2  # of the calls of `analyze` are spread evenly over all runs


@dataclass(frozen=True)
class FileSample:
    """The runs from which the judges draw."""

    selection: Selection = field(default_factory=lambda: Selection(0, END_OF_TIME, {}))
    sides: tuple[Mapping[str, str], Mapping[str, str]] | None = None
    """The two cohorts of a comparison. Each gets half of the calls, on the same tasks where possible."""


class FileJudges:
    def __init__(self, settings: Settings, store: Store, redact: Redact) -> None:
        """This reads the judges' keys, so a missing key is an error before any file is analysed."""
        self._settings, self._store, self._redact = settings, store, redact
        self._callers = [Caller(judge, settings, store, for_files=True) for judge in settings.judges]

    def judge(self, sample: FileSample, clock: SimulatedClock, progress: Callable[[int, int], None]) -> None:
        """Choose from the store's closed runs, and return when all have been judged.

        `progress` gets the number of runs that have been started, and the number chosen.
        """
        for caller in self._callers:
            caller.queue.extend(self._choose(sample, caller.judge.runs_per_hour))
        chosen = sum(len(caller.queue) for caller in self._callers)
        while busy := [caller for caller in self._callers if caller.queue or caller.in_progress]:
            if not any(caller.can_start or caller.in_progress for caller in busy):
                resume_at = min(caller.resume_at for caller in busy)
                time.sleep(min((resume_at - clock.now()) / SECOND, _MAX_SLEEP_SECONDS))
                clock.move_to(resume_at)
            for caller in busy:
                caller.start_calls()
            wait_for_an_answer(busy, None)
            for caller in busy:
                caller.save_results(self._redact)
                if caller.unanswered_in_a_row >= _MAX_UNANSWERED:
                    caller.give_up()
                    caller.save_results(self._redact)
            progress(chosen - sum(len(caller.queue) for caller in busy), chosen)

    def _choose(self, sample: FileSample, cap: int) -> list[Choice]:
        if sample.sides is None:
            return self._across_releases(sample.selection, cap)
        (first, first_total), (second, second_total) = (
            in_task_order(self._store, sample.selection, side, other, cap)
            for side, other in (sample.sides, sample.sides[::-1])
        )
        if not (first_total and second_total):
            return []
        first_count = min(first_total, max(cap // 2, cap - second_total))
        sides = (first[:first_count], first_total), (second[: cap - first_count], second_total)
        # The sides take turns, so that a judge that fails part way has scored both.
        ranked = [
            (rank, Choice(trace_id, len(runs) / total))
            for runs, total in sides
            for rank, trace_id in enumerate(runs["trace_id"])
        ]
        return [choice for _, choice in sorted(ranked)]

    def _across_releases(self, selection: Selection, cap: int) -> list[Choice]:
        """Give each agent and each of its releases the same number of calls, however small it is."""
        rows, total = in_task_order(self._store, selection, {}, None, max(cap, _MAX_CONSIDERED))
        if not total:
            return []
        columns = map_columns(rows, "dimension", DIMENSION)
        runs = rows.select("trace_id", *columns)
        agent = [column.name for column in columns if column.name == DIMENSION + "agent"]
        weights = np.full(len(runs), _EVEN_SHARE / len(runs))
        groupings = [
            [*agent, column.name]
            for column in columns
            if is_release_dimension(column.name.removeprefix(DIMENSION), self._settings.cohorts)
            and column.n_unique() > 1
        ]
        for keys in groupings:
            sizes = runs.select(pl.len().over(keys)).to_series().to_numpy()
            weights += (1 - _EVEN_SHARE) / len(groupings) / runs.n_unique(keys) / sizes
        chances = chances_for(weights, min(cap, len(runs)))
        # The seed is fixed, so that the same files give the same sample.
        chosen = systematic_sample(chances, np.random.default_rng(0))
        return list(
            map(Choice, runs["trace_id"].gather(chosen), (chances[chosen] * len(runs) / total).tolist())
        )


def file_usage(store: Store, settings: Settings) -> list[JudgeUsage]:
    return judge_usage(store, settings, 0, END_OF_TIME) if settings.judges else []


def describe_usage(store: Store, settings: Settings) -> list[str]:
    """Return a few sentences for each judge: how many runs it scored, what went wrong, and the cost."""
    runs = read_totals(store)[0] if settings.judges else 0
    return [_describe(usage, runs) for usage in file_usage(store, settings)]


def _describe(usage: JudgeUsage, runs: int) -> str:
    text = f"The judge {usage.name} scored {usage.scored:,} of {runs:,} runs, in {usage.calls:,} calls"
    text += f" (runs_per_hour allows {usage.runs_per_hour:,})."
    if causes := usage.failures | usage.skipped:
        text += f" No score: {', '.join(f'{n:,} {cause}' for cause, n in causes.items())}."
    if usage.last_error:
        text += f" Last error: {usage.last_error}."
    if usage.cost_usd is not None:
        part = f" for {usage.priced_calls:,} of the calls" if usage.priced_calls < usage.calls else ""
        text += f" It cost ${usage.cost_usd:,.4f}{part}."
    elif usage.calls:
        text += " Its cost is not known."
    return text
