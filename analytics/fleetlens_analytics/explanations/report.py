"""An incident's explanation, as the API serves it.

Fields called `text`, and a prompt's `edits`, hold content from spans. All others hold only names and numbers.
"""

from datetime import datetime
from enum import StrEnum

from fleetlens_analytics.cohorts.selection import Answer


class Edit(Answer):
    removed: str
    added: str
    """Both have one sentence on each line. Either may be empty."""


class PromptDiff(Answer):
    sentences_removed: int
    sentences_added: int
    edits: list[Edit] | None
    """The first ten changes. Null if content is not stored."""
    more_edits: int


class Release(Answer):
    """A new value of a dimension such as `model`, `prompt_version` or `prompt_variant`."""

    summary: str
    agent: str
    dimension: str
    value: str
    previous: str | None
    """The agent's most common value before."""
    first_seen: datetime
    last_seen: datetime
    runs: int
    bad_runs: int
    """How many of the incident's bad runs have this value."""
    suspected: bool | None
    """False if it is no more common in the agent's bad runs than in all its runs since the onset. Null if the
    agent has no bad runs."""
    after_incident_opened: bool
    """True for a release that cannot be the cause, but may be the fix."""
    withdrawn: bool
    """True if the agent has since made enough runs without it to show that it is no longer used."""
    prompt_diff: PromptDiff | None
    """Set if the dimension is `prompt_variant`, and both variants are still known."""


class TraitKind(StrEnum):
    ERROR = "error"
    RESULT = "result"
    """A tool returns one fixed result, or a result that reads as an error or is empty."""
    SYMPTOM = "symptom"
    FINDING = "finding"
    MISSING_STEP = "missing_step"
    STEP = "step"
    """The run calls a tool, or has another named step."""
    REPEATED_STEP = "repeated_step"
    DIMENSION = "dimension"
    ATTRIBUTE = "attribute"


class Count(Answer):
    runs: int
    out_of: int
    """The runs that were examined for this trait."""


class Example(Answer):
    trace_id: str
    span_id: str | None


class Trait(Answer):
    """Something that is true of a run, such as an error from one tool."""

    summary: str
    kind: TraitKind
    name: str | None
    """The tool, step, symptom, kind of finding, dimension or attribute. Null if several tools share it."""
    value: str | None
    """An error's type, a dimension's value, or how a result reads."""
    text: str | None
    """An error message with `{…}` for the parts that vary, a tool's result, or an attribute's value."""
    share_of_loss: float | None
    """The share of the loss that goes away when the runs with this trait are left out, from 0 to 1. Null if
    nearly all the affected runs have the trait, so that it cannot be measured."""
    bad: Count
    healthy: Count
    """Healthy runs of the same agents, both in the incident and among those that it is compared with."""
    p_value: float
    """For the trait being as common in healthy runs, multiplied by the number of traits tried. It is not
    multiplied for a value that the incident names."""
    example: Example
    """A bad run with the trait. One whose spans are stored is preferred."""


class Cause(Trait):
    goes_with: list[Trait]
    """Traits of mostly the same runs, such as what happens after an error."""


class Shared(Answer):
    """What the bad runs share."""

    summary: str
    causes: list[Cause]
    """Ranked by how much of the loss each explains. Empty if nothing stands out."""
    also_changed: list[Trait]
    """Differences from the compared runs that the incident's healthy runs have as well."""
    traits_tried: int
    bad_runs_examined: int
    healthy_runs_examined: int


class Loss(Answer):
    """Counts over all runs, whether or not their spans were kept."""

    bad_means: str
    """What makes a run bad in this incident."""
    agents: list[str]
    where: dict[str, str]
    since: datetime
    until: datetime
    """The affected runs are those agents' runs with the values in `where` that started in this period."""
    runs: int
    bad_runs: int
    kept_bad_runs: int
    """How many of them the regression set has so far."""
    compared_runs: int
    """Other runs of the same agents: earlier ones, and those on another release."""
    expected_rate: float | None
    """The compared runs' share of bad runs, in the affected runs' mix of agents and task categories."""


class Member(Answer):
    name: str
    bad_runs: int


class Group(Answer):
    count: int | None
    """How many distinct ones have a bad run. Null if no bad run names one."""
    bad_runs_without: int
    """The bad runs that name none."""
    most_affected: list[Member]


class Affected(Answer):
    summary: str
    agents: Group
    tenants: Group
    users: Group
    sessions: Group


class FixState(StrEnum):
    NOT_SEEN = "not_seen"
    """No rollback or later release has been seen, and the incident has not ended."""
    TOO_EARLY = "too_early"
    WORKED = "worked"
    PARTLY_WORKED = "partly_worked"
    """The later release is back to normal, but the runs that do not have it yet are not."""
    NOT_WORKED = "not_worked"


class Fix(Answer):
    summary: str
    state: FixState
    since: datetime | None = None
    runs: int | None = None
    bad_runs: int | None = None
    expected_bad_runs: float | None = None
    """How many of `runs` would be bad at the rate of the runs that the incident is compared with."""


class Explanation(Answer):
    """A part is null if it cannot be known. `notes` then says why."""

    incident_id: str
    as_of: datetime
    summary: str
    """The main result, in a sentence or two."""
    releases: list[Release] | None = None
    """The releases around the onset, and later ones. Those with the most bad runs come first."""
    loss: Loss | None = None
    shared: Shared | None = None
    affected: Affected | None = None
    fix: Fix | None = None
    notes: list[str] = []
