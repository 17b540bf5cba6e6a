"""Learn what is usual for each agent."""

from collections.abc import Collection

from fleetlens_core.clock import HOUR, MINUTE, SECOND
from fleetlens_core.feed import Feed, Stream
from fleetlens_core.learned import learn
from fleetlens_core.rows.norm import NORMS, Norm, Quantiles
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

_FIGURES = {
    "llm_calls": "llm_calls",
    "tool_calls": "tool_calls",
    "tokens": "input_tokens + ifNull(output_tokens, 0)",
    "cost_usd": "cost_usd",
    "seconds": "(ended_at - started_at) / 1e9",
}
_FEWEST_RUNS = 30
_HOURS = 24
_MOST_AGENTS = 10_000
_MOST_UNSETTLED = 5000  # services, which must fit in one bound parameter
_SHORTEST_WAIT = 15 * MINUTE
_WAIT_PER_RUN = SECOND // 100
_SLOW = {"max_execution_time": 600}
# Short runs finish first, so while many are open the finished ones make every long run look unusual.
# This goes by service, because an open run may not know its agent.
_MOST_OPEN = 0.2


class NormLearner:
    """Learns again once the runs have grown by a tenth, so a new fleet has norms within seconds.

    It also does so after a wait that grows with the runs to be read, which keeps its cost level. In the
    meantime, an agent that has no norm gets one from the latest runs.
    """

    name = "norms"
    interval = 10.0

    def __init__(self, settings: Settings, store: Store) -> None:
        self._store = store
        self._feed = Feed(store, Stream.RUNS, self.name)
        self._read = self._since = self._learned_at = self._looked_at = 0
        self._agents: set[str] = set()

    def tick(self) -> bool:
        self._since += sum(manifest.rows for manifest in self._feed.poll(most_rows=10**9))
        self._feed.commit()
        now = self._store.clock.now()
        waited = self._since and now - self._looked_at > _SHORTEST_WAIT
        if self._since > self._read / 10 or (waited and now - self._learned_at > self._read * _WAIT_PER_RUN):
            read, norms = self._measure(now // HOUR - _HOURS, known=())
            learn(self._store, NORMS, norms)
            self._read, self._agents = read, set(norms)
            self._since, self._learned_at, self._looked_at = 0, now, now
        elif waited:
            _, norms = self._measure(now // HOUR - 1, known=self._agents)
            learn(self._store, NORMS, norms)
            self._looked_at = now
        return self._feed.behind

    def _measure(self, hour: int, known: Collection[str]) -> tuple[int, dict[str, Norm]]:
        """How many runs have arrived since `hour`, and the norms that they give for the other agents."""
        [(read, finished, unsettled)] = self._store.rows(
            "SELECT sum(runs), sumIf(complete, settled), groupArrayIf(cityHash64(service), NOT settled)"
            " FROM (SELECT service, count() AS runs, countIf(state = 'complete') AS complete,"
            f" avg(state = 'open') <= {_MOST_OPEN} AS settled"
            " FROM runs WHERE hour >= {hour:UInt32} GROUP BY service)",
            {"hour": hour},
            _SLOW,
        )
        if finished < _FEWEST_RUNS or len(unsettled) > _MOST_UNSETTLED:
            return read, {}
        figures = ", ".join(
            f"if(count({each}) >= {_FEWEST_RUNS}, quantilesDeterministic(0.5, 0.9, 0.99)"
            f"(toFloat64({each}), cityHash64(trace_id)), [])"
            for each in _FIGURES.values()
        )
        rows = self._store.rows(
            f"SELECT agent, count() AS finished, {figures} FROM runs"
            " WHERE hour >= {hour:UInt32} AND state = 'complete' AND NOT has(finding_kinds, 'loop')"
            " AND cityHash64(service) NOT IN {unsettled:Array(UInt64)}"
            f" GROUP BY agent HAVING finished >= {_FEWEST_RUNS} ORDER BY finished DESC LIMIT {_MOST_AGENTS}",
            {"hour": hour, "unsettled": unsettled},
            _SLOW,
        )
        return read, {
            agent: Norm(runs=runs, **{name: _quantiles(q) for name, q in zip(_FIGURES, rest, strict=True)})
            for agent, runs, *rest in rows
            if agent not in known
        }


def _quantiles(values: list[float]) -> Quantiles | None:
    return Quantiles(p50=values[0], p90=values[1], p99=values[2]) if values else None
