"""Fits and cross-validates the chance of overflow: `python -m benchmarks.context_forecast`.

Real runs are replayed against smaller windows, and cut where they pass them. The exit status is 1 if the
forecast is not more precise than both baselines at each window of the first data set.
"""

import sys
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit

from fleetlens_analytics.baselines.overflow_history import Ending, OverflowHistory, PastRun
from fleetlens_analytics.detectors.context.chance import EVEN_AT_CALLS, LEAST_ROOM, STEEPNESS
from fleetlens_analytics.detectors.context.forecast import follow_thread
from fleetlens_analytics.runs.threads import Thread, threads
from fleetlens_core.model.learned import Learned
from fleetlens_core.settings import Settings
from testkit import datasets

Floats = NDArray[np.float64]

WINDOWS = {
    "context_miniswe": (20_000, 24_576, 32_768, 40_000),
    "tau2_retail": (8192, 9000, 10_240, 12_000),
    "context_aider": (40_000, 49_152, 65_536, 128_000),
}
FITTED_ON = ("context_miniswe", "tau2_retail")
"""Aider's runs have at most five calls, so they test the chance but cannot be warned of three calls ahead."""
FOLDS = 5
CALLS_AHEAD = 3
RECALLS = (0.7, 0.75, 0.8, 0.85, 0.9)


@dataclass(frozen=True)
class Replay:
    """A run's longest thread, cut off just before the first prompt that is larger than the window."""

    task: int
    overflows: bool
    sizes: list[int]
    warned_ahead: int
    """How many calls before the end the default settings warned, counting the one cut off. 0 if never."""
    # One entry for each forecast that has a chance:
    log_room: Floats
    log_discount: Floats
    ahead: Floats
    may_warn: NDArray[np.bool_]


Scores = list[tuple[float, float]]
"""For each run: a rule's highest score, and its highest score while a warning would still be in time."""


def replays(
    labelled: Sequence[tuple[Thread, datasets.Labelled]], window: int, *, learning: bool
) -> list[Replay]:
    """With `learning`, each run knows how the earlier runs ended, except those of its own task."""
    models = {call.model: {"context_window": window} for thread, _ in labelled for call in thread.calls}
    settings = Settings.model_validate({"models": models})
    found: list[Replay] = []
    past: list[tuple[int, PastRun]] = []
    for whole, run in labelled:
        sizes = [call.input_tokens or 0 for call in whole.measured]
        kept = next((n for n, size in enumerate(sizes) if size > window), len(sizes))
        if not kept:
            continue
        task, calls = zlib.crc32(run.labels["task_id"].encode()), whole.measured[:kept]
        overflows = kept < len(sizes) or bool(run.labels.get("context_overflow"))
        history = OverflowHistory().adding(each for other, each in past if learning and other != task)
        state = follow_thread(Thread(calls, whole.tools), [], history, settings, Learned())
        if state.was_at_risk:
            ending = Ending.FILLED if overflows else Ending.FINISHED
            past.append((task, PastRun(len(past), len(past), state.peak_share or 0, ending)))
        ahead = {
            step.span_id: kept - n
            for n, call in enumerate(calls)
            for step in (call, *whole.tools.get(call.span_id, ()))
        }
        points = {span: each for span, each in state.forecasts.items() if each.chance is not None}
        warning = state.warning or state.informational_warning
        found.append(
            Replay(
                task,
                overflows,
                sizes[:kept],
                warned_ahead=ahead[warning.step.span_id] if warning else 0,
                log_room=np.log([max(each.room, LEAST_ROOM) for each in points.values()]),
                log_discount=np.log([each.discount for each in points.values()]),
                ahead=np.array([ahead[span] for span in points], float),
                may_warn=np.array([not each.answered for each in points.values()], bool),
            )
        )
    return found


def fit(sets: Sequence[Sequence[Replay]]) -> tuple[float, float]:
    """Return `EVEN_AT_CALLS` and `STEEPNESS` by maximum likelihood. Each data set has the same weight."""
    data = [(np.concatenate([run.log_room for run in runs]), _outcomes(runs)) for runs in sets]

    def loss(line: Floats) -> float:
        return float(sum(np.logaddexp(0, (1 - 2 * y) * (line[0] - line[1] * x)).mean() for x, y in data))

    intercept, steepness = minimize(loss, np.zeros(2)).x
    return float(np.exp(intercept / steepness)), float(steepness)


def _outcomes(runs: Sequence[Replay]) -> Floats:
    return np.concatenate([np.full(len(run.log_room), float(run.overflows)) for run in runs])


def chances(run: Replay, constants: tuple[float, float]) -> Floats:
    even_at, steepness = constants
    return np.asarray(expit(steepness * (np.log(even_at) - run.log_room) + run.log_discount))


def forecast_scores(runs: Sequence[Replay], by_fold: Sequence[tuple[float, float]]) -> Scores:
    scored = [(chances(run, by_fold[run.task % FOLDS]) * run.may_warn, run.ahead) for run in runs]
    return [(each.max(initial=0), each[ahead >= CALLS_AHEAD].max(initial=0)) for each, ahead in scored]


def baseline_scores(runs: Sequence[Replay], rule: Callable[[list[int], int], float], window: int) -> Scores:
    scored = [[rule(run.sizes[: n + 1], window) for n in range(len(run.sizes))] for run in runs]
    return [(max(each), max(each[: 1 - CALLS_AHEAD], default=-np.inf)) for each in scored]


def fullness(sizes: list[int], window: int) -> float:
    return sizes[-1] / window


def slope(sizes: list[int], window: int) -> float:
    """Return the share of the remaining space that one call takes, at the slope of the last five."""
    recent = sizes[-6:]
    return (recent[-1] - recent[0]) / max(1, len(recent) - 1) / max(1, window - sizes[-1])


def precision_at(recall: float, runs: Sequence[Replay], scores: Scores) -> float:
    """Return the share of warned runs that overflow, at the highest threshold that gives this recall."""
    in_time = sorted(
        (early for run, (_, early) in zip(runs, scores, strict=True) if run.overflows), reverse=True
    )
    threshold = in_time[int(np.ceil(recall * len(in_time) - 1e-9)) - 1]
    return float(
        np.mean([run.overflows for run, (top, _) in zip(runs, scores, strict=True) if top >= threshold])
    )


def at_defaults(runs: Sequence[Replay]) -> str:
    recall = np.mean([run.warned_ahead >= CALLS_AHEAD for run in runs if run.overflows])
    return (
        f"recall {recall:.0%} at precision {np.mean([run.overflows for run in runs if run.warned_ahead]):.2f}"
    )


def calibration(runs: Sequence[Replay], by_fold: Sequence[tuple[float, float]]) -> str:
    said = np.concatenate([chances(run, by_fold[run.task % FOLDS]) for run in runs])
    came, bands = _outcomes(runs), (said * 5).astype(int)
    cells = (
        f"{said[bands == n].mean():.0%} -> {came[bands == n].mean():.0%} ({sum(bands == n)})"
        for n in np.unique(bands)
    )
    return f"{', '.join(cells)}; Brier {np.mean((said - came) ** 2):.3f}"


def _longest_threads(name: str) -> list[tuple[Thread, datasets.Labelled]]:
    settings = Settings()
    found = [
        (max(threads(datasets.view(run.trace, run.trace.steps, settings)), key=lambda t: len(t.calls)), run)
        for run in datasets.runs(name, settings, restore_lengths=True)
    ]
    return sorted(found, key=lambda pair: pair[0].calls[0].started_at)


def main() -> bool:
    data = {name: _longest_threads(name) for name in WINDOWS}
    cold = {name: {w: replays(data[name], w, learning=False) for w in WINDOWS[name]} for name in WINDOWS}
    pooled = {name: [run for runs in cold[name].values() for run in runs] for name in WINDOWS}
    print(f"in the code: {EVEN_AT_CALLS} calls, steepness {STEEPNESS}")
    for names in (FITTED_ON, *((name,) for name in FITTED_ON)):
        even_at, steepness = fit([pooled[name] for name in names])
        print(f"fitted on {' and '.join(names)}: {even_at:.1f} calls, steepness {steepness:.2f}")
    by_fold = [
        fit([[run for run in pooled[name] if run.task % FOLDS != fold] for name in FITTED_ON])
        for fold in range(FOLDS)
    ]
    wins = {}
    for name, windows in cold.items():
        print(f"\n{name}: precision at recalls of {RECALLS}, then the mean")
        warm = {window: replays(data[name], window, learning=True) for window in windows}
        for window, runs in windows.items():
            print(f"  window {window:,}: {sum(run.overflows for run in runs)} of {len(runs)} overflow")
            print(f"    defaults: {at_defaults(runs)}; with history, {at_defaults(warm[window])}")
            if name not in FITTED_ON:
                continue
            means = []
            for rule, scores in (
                ("forecast", forecast_scores(runs, by_fold)),
                ("slope", baseline_scores(runs, slope, window)),
                ("fullness", baseline_scores(runs, fullness, window)),
            ):
                precisions = [precision_at(recall, runs, scores) for recall in RECALLS]
                means.append(np.mean(precisions))
                print(f"    {rule:9} {' '.join(f'{each:.2f}' for each in precisions)}   {means[-1]:.3f}")
            wins[name, window] = means[0] > max(means[1:])
        print(f"  chance -> overflowed (forecasts): {calibration(pooled[name], by_fold)}")
        print(f"  with history: {calibration([run for runs in warm.values() for run in runs], by_fold)}")
    return all(won for (name, _), won in wins.items() if name == FITTED_ON[0])


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
