"""Learns whose runs show their work, since only there does an empty run mean that none was done."""

from fleetlens_core.feed import Feed, Stream
from fleetlens_core.learned import learn
from fleetlens_core.rows.run import Run
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

SHOWS_WORK = "shows_work"
USES_TOOLS = "uses_tools"
"""The share of an agent's good runs that call a tool, to one decimal place."""

_FEWEST_RUNS = 10
_NEARLY_ALL = 0.95
_MEMORY = 1000  # runs of an agent, so that a change in its instrumentation is soon followed
_MOST_AGENTS = 10_000
_USED_TOOLS = "ifNull(tool_calls, 0) > 0"
_WORKED = f"(llm_calls > 0 AND ifNull(output_tokens, 1) > 0) OR {_USED_TOOLS}"


def worked(run: Run) -> bool:
    return (run.llm_calls > 0 and run.output_tokens != 0) or bool(run.tool_calls)


class WorkLearner:
    """Counts good runs as soon as their root is in, so that it knows before a fleet's first runs close."""

    name = SHOWS_WORK
    interval = 15.0

    def __init__(self, settings: Settings, store: Store) -> None:
        self._store = store
        self._feed = Feed(store, Stream.RUNS, self.name)
        self._counts: dict[str, tuple[float, float, float]] = {}
        self._told: dict[str, tuple[bool, float]] = {}

    def tick(self) -> bool:
        if manifests := self._feed.poll():
            self._count([manifest.batch_id for manifest in manifests])
        self._feed.commit()
        return self._feed.behind

    def _count(self, batch_ids: list[str]) -> None:
        if len(self._counts) > _MOST_AGENTS:
            self._counts, self._told = {}, {}
        news = {}
        for agent, new, new_shown, new_used in self._store.rows(
            f"SELECT agent, uniqExact(trace_id), uniqExactIf(trace_id, {_WORKED}),"
            f" uniqExactIf(trace_id, {_USED_TOOLS}) FROM summaries"
            " WHERE batch_id IN {ids:Array(String)} AND is_run AND outcome = 'ok' AND NOT failing_score"
            f" GROUP BY agent LIMIT {_MOST_AGENTS}",
            {"ids": batch_ids},
        ):
            runs, shown, used = self._counts.get(agent, (0, 0, 0))
            kept = _MEMORY / max(runs, _MEMORY)
            runs, shown, used = runs * kept + new, shown * kept + new_shown, used * kept + new_used
            self._counts[agent] = runs, shown, used
            habits = shown >= _NEARLY_ALL * runs, round(used / runs, 1)
            if runs >= _FEWEST_RUNS and habits != self._told.get(agent):
                news[agent] = habits
        learn(self._store, SHOWS_WORK, {agent: shows for agent, (shows, _) in news.items()})
        learn(self._store, USES_TOOLS, {agent: share for agent, (_, share) in news.items()})
        self._told |= news
