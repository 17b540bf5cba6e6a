"""Learns which agents nearly always use a tool or a retrieval. Only they can have `no_tool_used`.

Two mistakes must be avoided. A bad release must not be learned as normal, so one healthy release or a
healthy start is enough to learn the habit, and the habit is kept until the agent all but stops using tools.
And learning the habit must not look like a regression, so the agent's earlier runs get the symptom too.
"""

from collections import defaultdict
from collections.abc import Sequence

import msgspec

from fleetlens_analytics.baselines.learner import Learner
from fleetlens_analytics.statistics.intervals import wilson
from fleetlens_core.clock import DAY, HOUR, MINUTE
from fleetlens_core.model.dimensions import RELEASE_DIMENSIONS
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.note import Note
from fleetlens_core.model.run import Run
from fleetlens_core.model.symptom import LATER_TURN
from fleetlens_core.queries.learned import learn, learned_in_topic
from fleetlens_core.queries.notes import publish_notes
from fleetlens_core.queries.summaries.baselines import RecentRuns, count_traces
from fleetlens_core.queries.summaries.symptoms import ToolUse, tool_use, unmarked_runs_without_tools
from fleetlens_core.store import Store

TOOL_HABITS = "tool_habits"
NEEDS_TOOLS = "needs_tools"
"""The kind of note that tells a run of its agent's habit, if that was learned after the run."""

_MIN_RUNS = 20
_FIRST_RUNS = 50
_NEARLY_ALWAYS = 0.85
_SURELY_OVER, _Z99 = 0.75, 2.33  # so 20 of 20 runs are enough, or 45 of 50
# An older agent's runs cannot all be revised, so its symptom rate jumps by the share that used no tool.
# At this share, the jump is too small to be reported.
_ALWAYS = 0.98
_MAX_REVISED_RUNS = 10_000
_HARDLY_EVER = 0.2
_FORGET_AFTER = 7 * DAY
_MAX_AGENTS = 20_000
# The tracker reads a new habit up to 30 seconds late. The runs that it summarises until then need a note too.
_TRACKER_KNOWS_AFTER = MINUTE


class Habit(msgspec.Struct, frozen=True):
    first_seen: int
    """When the agent's first run arrived."""
    confirmed_at: int = 0
    """When the agent was last seen to have the habit, to the hour. 0 if it does not have it."""


def needs_tools(learned: Learned, run: Run) -> bool:
    """Each of an agent's entry points has its own habit, and so do the later turns of its conversations."""
    habit = learned.get(TOOL_HABITS, f"{run.agent}\n{run.name}\n{run.measures[LATER_TURN]:.0f}", Habit)
    return bool(habit and habit.confirmed_at)


class ToolHabits(Learner):
    name = "tool_habits"
    window = DAY

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._new_habits: dict[str, int] = {}  # when each was learned

    def learn(self, recent: RecentRuns) -> int:
        groups: dict[str, list[ToolUse]] = defaultdict(list)
        for group in tool_use(self.store, recent, RELEASE_DIMENSIONS, _MIN_RUNS, _FIRST_RUNS):
            groups[group.key].append(group)
        known = learned_in_topic(self.store, TOOL_HABITS, Habit, _MAX_AGENTS) if groups else {}
        changed, now = {}, self.store.clock.now()
        for key, (overall, *releases) in groups.items():
            old = known.get(key)
            new = _next_habit(old or Habit(overall.first_seen), overall, releases, now)
            if new.confirmed_at and not (old and old.confirmed_at):
                self._new_habits[key] = now
            if key in self._new_habits and overall.used < overall.runs:
                trace_ids = unmarked_runs_without_tools(self.store, recent, key, _MAX_REVISED_RUNS)
                publish_notes(self.store, [Note(trace_id=each, kind=NEEDS_TOOLS) for each in trace_ids])
            if new != old:
                changed[key] = new
        learn(self.store, TOOL_HABITS, changed)
        self._new_habits = {
            key: at for key, at in self._new_habits.items() if now - at < _TRACKER_KNOWS_AFTER
        }
        self.max_wait = _TRACKER_KNOWS_AFTER if self._new_habits else Learner.max_wait
        return count_traces(self.store, recent)


def _next_habit(habit: Habit, overall: ToolUse, releases: Sequence[ToolUse], now: int) -> Habit:
    share = overall.used / overall.runs
    if habit.confirmed_at:
        confirmed = share >= _HARDLY_EVER
    elif now - habit.first_seen < DAY and overall.runs - overall.used <= _MAX_REVISED_RUNS:
        confirmed = any(
            _nearly_always(each.used, each.runs) or _nearly_always(sum(each.first_used), len(each.first_used))
            for each in (overall, *releases)
        )
    else:
        confirmed = share >= _ALWAYS and overall.runs >= _FIRST_RUNS
    if confirmed:
        return Habit(habit.first_seen, now // HOUR * HOUR)
    return habit if now - habit.confirmed_at < _FORGET_AFTER else Habit(habit.first_seen)


def _nearly_always(used: int, runs: int) -> bool:
    return used >= _NEARLY_ALWAYS * runs and wilson(used / runs, runs, _Z99)[0] >= _SURELY_OVER
