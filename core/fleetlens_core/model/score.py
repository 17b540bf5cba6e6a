"""Quality scores, as they were sent."""

from enum import StrEnum

from fleetlens_core.model import Row
from fleetlens_core.model.owners import Owners

JUDGE_CHANCE = "judge_chance:"
JUDGE_GRADER = "judge_grader:"
"""These prefixes and a judge's name make the keys in `Run.measures` of its score's `chance` and `grader`."""


class Source(StrEnum):
    """Who gave a score: the agent, a grader whose token has the `score` scope, a judge or a person.

    People choose which runs to score, so their scores are not a sample of anything. The tracker never reads
    them. So they are in no summary, and no rate, finding or incident depends on them.
    """

    AGENT = "agent"
    GRADER = "grader"
    JUDGE = "judge"
    PERSON = "person"


class Score(Row, kw_only=True):
    trace_id: str
    """Empty if the score identifies its model call only by `response_id`. The linker then finds the trace."""
    name: str
    span_id: str = ""
    response_id: str = ""
    value: float | None = None
    label: str = ""
    source: Source = Source.AGENT
    scored_at: int = 0
    """The sender's time, or the arrival time. A later score corrects an earlier one."""
    reason: str = ""
    """A judge's or a person's reason. The next two fields are only for a judge's score."""
    chance: float | None = None
    """The run's chance of being chosen for the judge."""
    grader: int = 0
    """The id of the judge's model and question: `JudgeSettings.grader`."""
    batch_id: str = ""
    within: Owners = {}
    """The limits of the API caller who sent it. It counts only for a run that is inside them."""
