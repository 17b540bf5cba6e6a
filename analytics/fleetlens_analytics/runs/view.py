"""The assembled run that detectors read."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from fleetlens_core.model.note import Note
from fleetlens_core.model.run import Run
from fleetlens_core.model.score import Score
from fleetlens_core.model.step import Step

if TYPE_CHECKING:
    from fleetlens_analytics.runs.threads import Thread


@dataclass(kw_only=True)
class RunView:
    """A view depends on which spans have arrived, but not on their order. Lists are in order of start."""

    run: Run
    steps: dict[str, Step]
    """Every span by id, as received."""
    calls: list[Step]
    """Successful and failed model calls. The spans that record the same call are merged into one.
    A span that covers a whole tool loop is here without its usage, which is not that of one prompt."""
    tools: list[Step]
    """Tool calls, each once. A tool call that only messages show has the span id of the requesting call."""
    scopes: dict[str, str]
    """For each model call and tool call: the id of the nearest agent span above it, or else of its missing
    ancestor, or else "". The step's own `thread` is added to that.

    The `agent` of those steps is filled in from the ancestors that have arrived."""
    orphans: set[str]
    billed: list[Step] = field(default_factory=list)
    """The steps whose tokens add up to the run's: successful calls, and totals that stand in for some."""
    costs: dict[str, float] = field(default_factory=dict)
    """US dollars by span id, for the calls and totals that could be priced. They add up to the run's cost."""
    least_costs: dict[str, float] = field(default_factory=dict)
    """Like `costs`, but where one is an upper bound, the least that it can be. Only this may page anyone."""
    notes: list[Note] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    """Every score as received, including repeats and scores that were later corrected."""
    threads: "list[Thread] | None" = None
    """The cached result of `threads.threads(view)`. Call that function, and do not read this field."""


def is_whole(run: Run) -> bool:
    """Return True if the run has its root span, and no span's parent is missing."""
    return run.has_root and not run.orphans
