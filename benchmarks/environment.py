"""Measures the false alarms, delay and accuracy of `environment_fault`: `python -m benchmarks.environment`.

The runs are simulated, so no data set is needed.
"""

import statistics

from fleetlens_analytics.detectors.environment.finder import FaultFinder
from fleetlens_core.model.blame import Suspect
from testkit.environment_traffic import Traffic

_FLEETS = 20
_HEALTHY_RUNS = 5000


def main() -> None:
    print("| Steady background | Runs | Findings |\n| --- | --- | --- |")
    for background in (0.01, 0.05, 0.15):
        false_alarms = 0
        for seed in range(_FLEETS):
            finder = FaultFinder()
            finder.observe(Traffic(1000 + seed, background).runs(_HEALTHY_RUNS))
            false_alarms += len(finder.changed_findings())
        print(f"| {background:.0%} | {_FLEETS * _HEALTHY_RUNS:,} | {false_alarms} |")
    print("\n| Fault | Fails | Found as one finding that names it | Median failed runs until then |")
    print("| --- | --- | --- | --- |")
    for cause in (Suspect("node", "n0"), Suspect("tool", "search"), Suspect("provider", "openai")):
        for share in (0.9, 0.2):
            delays = [delay for seed in range(_FLEETS) if (delay := _delay(2000 + seed, cause, share))]
            median = statistics.median(delays) if delays else "-"
            print(f"| {cause.kind} | {share:.0%} | {len(delays)}/{_FLEETS} | {median} |")


def _delay(seed: int, cause: Suspect, share: float) -> int | None:
    """Return the number of failed runs before the fault is found, or None if it is not found correctly."""
    traffic, finder = Traffic(seed), FaultFinder()
    healthy, faulty = traffic.runs(1000), traffic.runs(1500, {cause: share})
    finder.observe(healthy + faulty)
    found = finder.changed_findings()
    if [finding.cohort for finding in found] != [{cause.kind: cause.name}]:
        return None
    return sum(bool(trial.outcomes().get(cause)) for trial in faulty if trial.at <= found[0].detected_at)


if __name__ == "__main__":
    main()
