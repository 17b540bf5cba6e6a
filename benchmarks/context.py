"""Compares context warnings with simple rules, on labelled runs: `python -m benchmarks.context`.

Each run is assessed after every span. The exit status is 1 if a target is missed.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import msgspec

from fleetlens_analytics.baselines.overflow_history import OVERFLOW_HISTORY, OverflowHistory, PastRun
from fleetlens_analytics.detectors.context import assess
from fleetlens_analytics.detectors.context.status import ContextStatus
from fleetlens_core.model.finding import Finding
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.step import Step, StepKind
from fleetlens_core.settings import Settings
from testkit import datasets
from testkit.datasets import Trace

WINDOW = 32_768
OTHER_WINDOWS = (20_000, 24_576, 40_000)
CALLS_AHEAD = 3
MIN_RECALL, MIN_PRECISION = 0.85, 0.65


@dataclass(frozen=True)
class CutRun:
    """A run, cut off just before the first call whose prompt is larger than the window."""

    trace: Trace
    overflows: bool

    @property
    def calls(self) -> list[Step]:
        return [step for step in self.trace.steps if step.kind is StepKind.LLM]


@dataclass(frozen=True)
class Result:
    overflows: int
    in_time: int
    late: int
    false: int

    @property
    def recall(self) -> float:
        return self.in_time / self.overflows

    @property
    def precision(self) -> float:
        """The share of warned runs that did overflow."""
        return (self.in_time + self.late) / max(1, self.in_time + self.late + self.false)

    def __str__(self) -> str:
        return (
            f"{self.in_time}/{self.overflows} ({self.recall:.0%}) warned {CALLS_AHEAD} calls ahead"
            f" at precision {self.precision:.2f}; {self.late} late, {self.false} false"
        )


def first_finding(
    trace: Trace, kind: Kind, settings: Settings, learned: Learned
) -> tuple[int, Finding] | None:
    """Return the end time of the span that first brings a finding of this kind, and that finding."""
    for step, view in datasets.prefixes(trace, settings, learned):
        for finding in assess(view, settings, learned).findings:
            if finding.kind is kind:
                return step.ended_at, finding
    return None


def cut(trace: Trace, window: int) -> CutRun:
    for index, step in enumerate(trace.steps):
        if step.kind is StepKind.LLM and (step.input_tokens or 0) > window:
            return CutRun(replace(trace, steps=trace.steps[:index]), True)
    return CutRun(trace, False)


def score(runs: Sequence[CutRun], warned_at: Callable[[CutRun], int | None]) -> Result:
    in_time = late = false = 0
    for run in runs:
        if (at := warned_at(run)) is None:
            continue
        # The call that overflows is cut off, and counts as one of those ahead.
        ahead = 1 + sum(call.ended_at > at for call in run.calls)
        false += not run.overflows
        in_time += run.overflows and ahead >= CALLS_AHEAD
        late += run.overflows and ahead < CALLS_AHEAD
    return Result(sum(run.overflows for run in runs), in_time, late, false)


def baseline(fires: Callable[[list[int]], bool]) -> Callable[[CutRun], int | None]:
    def warned_at(run: CutRun) -> int | None:
        calls = run.calls
        sizes = [call.input_tokens or 0 for call in calls]
        return next((call.ended_at for n, call in enumerate(calls, 1) if fires(sizes[:n])), None)

    return warned_at


def slope_reaches(sizes: list[int], window: int) -> bool:
    recent = sizes[-6:]
    return len(recent) > 1 and sizes[-1] + 5 * (recent[-1] - recent[0]) / (len(recent) - 1) > window


def forecast(runs: Sequence[CutRun], settings: Settings, *, learning: bool) -> Result:
    """With `learning`, each run is assessed with the history of the runs that finished before it began."""
    past_runs = _past_runs(runs, settings) if learning else []

    def warned_at(run: CutRun) -> int | None:
        began = min(step.started_at for step in run.trace.steps)
        earlier = [(agent, each) for agent, each in past_runs if each.ended_at < began]
        histories = {
            (OVERFLOW_HISTORY, a): OverflowHistory().adding(p for b, p in earlier if b == a)
            for a, _ in earlier
        }
        found = first_finding(run.trace, Kind.CONTEXT_RISK, settings, Learned(histories))
        return found[0] if found else None

    return score([run for run in runs if run.trace.steps], warned_at)


def _past_runs(runs: Sequence[CutRun], settings: Settings) -> list[tuple[str, PastRun]]:
    found = []
    for number, run in enumerate(runs):
        view = datasets.view(run.trace, run.trace.steps, settings)
        assessment = assess(view, settings, Learned())
        if view.calls and (ending := msgspec.convert(assessment.details["context"], ContextStatus).ending):
            share = assessment.measures["context_share"]
            found.append((view.run.agent, PastRun(number, view.run.ended_at, share, ending)))
    return found


def miniswe() -> bool:
    labelled = datasets.runs("context_miniswe", Settings())

    def at(window: int) -> tuple[list[CutRun], Settings]:
        models = {each.labels["model"]: {"context_window": window} for each in labelled}
        return [cut(each.trace, window) for each in labelled], Settings.model_validate({"models": models})

    runs, settings = at(WINDOW)
    cold, warm = forecast(runs, settings, learning=False), forecast(runs, settings, learning=True)
    restored = datasets.runs("context_miniswe", Settings(), restore_lengths=True)
    whole = forecast([cut(each.trace, WINDOW) for each in restored], settings, learning=False)
    print(f"context_miniswe, window {WINDOW} (must: {MIN_RECALL:.0%} at {MIN_PRECISION})")
    print(f"  nothing learned:            {cold}")
    print(f"  learning from earlier runs: {warm}")
    print(f"  results at true length:     {whole}")
    print(f"  baseline, 80% full:         {score(runs, baseline(lambda sizes: sizes[-1] >= 0.8 * WINDOW))}")
    print(f"  baseline, five-call slope:  {score(runs, baseline(lambda s: slope_reaches(s, WINDOW)))}")
    for window in OTHER_WINDOWS:
        runs, settings = at(window)
        slope = score(runs, baseline(lambda sizes, window=window: slope_reaches(sizes, window)))
        print(f"  window {window:,}:              {forecast(runs, settings, learning=False)}")
        print(f"    baseline, slope:          {slope}")
    return all(each.recall >= MIN_RECALL and each.precision >= MIN_PRECISION for each in (cold, warm, whole))


def aider() -> bool:
    settings = Settings()
    labelled = datasets.runs("context_aider", settings, restore_lengths=True)
    warned = [e for e in labelled if first_finding(e.trace, Kind.CONTEXT_RISK, settings, Learned())]
    overflows = sum(each.labels["context_overflow"] for each in labelled)
    caught = sum(each.labels["context_overflow"] for each in warned)
    print(f"context_aider, {len(labelled)} runs (must: every overflow)")
    print(f"  {caught}/{overflows} overflows warned of; {len(warned) - caught} other runs warned")
    return caught == overflows


def frameworks() -> bool:
    settings, wrong = Settings(), []
    total = exhausted = caught = foreseen = 0
    for scenario in datasets.scenarios(settings):
        seen = {
            kind: any(first_finding(trace, kind, settings, Learned()) for trace in scenario.traces)
            for kind in (Kind.CONTEXT_EXHAUSTED, Kind.CONTEXT_RISK)
        }
        truth, name = scenario.truth["context_exhausted"], f"{scenario.case}/{scenario.name}"
        total, exhausted = total + 1, exhausted + truth
        caught += truth and seen[Kind.CONTEXT_EXHAUSTED]
        foreseen += truth and seen[Kind.CONTEXT_RISK]
        if seen[Kind.CONTEXT_EXHAUSTED] != truth:
            wrong.append(f"{name}: context_exhausted should be {truth}")
        # The compaction runs reach 86% of the window, and nothing is known yet of their agents.
        if seen[Kind.CONTEXT_RISK] and not truth and scenario.name != "compaction":
            wrong.append(f"{name}: context_risk")
        wrong += [f"{name}: {mistake}" for mistake in _thread_mistakes(scenario, settings)]
    print(f"frameworks, {total} scenarios (must: no mistake)")
    print(f"  {caught}/{exhausted} overflows reported, {foreseen} warned of first; {len(wrong)} mistakes")
    for line in wrong:
        print(f"    {line}")
    return not wrong


def _thread_mistakes(scenario: datasets.Scenario, settings: Settings) -> list[str]:
    views = [datasets.view(trace, trace.steps, settings) for trace in scenario.traces]
    found = [assess(view, settings, Learned()) for view in views]
    mistakes = []
    compactions = sum(each.measures.get("compactions", 0) for each in found)
    if compactions != scenario.truth.get("compactions", 0):
        mistakes.append(f"{compactions:.0f} compactions")
    if scenario.name == "compaction" and any(not f.informational for each in found for f in each.findings):
        mistakes.append("still alerts after compacting")
    if "threads" in scenario.truth:
        series = [t["recent_prompts"] for each in found for t in each.details["context"]["threads"]]
        if sorted(series) != sorted(scenario.truth["threads"]):
            mistakes.append(f"threads {series}")
    return mistakes


if __name__ == "__main__":
    sys.exit(0 if all([frameworks(), aider(), miniswe()]) else 1)
