"""A trace put together: what detectors read."""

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
    """It depends only on which spans have arrived, never on their order. Lists are in order of start."""

    run: Run
    steps: dict[str, Step]
    """Every span by id, as received."""
    calls: list[Step]
    """Model calls, successful and failed, each once, with what its duplicates knew merged in."""
    tools: list[Step]
    """Tool executions, each once. One recovered from messages has the id of the call that asked for it."""
    scopes: dict[str, str]
    """For each call and tool: the id of the nearest agent span above it, else of the nearest missing
    ancestor, else "". Their `agent` is filled in from the ancestors that have arrived."""
    orphans: set[str]
    costs: dict[str, float] = field(default_factory=dict)
    """US dollars by span id, for the calls that could be priced."""
    notes: list[Note] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    """As received, repeats and corrected ones included."""
    threads: "list[Thread] | None" = None
    """Where `runs.threads.threads` keeps its answer."""
