"""Simulated runs for testing and measuring the `environment_fault` detector."""

import random
from collections.abc import Mapping

from fleetlens_core.clock import EARLIEST_PLAUSIBLE, SECOND
from fleetlens_core.model.blame import Blame, BlockingError, EnvironmentRun

_TOOLS = ("search", "sandbox", "fetch")
_PROVIDERS = ("openai", "anthropic")


class Traffic:
    """One run every two seconds. Each uses one of four nodes, one of three tools and one of two providers."""

    def __init__(self, seed: int, background: float = 0.02, agents: int = 2) -> None:
        self.background = background
        self._rng, self._agents, self._count = random.Random(seed), agents, 0

    def runs(
        self, count: int, faults: Mapping[tuple[str, str], float] | None = None, *, scattered: bool = False
    ) -> list[EnvironmentRun]:
        """Return the next runs. `faults` gives the failure rate of each faulty node, tool or provider.

        With `scattered`, the background failures name no tool or provider.
        """
        return [self._run(faults or {}, scattered) for _ in range(count)]

    def _run(self, faults: Mapping[tuple[str, str], float], scattered: bool) -> EnvironmentRun:
        rng = self._rng
        self._count += 1
        node, tool, provider = f"n{rng.randrange(4)}", rng.choice(_TOOLS), rng.choice(_PROVIDERS)
        by_tool, by_provider = (
            BlockingError(error="timeout", tool=tool),
            BlockingError(error="server", provider=provider),
        )
        risks = (
            (faults.get(("provider", provider), 0), by_provider),
            (faults.get(("tool", tool), 0), by_tool),
            (faults.get(("node", node), 0), by_tool),
            (
                self.background,
                BlockingError(error="no_work") if scattered else rng.choice((by_tool, by_provider)),
            ),
        )
        blocked_by = next((blocked_by for risk, blocked_by in risks if rng.random() < risk), None)
        return EnvironmentRun(
            trace_id=f"{self._count:032x}",
            agent=f"a{rng.randrange(self._agents)}",
            node=node,
            at=EARLIEST_PLAUSIBLE + 2 * self._count * SECOND,
            blame=Blame(tools=[tool], providers=[provider], blocked_by=blocked_by),
        )
