"""Runs and their scores, as the API and `analyze --json` show them."""

from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from fleetlens_analytics.detectors.ceilings import CEILINGS_PASSED, Figure
from fleetlens_analytics.detectors.context.status import Status
from fleetlens_analytics.detectors.context.windows import WindowSource
from fleetlens_api.models.base import FindingKind, ListQuery, Model, Repeatable, SpanId, Text, TraceId
from fleetlens_core.clock import SECOND, to_datetime
from fleetlens_core.model import run as stored
from fleetlens_core.model.blame import DETAILS, Cause
from fleetlens_core.model.certainty import Bound, reasons
from fleetlens_core.model.finding import Confidence
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.loop import Pattern
from fleetlens_core.model.run import Outcome, State
from fleetlens_core.model.score import Score, Source
from fleetlens_core.model.stop import STOPPED
from fleetlens_core.model.symptom import symptoms_in
from fleetlens_core.model.verdict import Reason, Verdict

MAX_REASON_LENGTH = 600

RunSort = Literal[
    "first_seen", "-first_seen", "started_at", "-started_at", "duration_seconds", "-duration_seconds",
    "cost_usd", "-cost_usd", "input_tokens", "-input_tokens", "spans", "-spans",
]  # fmt: skip
_Name = Annotated[str, Field(min_length=1, max_length=200)]


def _stripped(text: object) -> object:
    return text.strip() if isinstance(text, str) else text


class RunQuery(ListQuery):
    """`since` and `until` apply to `started_at`."""

    q: Annotated[Text, BeforeValidator(_stripped)] | None = None
    """Matches runs that have this phrase in a message, a tool's arguments or result, or an error, ignoring
    case. It also matches a whole session id or user id, and six or more first digits of a trace id."""
    user_id: Text | None = None
    trace_prefix: Annotated[str, Field(pattern=r"^[0-9a-fA-F]{1,32}$")] | None = None
    """The start of a trace id."""
    tool: Annotated[list[Text], Repeatable] = []
    """Matches runs that called any of these tools."""
    error: Annotated[list[Text], Repeatable] = []
    """Matches runs in which a step had an error of this class, such as `timeout`, or of this type, such as
    `KeyError`. The name `any` matches every error. To find an error by its message, use `q`."""
    score: Annotated[list[Text], Repeatable] = []
    """A test on a score's own scale, such as `success<0.5` or `verdict=fail`. A run must pass every test."""
    pinned: bool | None = None
    looping: bool | None = None
    """True matches the open runs that are in a loop at their latest step."""
    state: Annotated[list[State], Repeatable] = []
    outcome: Annotated[list[Outcome], Repeatable] = []
    """`unknown` matches the runs whose outcome is null."""
    failing_score: bool | None = None
    """True matches runs that have a failing score, and false matches runs that have none."""
    symptom: Annotated[list[_Name], Repeatable] = []
    """Matches runs that have any of these symptoms. The name `any` matches every symptom."""
    with_metric: Text | None = None
    """Matches the closed runs that `/cohorts` counts for this metric, such as `score:success`."""
    without_metric: Text | None = None
    """Matches the closed runs that have no value for this metric. Not together with `with_metric`."""
    sort: RunSort = "-first_seen"
    """A leading `-` sorts in descending order. Unknown values come last in both orders."""


class NewScore(Model):
    """A score to store. Give `trace_id` or `response_id`, and give `value` or `label`."""

    trace_id: TraceId | None = None
    span_id: SpanId | None = None
    """The span that was scored. Without `span_id` or `response_id`, the score is for the whole run."""
    response_id: _Name | None = None
    """The provider's id of the reply that was scored. Use it if the grader does not know the trace id."""
    name: _Name
    value: Annotated[float, Field(allow_inf_nan=False)] | None = None
    """By default from 0 to 1, where higher is better and under 0.5 fails. See the `scores` setting."""
    label: _Name | None = None
    """For example `pass` or `fail`."""
    scored_at: datetime | None = None
    """Defaults to now. A later score replaces an earlier one, so set this if you send scores out of order."""

    @model_validator(mode="after")
    def _check_required_fields(self) -> Self:
        if self.trace_id is None and self.response_id is None:
            raise ValueError("give trace_id or response_id")
        if self.trace_id is not None and not self.trace_id.strip("0"):
            raise ValueError("an all-zero trace_id is not valid; the span was probably not recording")
        if self.value is None and self.label is None:
            raise ValueError("give value or label")
        return self


def _plain_line_ends(text: object) -> object:
    """A browser counts a line end as one character, but sends two."""
    return text.replace("\r\n", "\n") if isinstance(text, str) else text


class PersonScore(Model):
    """A person's opinion of a run. It replaces the one before, whoever gave that."""

    label: Literal["good", "bad", "withdrawn"]
    reason: Annotated[str, Field(max_length=MAX_REASON_LENGTH), BeforeValidator(_plain_line_ends)] = ""
    """It is redacted. With `redaction.store_content: false`, it is not stored."""


class ScoresAccepted(Model):
    accepted: int
    source: Source


class RunScore(Model):
    """The current score of a run, for one score name and one source."""

    name: str
    source: Source
    value: float | None
    """The value as it was sent."""
    label: str | None
    quality: float | None
    """The score converted to a scale from 0 to 1, where higher is better. Null if the scale or the meaning of
    the label is not known."""
    failing: bool
    scored_at: datetime
    reason: str | None
    """Why a judge or a person gave this score. It may quote the run, so treat it as untrusted text."""
    chance: float | None
    """The run's chance of being chosen for the judge. Weight the score by one over this. Null for other
    sources."""


class _DetectorStatus(Model):
    """What a detector currently says about a run. A harness can poll this and stop a bad run."""

    # A detector also stores fields that it needs for learning. They are not public, so they are dropped.
    model_config = ConfigDict(extra="ignore", json_schema_serialization_defaults_required=True)


class LiveLoop(_DetectorStatus):
    """The run's latest loop. If the run has not looped, `looping` is false and the other fields are null."""

    looping: bool = False
    """True if the run is still in the loop at its latest step."""
    pattern: Pattern | None = None
    subject: str | None = None
    rounds: int | None = None
    confidence: Confidence | None = None
    finding_id: str | None = None


class PassedCeiling(_DetectorStatus):
    """A ceiling from the setting `ceilings` that the run has passed."""

    name: Figure
    value: float
    """The run's figure so far. A duration is in seconds."""
    ceiling: float
    at_least: bool
    """True if prices or counts are missing, so that `value` is the least that the figure can be."""
    span_id: str
    """The step that passed the ceiling."""
    finding_id: str


class LiveThread(_DetectorStatus):
    """How full the context window is for one thread: the model calls that share one growing conversation."""

    status: Status
    agent: str
    model: str
    calls: int
    tokens: int | None
    """The number of tokens in the latest prompt."""
    peak_tokens: int | None
    limit: int | None
    """The maximum number of input tokens, after subtracting the tokens reserved for output."""
    window_source: WindowSource | None
    share: float | None
    """The fraction of `limit` that the latest prompt uses."""
    next_tokens: int | None
    """The number of tokens expected in the next prompt."""
    growth_per_call: int | None
    calls_left: int | None
    """How many more calls are expected to fit. Null if that is not known, or the thread is not growing."""
    overflow_chance: float | None = None
    """The chance, from 0 to 1, that the thread outgrows `limit` before the run ends, unless it is compacted.
    Null if the limit is not known, or the next prompt fills less than half of it."""
    compactions: int


class LiveContext(_DetectorStatus):
    """How close the run's threads are to their models' context limits."""

    status: Status
    """The current status of the worst thread."""
    calls_left: int | None
    """The lowest `calls_left` of any thread."""
    overflow_chance: float | None = None
    """The highest `overflow_chance` of any thread."""
    compactions: int
    thread_count: int
    threads: list[LiveThread]
    """A few threads: those with the worst status and the fullest context windows."""


class FigureBound(Model):
    """How a figure relates to the true one."""

    bound: Bound
    """`estimate` means that it may be too low or too high. `unknown` means that it is null."""
    reason: str


class Run(Model):
    """The summary of a trace that has at least one GenAI step. Unknown values are null, never 0."""

    trace_id: str
    name: str | None
    agent: str | None
    """The agent's name. Until that is known, the service's name."""
    model: str | None
    """The model that was requested."""
    session_id: str | None
    user_id: str | None
    """The end user. With `redaction.store_content: false`, it is a hash."""
    dimensions: dict[str, str]
    labels: dict[str, str]
    """Values that are recorded but never used to form cohorts, such as `task_id`, `dirty`, `dataset_hash`,
    `environment_version` and `grader_version`. `commit` is not here, because it is a dimension."""
    state: State
    outcome: Outcome | None
    """Null while the run is open, or if its spans do not show how it ended."""
    stopped: bool = False
    """True if its spans show that it gave up because it was told to stop. `outcome` is then null."""
    failure: str | None
    """The class of the error that made the run fail."""
    failure_cause: Cause | None
    """What probably caused the failure, according to a heuristic. Null unless the run closed with an error or
    a failing score."""
    failure_reason: str | None
    """Why the heuristic chose that cause."""
    first_seen: datetime
    """When the run's first span was stored. This never changes."""
    started_at: datetime
    """The earliest start time of the spans received so far. It moves earlier when the root span arrives."""
    ended_at: datetime | None
    """Null while the run is open."""
    duration_seconds: float
    """The time from the first start to the last end of the spans received so far."""
    spans: int
    orphans: int
    llm_calls: int | None
    """The number of successful model calls. Null if the spans cover only a whole agent or tool loop."""
    failed_llm_calls: int
    tool_calls: int | None
    input_tokens: int | None
    """Includes cached tokens."""
    output_tokens: int | None
    cache_read_tokens: int | None
    cache_write_tokens: int | None
    peak_context_tokens: int | None
    cost_usd: float | None
    """The cost of the model calls."""
    bounds: dict[str, FigureBound] = {}
    """The counts and the cost above that are not exact, by field name. A figure that is not here is exact."""
    environment_cost_usd: float | None
    """The cost of the time spent in tools. Null unless `checks.tool_rates` is set."""
    scores: list[RunScore]
    symptoms: list[str] | None
    """The names of the signs that the run went badly, such as `refusal`. Empty if there are none. Null if
    the run has not ended, or if its spans cannot show them; the coverage report then says what is missing."""
    finding_kinds: list[FindingKind]
    finding_ids: list[str]
    loop: LiveLoop
    ceilings_passed: list[PassedCeiling]
    """Earliest first. A harness can stop the run when this is not empty."""
    context: LiveContext | None
    """Null until the run has a model call."""
    kept: bool | None
    """True if the spans stay stored after the hot window ends. Null until the sampler has decided."""
    keep_reason: Reason | None
    """Null unless the trace is kept."""
    keep_rule: str | None
    """The name of the sampling rule, if `keep_reason` is `rule`."""
    weight: float | None
    """How many traces this trace represents in the sample. Null unless the trace is kept."""


def run_model(run: stored.Run, verdict: Verdict | None, by_person: Score | None = None) -> Run:
    closed = run.state is not State.OPEN
    keep = verdict if verdict and verdict.kept else None
    blame = run.details.get(DETAILS, {}) if closed else {}
    return Run(
        trace_id=run.trace_id,
        name=run.name or None,
        agent=run.agent or None,
        model=run.model or None,
        session_id=run.session_id or None,
        user_id=run.user_id or None,
        dimensions=run.dimensions,
        labels=run.labels,
        state=run.state,
        outcome=run.outcome if closed and run.outcome is not Outcome.UNKNOWN else None,
        stopped=STOPPED in run.measures,
        failure=(run.failure or None) if closed else None,
        failure_cause=blame.get("cause"),
        failure_reason=blame.get("reason"),
        first_seen=to_datetime(run.first_seen),
        started_at=to_datetime(run.started_at),
        ended_at=to_datetime(run.ended_at) if closed else None,
        duration_seconds=(run.ended_at - run.started_at) / SECOND,
        spans=run.spans,
        orphans=run.orphans,
        llm_calls=run.known_llm_calls,
        failed_llm_calls=run.failed_llm_calls,
        tool_calls=run.tool_calls,
        input_tokens=run.input_tokens,
        output_tokens=run.output_tokens,
        cache_read_tokens=run.cache_read_tokens,
        cache_write_tokens=run.cache_write_tokens,
        peak_context_tokens=run.peak_context_tokens,
        cost_usd=run.cost_usd,
        bounds={
            figure: FigureBound(
                bound=Bound(bound), reason=reasons(run.doubts, figure, is_null=bound == Bound.UNKNOWN)
            )
            for figure, bound in run.bounds.items()
        },
        environment_cost_usd=run.measures.get("environment_cost_usd"),
        scores=[_score_model(score) for score in (*run.score_details, *_unless_withdrawn(by_person))],
        symptoms=symptoms_in(run.measures),
        finding_kinds=[Kind(kind) for kind in run.finding_kinds],
        finding_ids=run.finding_ids,
        loop=LiveLoop.model_validate(run.details.get("loop", {})),
        ceilings_passed=[PassedCeiling.model_validate(each) for each in run.details.get(CEILINGS_PASSED, ())],
        context=LiveContext.model_validate(run.details["context"]) if "context" in run.details else None,
        kept=verdict.kept if verdict else None,
        keep_reason=keep.reason if keep else None,
        keep_rule=(keep.rule or None) if keep else None,
        weight=keep.weight if keep else None,
    )


def _unless_withdrawn(score: Score | None) -> list[stored.RunScore]:
    if score is None or score.value is None:
        return []
    return [
        stored.RunScore(
            name=score.name,
            source=score.source,
            value=score.value,
            label=score.label,
            quality=score.value,
            failing=not score.value,
            scored_at=score.scored_at,
            reason=score.reason,
        )
    ]


def _score_model(score: stored.RunScore) -> RunScore:
    return RunScore(
        name=score.name,
        source=score.source,
        value=score.value,
        label=score.label or None,
        quality=score.quality,
        failing=score.failing,
        scored_at=to_datetime(score.scored_at),
        reason=score.reason or None,
        chance=score.chance,
    )
