"""Learns which agents' spans show their work. Only for those agents does an empty run mean no work."""

from typing import NamedTuple

import polars as pl

from fleetlens_analytics.baselines.learner import Learner
from fleetlens_analytics.new_runs.reader import latest_revisions
from fleetlens_core.model.run import Run
from fleetlens_core.queries.learned import learn
from fleetlens_core.queries.summaries.baselines import RecentRuns
from fleetlens_core.store import Store

SHOWS_WORK = "shows_work"
"""The topic that says, by agent, whether nearly all of its successful runs show work."""
USES_TOOLS = "uses_tools"
"""The topic that gives the share of an agent's successful runs that call a tool, to one decimal place."""

_MIN_RUNS = 10
_NEARLY_ALL = 0.95
_RUNS_PER_AGENT = 1000  # few enough that a change in the agent's instrumentation is soon noticed
_MAX_RUNS = 100_000  # of all agents, about 15 MB


class _RunWork(NamedTuple):
    agent: str
    trace_hash: int
    succeeded: bool
    """The outcome is `ok` and no score fails."""
    llm_calls: int
    output_tokens: int | None
    tool_calls: int | None


def _with_root(rows: pl.DataFrame) -> pl.DataFrame:
    columns = "batch_id", "trace_id", "version", "last_seen", *_RunWork._fields
    rows = rows.with_columns(trace_hash=rows["trace_id"].hash())
    return rows.lazy().filter("is_run", "has_root").select(columns).collect()


def worked(run: Run | _RunWork) -> bool:
    """Return True if the run has a tool call, or a model call that was not empty. A total counts too."""
    return (run.llm_calls > 0 and run.output_tokens != 0) or bool(run.output_tokens or run.tool_calls)


class VisibleWork(Learner):
    """Counts a run as soon as its root arrives, so the result is ready before a fleet's first runs close.

    It holds each agent's latest successful runs by id, so that a new revision replaces the earlier one.
    """

    name = "visible_work"
    selection = staticmethod(_with_root)

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._runs: dict[str, dict[int, tuple[bool, bool]]] = {}
        """For each agent and run: whether it showed work, and whether it called a tool. Oldest first."""
        self._saved: dict[str, tuple[bool, float]] = {}

    def learn(self, recent: RecentRuns) -> int:
        runs = latest_revisions(recent.selected).sort("last_seen", "trace_id").select(_RunWork._fields)
        # Skip the runs that their agent's later ones would push out again.
        later_successes = pl.col("succeeded").cum_sum(reverse=True).over("agent")
        for run in runs.filter(later_successes <= 2 * _RUNS_PER_AGENT).iter_rows():
            self._remember(_RunWork._make(run))
        self._save(set(runs["agent"].unique()))
        self._forget_inactive_agents()
        return 0

    def _remember(self, run: _RunWork) -> None:
        runs = self._runs[run.agent] = self._runs.pop(run.agent, {})  # moves the agent to the end
        if run.succeeded:
            runs[run.trace_hash] = worked(run), bool(run.tool_calls)
        else:
            runs.pop(run.trace_hash, None)
        if len(runs) > _RUNS_PER_AGENT:
            del runs[next(iter(runs))]

    def _save(self, agents: set[str]) -> None:
        changed = {}
        for agent in agents:
            if len(runs := self._runs[agent].values()) >= _MIN_RUNS:
                with_work, with_tools = map(sum, zip(*runs, strict=True))
                result = with_work >= _NEARLY_ALL * len(runs), round(with_tools / len(runs), 1)
                if result != self._saved.get(agent):
                    changed[agent] = result
        learn(self.store, SHOWS_WORK, {agent: shows_work for agent, (shows_work, _) in changed.items()})
        learn(self.store, USES_TOOLS, {agent: share for agent, (_, share) in changed.items()})
        self._saved |= changed

    def _forget_inactive_agents(self) -> None:
        excess = sum(len(runs) + 1 for runs in self._runs.values()) - _MAX_RUNS
        for agent in list(self._runs):
            if excess <= 0:
                break
            excess -= len(self._runs.pop(agent)) + 1
            self._saved.pop(agent, None)
