"""Learn what is usual for each agent."""

from fleetlens_core.clock import HOUR, MINUTE, SECOND
from fleetlens_core.model.norm import NORMS, Norm, Quantiles
from fleetlens_core.queries.learned import learn
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import Feed, Stream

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
_MOST_SERVICES = 5000  # they must fit in one bound parameter
_SHORTEST_WAIT, _LONGEST_WAIT = 15 * MINUTE, HOUR
_WAIT_PER_RUN = SECOND // 100  # thousands of times as long as reading it takes
_SLOW = {"max_execution_time": 600}
# Short runs finish first, so while many are open the finished ones make every long run look unusual.
# This goes by service, because an open run may not know its agent.
_MOST_OPEN = 0.2


class NormLearner:
    """Learns again once the runs have grown by a tenth, so a new fleet has norms within seconds.

    It also does so after a wait, which is longer the more runs there are to read.
    """

    name = "norms"
    interval = 10.0

    def __init__(self, settings: Settings, store: Store) -> None:
        self._store = store
        self._feed = Feed(store, Stream.RUNS, self.name)
        self._read = self._since = self._learned_at = 0

    def tick(self) -> bool:
        self._since += sum(manifest.rows for manifest in self._feed.poll(most_rows=10**9))
        self._feed.commit()
        now = self._store.clock.now()
        wait = min(max(self._read * _WAIT_PER_RUN, _SHORTEST_WAIT), _LONGEST_WAIT)
        if self._since > self._read / 10 or (self._since and now - self._learned_at > wait):
            read, norms = self._measure(now // HOUR - _HOURS)
            learn(self._store, NORMS, norms)
            self._read, self._since, self._learned_at = read, 0, now
        return self._feed.behind

    def _measure(self, hour: int) -> tuple[int, dict[str, Norm]]:
        """How many runs have arrived since `hour`, and the norms that they give."""
        [(read, settled)] = self._store.rows(
            f"SELECT sum(runs), groupArrayIf({_MOST_SERVICES})(cityHash64(service), settled)"
            f" FROM (SELECT service, count() AS runs, avg(state = 'open') <= {_MOST_OPEN} AS settled"
            " FROM runs WHERE hour >= {hour:UInt32} GROUP BY service ORDER BY runs DESC)",
            {"hour": hour},
            _SLOW,
        )
        if read < _FEWEST_RUNS or not settled:
            return read, {}
        figures = ", ".join(
            f"if(count({each}) >= {_FEWEST_RUNS}, quantilesDeterministic(0.5, 0.9, 0.99)"
            f"(toFloat64({each}), cityHash64(trace_id)), [])"
            for each in _FIGURES.values()
        )
        rows = self._store.rows(
            f"SELECT agent, count() AS finished, {figures} FROM runs"
            " WHERE hour >= {hour:UInt32} AND state = 'complete' AND NOT has(finding_kinds, 'loop')"
            " AND cityHash64(service) IN {settled:Array(UInt64)}"
            f" GROUP BY agent HAVING finished >= {_FEWEST_RUNS} ORDER BY finished DESC LIMIT {_MOST_AGENTS}",
            {"hour": hour, "settled": settled},
            _SLOW,
        )
        return read, {
            agent: Norm(runs=runs, **{name: _quantiles(q) for name, q in zip(_FIGURES, rest, strict=True)})
            for agent, runs, *rest in rows
        }


def _quantiles(values: list[float]) -> Quantiles | None:
    return Quantiles(p50=values[0], p90=values[1], p99=values[2]) if values else None
