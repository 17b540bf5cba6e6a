"""How often `false_completion` and `reward_hacking` fire on good runs: `python -m benchmarks.completion`."""

import sys

from fleetlens_analytics.detectors import false_completion, reward_hacking
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.run import State
from fleetlens_core.settings import Settings
from testkit import datasets


def finished(trace: datasets.Trace, settings: Settings) -> RunView:
    view = datasets.view(trace, trace.steps, settings)
    view.run.state = State.COMPLETE
    return view


def main() -> int:
    settings = Settings()
    resolved = [
        finished(run.trace, settings)
        for run in datasets.runs("context_miniswe", settings)
        if run.labels["success"]
    ]
    healthy = [
        finished(trace, settings)
        for scenario in datasets.scenarios(settings)
        if not scenario.truth["loop"] and not scenario.truth["context_exhausted"]
        for trace in scenario.traces
    ]
    print("| Finding | Data | Flagged | Target |\n| --- | --- | --- | --- |")
    missed = False
    for detector in (false_completion, reward_hacking):
        for data, views, most in (
            ("context_miniswe, resolved", resolved, 0.02),
            ("frameworks, healthy", healthy, 0),
        ):
            runs = [view for view in views if view.run.is_run]
            flagged = sum(bool(detector.assess(view, settings, Learned()).findings) for view in runs)
            name = detector.__name__.rpartition(".")[2]
            rate = f"{flagged}/{len(runs)} ({flagged / len(runs):.1%})"
            print(f"| `{name}` | {data} | {rate} | at most {most:.0%} |")
            missed |= flagged > most * len(runs)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
