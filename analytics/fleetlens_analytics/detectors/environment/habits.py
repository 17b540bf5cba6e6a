"""Learns whose runs show their work, since only there does an empty run mean that none was done."""

from fleetlens_core.feed import Feed, Stream
from fleetlens_core.learned import learn
from fleetlens_core.rows.run import Run
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

SHOWS_WORK = "shows_work"

_FEWEST_RUNS = 10
_NEARLY_ALL = 0.95
_MEMORY = 1000  # runs of an agent, so that a change in its instrumentation is soon followed
_MOST_AGENTS = 10_000
_WORKED = "(llm_calls > 0 AND ifNull(output_tokens, 1) > 0) OR ifNull(tool_calls, 0) > 0"


def worked(run: Run) -> bool:
    return (run.llm_calls > 0 and run.output_tokens != 0) or bool(run.tool_calls)


class WorkLearner:
    """Counts good runs as soon as their root is in, so that it knows before a fleet's first runs close."""

    name = SHOWS_WORK
    interval = 15.0

    def __init__(self, settings: Settings, store: Store) -> None:
        self._store = store
        self._feed = Feed(store, Stream.RUNS, self.name)
        self._counts: dict[str, tuple[float, float]] = {}
        self._told: dict[str, bool] = {}

    def tick(self) -> bool:
        if manifests := self._feed.poll():
            self._count([manifest.batch_id for manifest in manifests])
        self._feed.commit()
        return self._feed.behind

    def _count(self, batch_ids: list[str]) -> None:
        if len(self._counts) > _MOST_AGENTS:
            self._counts, self._told = {}, {}
        news = {}
        for agent, new, new_shown in self._store.rows(
            f"SELECT agent, uniqExact(trace_id), uniqExactIf(trace_id, {_WORKED}) FROM summaries"
            " WHERE batch_id IN {ids:Array(String)} AND is_run AND outcome = 'ok' AND NOT failing_score"
            f" GROUP BY agent LIMIT {_MOST_AGENTS}",
            {"ids": batch_ids},
        ):
            runs, shown = self._counts.get(agent, (0, 0))
            kept = _MEMORY / max(runs, _MEMORY)
            runs, shown = self._counts[agent] = runs * kept + new, shown * kept + new_shown
            if runs >= _FEWEST_RUNS and (shows := shown >= _NEARLY_ALL * runs) != self._told.get(agent):
                news[agent] = shows
        learn(self._store, SHOWS_WORK, news)
        self._told |= news
