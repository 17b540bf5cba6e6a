"""Reports that are computed over many runs: cohorts, comparisons, budgets, context quality and coverage.

The responses for cohorts and comparisons are defined in `fleetlens_analytics.cohorts`, because the command
line prints them too.
"""

from datetime import datetime

from pydantic import Field

from fleetlens_analytics.cohorts.compare.gate import MARGIN
from fleetlens_analytics.cohorts.query import CohortSort
from fleetlens_analytics.coverage.ids_in_names import Attribute
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_api.models.base import DimensionValue, FindingKind, Model, Since, Text, Until


class CohortQuery(Model):
    metric: Text = "failure_rate"
    """For example `score:<name>`, `failure_rate`, `loop_rate`, `tokens`, `cost_usd` or `latency_seconds`."""
    by: list[Text] = Field(default=[], max_length=2)
    """The dimensions to group the runs by. Without any, the response has one item for all runs."""
    where: list[DimensionValue] = Field(default=[], max_length=8)
    """`DIMENSION=VALUE`. Only runs that match every condition are counted."""
    since: Since = None
    until: Until = None
    step: int | None = Field(default=None, ge=1, le=366 * 86_400)
    """The number of seconds between the points of each cohort's series. A series has at most 1,000 points."""
    sort: CohortSort = "runs"
    """Which cohorts come first, and so are within `limit`: those with the most `runs`, the largest `total`,
    or the `worst` mean. A mean from few sessions is discounted, so one bad run counts for little."""
    limit: int = Field(default=50, ge=1, le=1000)


class CompareQuery(Model):
    baseline: list[DimensionValue] = Field(min_length=1, max_length=8)
    """`DIMENSION=VALUE`. Repeat the parameter to select runs that match several conditions."""
    candidate: list[DimensionValue] = Field(min_length=1, max_length=8)
    """The runs to compare with the baseline, in the same format as `baseline`."""
    where: list[DimensionValue] = Field(default=[], max_length=8)
    """Conditions that apply to both the baseline and the candidate."""
    metric: list[Text] = Field(default=[], max_length=20)
    """The metrics that decide the verdict. The default is all scores and `failure_rate`, and also
    `symptom_rate` unless both sides have the same score."""
    margin: float = Field(default=MARGIN, ge=0.001, le=1)
    """To pass, the data must rule out an overall loss of this size. 0.1 means 10 percentage points of a score
    or a rate, or 10% more tokens, cost or latency."""
    since: Since = None
    until: Until = None


class Quantiles(Model):
    """Upper bounds. For example, the next run stays at or under `p90` with at least 90% probability."""

    runs: int
    """How many runs had a value for this measurement."""
    p50: float | None
    p90: float | None
    """Null if there are fewer than 9 runs."""
    p99: float | None
    """Null if there are fewer than 99 runs."""


class Chance(Model):
    share: float
    """The fraction of runs that had the problem."""
    low: float
    high: float
    """`low` and `high` are the ends of a 95% confidence interval for `share`."""


class Budget(Model):
    agent: str
    task_category: str | None
    """Null if the budget is computed from all categories. That happens if the request names no category, or
    if the category has fewer than 30 runs."""
    runs: int
    llm_calls: Quantiles
    tool_calls: Quantiles
    input_tokens: Quantiles
    output_tokens: Quantiles
    cost_usd: Quantiles
    environment_cost_usd: Quantiles
    duration_seconds: Quantiles
    loop: Chance | None
    """The probability that the run loops. Null if there are no runs."""
    exhaustion: Chance | None
    """The probability that the run exhausts its context window. Null if there are no runs."""


class ContextQualityQuery(Model):
    agent: Text | None = None
    model: Text | None = None
    since: Since = None
    until: Until = None


class ContextBand(Model):
    """The runs whose largest prompt used between `share_from` and `share_to` of the input limit."""

    share_from: float
    share_to: float
    """The last band also includes runs that exceeded a configured limit."""
    runs: int
    quality: float
    """The mean quality, from 0 to 1. Higher is better."""
    low: float
    high: float
    """`low` and `high` are the ends of a 95% confidence interval for `quality`."""


class ContextCurve(Model):
    agent: str
    model: str
    metric: str
    """`score:<name>`, or `success` for the fraction of runs that ended without failing."""
    runs: int
    falls_from: float | None
    """The fraction of the context window above which quality is significantly lower, if there is one."""
    bands: list[ContextBand]


class ContextQuality(Model):
    curves: list[ContextCurve]
    """The curves with the most runs come first."""
    truncated: bool
    """True if some curves were left out. Filter by agent or model to see them."""


class BlindSpot(Model):
    """Data that is missing from an agent's spans, and that some detectors need."""

    gap: Gap
    runs: int
    """How many of the agent's runs have this gap."""
    problem: str
    blinds: list[FindingKind]
    """The kinds of finding that may be missed in these runs."""
    fix: str
    models: list[str]
    """The most common models in these runs."""
    instrumentations: list[str]
    """The most common scope names of the spans that have the gap. Empty if they do not affect the fix."""
    example: str
    """The trace id of one of these runs."""


class Power(Model):
    """The smallest loss in one metric that the cohort scan would find for one agent."""

    metric: str
    """`score:<name>` or `symptom_rate`."""
    runs: int
    """How many of the agent's closed runs in the time range have a value for the metric."""
    runs_a_day: float | None
    """The average rate of those runs. Null until the agent has had 200 runs."""
    runs_per_session: float | None
    """How many of them a typical run's session has. Runs of one session are alike, so they count for less."""
    level: float | None
    """The metric's mean."""
    in_an_hour: float | None
    in_a_day: float | None
    """`in_an_hour` and `in_a_day` are the smallest fall in the score, or rise in the symptom rate, that would
    be found in that time. 0.1 means 10 percentage points in the affected runs. Null if none would be."""
    reason: str | None
    """Why `in_an_hour` or `in_a_day` is null."""
    fix: str | None
    """What would help, if a loss of 10 points would not be found in a day."""


class AgentCoverage(Model):
    agent: str
    """Agents whose names contain an id are listed together, under the pattern given in `ids_in_names`."""
    runs: int
    blind_spots: list[BlindSpot]
    """The most common come first."""
    power: list[Power]
    """One item for each of the agent's scores, and then one for `symptom_rate`."""


class IdInName(Model):
    """Names that should be the same in many runs, but that contain an id and so differ from run to run."""

    attribute: Attribute
    names: int
    """How many such names there are."""
    patterns: list[str]
    """The names with `<id>` in place of the part that varies. The most common come first."""
    example_name: str
    example: str
    """The id of a trace that has `example_name`."""
    problem: str
    fix: str


class ClockSkew(Model):
    """A service whose clock is wrong by a constant amount, or whose spans arrive with a constant delay."""

    service: str
    offset_seconds: float
    """The service's clock minus Fleetlens's clock, so a negative value means that the service is behind.
    If the service's hosts differ, this is the median."""
    runs: int
    """How many runs have spans from a wrong clock."""
    nodes: list[str]
    """Up to five nodes that those runs ran on, if the nodes are known."""
    last_seen: datetime
    example: str
    """The trace id of the latest of those runs."""
    problem: str
    fix: str


class UnusedMapping(Model):
    """A setting that names an attribute which the spans do not have."""

    setting: str
    """Such as `dimensions.tenant`."""
    attribute: str
    problem: str
    fix: str


class UnrecognisedService(Model):
    """A service that sends spans, of which none is in a run."""

    service: str
    traces: int
    example: str
    """The id of one of those traces."""
    problem: str
    fix: str


class Coverage(Model):
    items: list[AgentCoverage]
    """The 1,000 agents with the most runs, sorted by name."""
    power_assumptions: str
    """What the figures in each item's `power` assume."""
    ids_in_names: list[IdInName]
    """At most one item for each attribute. Empty if the request names an `agent`."""
    clock_skews: list[ClockSkew]
    """Up to 100 services. Those with the most runs come first."""
    unused_ceilings: list[str]
    """The names under the setting `ceilings` that are the agent of no run in the period. Check their
    spelling. A sub-agent's name is listed too, because a ceiling applies to a whole run."""
    unused_mappings: list[UnusedMapping]
    """Empty if the request names an `agent`."""
    unrecognised_services: list[UnrecognisedService]
    """Up to 100, with the most traces first. Empty if the request names an `agent`."""
