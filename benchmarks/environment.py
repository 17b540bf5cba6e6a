"""False alarms, delay and attribution of `environment_fault`: `python -m benchmarks.environment`."""

import random
import statistics
from collections.abc import Mapping

from fleetlens_analytics.detectors.environment.blame import Blame, Blow
from fleetlens_analytics.detectors.environment.trials import Suspect, Trial
from fleetlens_analytics.detectors.environment.watch import Watch
from fleetlens_core.clock import EARLIEST_PLAUSIBLE, SECOND

_TOOLS = ("search", "sandbox", "fetch")
_PROVIDERS = ("openai", "anthropic")
_FLEETS = 20
_HEALTHY_RUNS = 5000


class Traffic:
    """A run every two seconds, on one of four nodes, with one of three tools and one of two providers."""

    def __init__(self, seed: int, background: float = 0.02, agents: int = 2) -> None:
        self.background = background
        self._rng, self._agents, self._count = random.Random(seed), agents, 0

    def runs(
        self, count: int, faults: Mapping[tuple[str, str], float] | None = None, *, scattered: bool = False
    ) -> list[Trial]:
        """`faults` gives the share of its runs that each node, tool or provider fails."""
        return [self._run(faults or {}, scattered) for _ in range(count)]

    def _run(self, faults: Mapping[tuple[str, str], float], scattered: bool) -> Trial:
        rng = self._rng
        self._count += 1
        node, tool, provider = f"n{rng.randrange(4)}", rng.choice(_TOOLS), rng.choice(_PROVIDERS)
        by_tool, by_provider = Blow(error="timeout", tool=tool), Blow(error="server", provider=provider)
        risks = (
            (faults.get(("provider", provider), 0), by_provider),
            (faults.get(("tool", tool), 0), by_tool),
            (faults.get(("node", node), 0), by_tool),
            (self.background, Blow(error="no_work") if scattered else rng.choice((by_tool, by_provider))),
        )
        blow = next((blow for risk, blow in risks if rng.random() < risk), None)
        return Trial(
            trace_id=f"{self._count:032x}",
            agent=f"a{rng.randrange(self._agents)}",
            node=node,
            at=EARLIEST_PLAUSIBLE + 2 * self._count * SECOND,
            blame=Blame(tools=[tool], providers=[provider], blow=blow),
        )


def main() -> None:
    print("| Steady background | Runs | Findings |\n| --- | --- | --- |")
    for background in (0.01, 0.05, 0.15):
        false = 0
        for seed in range(_FLEETS):
            watch = Watch()
            watch.observe(Traffic(1000 + seed, background).runs(_HEALTHY_RUNS))
            false += len(watch.news())
        print(f"| {background:.0%} | {_FLEETS * _HEALTHY_RUNS:,} | {false} |")
    print("\n| Fault | Fails | Found as one finding that names it | Median failed runs until then |")
    print("| --- | --- | --- | --- |")
    for cause in (Suspect("node", "n0"), Suspect("tool", "search"), Suspect("provider", "openai")):
        for share in (0.9, 0.2):
            delays = [delay for seed in range(_FLEETS) if (delay := _delay(2000 + seed, cause, share))]
            median = statistics.median(delays) if delays else "-"
            print(f"| {cause.kind} | {share:.0%} | {len(delays)}/{_FLEETS} | {median} |")


def _delay(seed: int, cause: Suspect, share: float) -> int | None:
    traffic, watch = Traffic(seed), Watch()
    healthy, faulty = traffic.runs(1000), traffic.runs(1500, {cause: share})
    watch.observe(healthy + faulty)
    found = watch.news()
    if [finding.cohort for finding in found] != [{cause.kind: cause.name}]:
        return None
    return sum(bool(trial.outcomes().get(cause)) for trial in faulty if trial.at <= found[0].detected_at)


if __name__ == "__main__":
    main()
