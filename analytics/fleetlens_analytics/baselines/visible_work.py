"""Learns whose runs show their work, since only there does an empty run mean that none was done."""

from fleetlens_core.model.run import Run
from fleetlens_core.queries.learned import learn
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import Feed, Stream

SHOWS_WORK = "shows_work"
USES_TOOLS = "uses_tools"
"""The share of an agent's good runs that call a tool, to one decimal place."""

_FEWEST_RUNS = 10
_NEARLY_ALL = 0.95
_MEMORY = 1000  # runs of an agent, so that a change in its instrumentation is soon followed
_MOST_RUNS = 100_000  # of all agents, about 15 MB
_USED_TOOLS = "ifNull(tool_calls, 0) > 0"
_WORKED = f"(llm_calls > 0 AND ifNull(output_tokens, 1) > 0) OR {_USED_TOOLS}"
_LATEST_REVISIONS = f"""
    SELECT agent, cityHash64(trace_id), outcome = 'ok' AND NOT failing_score, {_WORKED}, {_USED_TOOLS}
    FROM (
        SELECT trace_id, agent, outcome, failing_score, llm_calls, output_tokens, tool_calls, last_seen
        FROM summaries WHERE batch_id IN {{ids:Array(String)}} AND is_run AND has_root
        ORDER BY version DESC LIMIT 1 BY trace_id
    ) ORDER BY last_seen, trace_id
"""


def worked(run: Run) -> bool:
    return (run.llm_calls > 0 and run.output_tokens != 0) or bool(run.tool_calls)


class WorkLearner:
    """Counts good runs as soon as their root is in, so that it knows before a fleet's first runs close.

    It reads summaries and writes to `learned`. It holds each agent's latest good runs by id, so a revision
    replaces what was known about its run and is not counted as another.
    """

    name = SHOWS_WORK
    interval = 15.0

    def __init__(self, settings: Settings, store: Store) -> None:
        self._store = store
        self._feed = Feed(store, Stream.RUNS, self.name)
        self._runs: dict[str, dict[int, tuple[bool, bool]]] = {}
        """For each agent and run: whether it showed work, and whether it called a tool. Oldest first."""
        self._told: dict[str, tuple[bool, float]] = {}

    def tick(self) -> bool:
        if manifests := self._feed.poll():
            self._learn(self._read([manifest.batch_id for manifest in manifests]))
            self._forget_quiet_agents()
        self._feed.commit()
        return self._feed.behind

    def _read(self, batch_ids: list[str]) -> set[str]:
        """Record these batches' runs, and return their agents."""
        agents = set()
        for agent, run, good, shown, used in self._store.rows(_LATEST_REVISIONS, {"ids": batch_ids}):
            agents.add(agent)
            runs = self._runs[agent] = self._runs.pop(agent, {})
            if good:
                runs[run] = bool(shown), bool(used)
            else:
                runs.pop(run, None)
            if len(runs) > _MEMORY:
                del runs[next(iter(runs))]
        return agents

    def _learn(self, agents: set[str]) -> None:
        news = {}
        for agent in agents:
            if len(runs := self._runs[agent].values()) >= _FEWEST_RUNS:
                shown, used = map(sum, zip(*runs, strict=True))
                habits = shown >= _NEARLY_ALL * len(runs), round(used / len(runs), 1)
                if habits != self._told.get(agent):
                    news[agent] = habits
        learn(self._store, SHOWS_WORK, {agent: shows for agent, (shows, _) in news.items()})
        learn(self._store, USES_TOOLS, {agent: share for agent, (_, share) in news.items()})
        self._told |= news

    def _forget_quiet_agents(self) -> None:
        excess = sum(len(runs) + 1 for runs in self._runs.values()) - _MOST_RUNS
        for agent in list(self._runs):
            if excess <= 0:
                break
            excess -= len(self._runs.pop(agent)) + 1
            self._told.pop(agent, None)
