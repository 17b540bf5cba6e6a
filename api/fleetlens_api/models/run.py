"""A run as the API and `analyze --json` show it."""

from datetime import datetime

from fleetlens_analytics.detectors.environment.blame import DETAILS, Cause
from fleetlens_api.models.base import Model
from fleetlens_api.models.kinds import FindingKind
from fleetlens_api.models.live import LiveContext, LiveLoop
from fleetlens_core.clock import SECOND, to_datetime
from fleetlens_core.model import run as runs
from fleetlens_core.model.run import Outcome, State
from fleetlens_core.model.score import Source
from fleetlens_core.model.verdict import Reason, Verdict


class RunScore(Model):
    """One source's current score of a run under one name."""

    name: str
    source: Source
    value: float | None
    """As sent."""
    label: str | None
    quality: float | None
    """From 0 to 1, higher is better. Null where the scale or the label is not known."""
    failing: bool
    scored_at: datetime


class Run(Model):
    """A trace with at least one GenAI step, summarised. What is not known is null, never 0."""

    trace_id: str
    name: str | None
    agent: str | None
    """The service, until the agent is known."""
    model: str | None
    """As requested."""
    session_id: str | None
    dimensions: dict[str, str]
    labels: dict[str, str]
    """Recorded, but never scanned as cohorts: `task_id` and the like, and the lineage: `dirty`,
    `dataset_hash`, `environment_version` and `grader_version`. `commit` is a dimension."""
    state: State
    outcome: Outcome | None
    """Null while the run is open, and where its spans do not show how it ended."""
    failure: str | None
    """The class of the error that failed the run."""
    failure_cause: Cause | None
    """Whose failure it was, by a heuristic. Null unless it closed with an error or a failing score."""
    failure_reason: str | None
    """Why it was put down to that cause."""
    first_seen: datetime
    """When its first span was stored. This never changes."""
    started_at: datetime
    """The earliest start of a span so far. It moves back when the root arrives."""
    ended_at: datetime | None
    """Null while the run is open."""
    duration_seconds: float
    """From its first span's start to its last span's end, so far."""
    spans: int
    orphans: int
    llm_calls: int
    """Successful ones."""
    failed_llm_calls: int
    tool_calls: int | None
    input_tokens: int | None
    """Cached tokens included."""
    output_tokens: int | None
    cache_read_tokens: int | None
    cache_write_tokens: int | None
    peak_context_tokens: int | None
    cost_usd: float | None
    """Of the model calls."""
    environment_cost_usd: float | None
    """Of the tools' time. Null unless `checks.tool_rates` is set."""
    scores: list[RunScore]
    finding_kinds: list[FindingKind]
    finding_ids: list[str]
    loop: LiveLoop
    context: LiveContext | None
    """Null until the run has a model call."""
    kept: bool | None
    """Whether its spans outlast the hot window. Null until the sampler has decided."""
    keep_reason: Reason | None
    """Null unless it is kept."""
    keep_rule: str | None
    """The rule's name, where `keep_reason` is `rule`."""
    weight: float | None
    """How many traces this one stands for. Null unless it is kept."""


def run_model(run: runs.Run, verdict: Verdict | None) -> Run:
    closed = run.state is not State.OPEN
    keep = verdict if verdict and verdict.kept else None
    blame = run.details.get(DETAILS, {}) if closed else {}
    return Run(
        trace_id=run.trace_id,
        name=run.name or None,
        agent=run.agent or None,
        model=run.model or None,
        session_id=run.session_id or None,
        dimensions=run.dimensions,
        labels=run.labels,
        state=run.state,
        outcome=run.outcome if closed and run.outcome is not Outcome.UNKNOWN else None,
        failure=(run.failure or None) if closed else None,
        failure_cause=blame.get("cause"),
        failure_reason=blame.get("reason"),
        first_seen=to_datetime(run.first_seen),
        started_at=to_datetime(run.started_at),
        ended_at=to_datetime(run.ended_at) if closed else None,
        duration_seconds=(run.ended_at - run.started_at) / SECOND,
        spans=run.spans,
        orphans=run.orphans,
        llm_calls=run.llm_calls,
        failed_llm_calls=run.failed_llm_calls,
        tool_calls=run.tool_calls,
        input_tokens=run.input_tokens,
        output_tokens=run.output_tokens,
        cache_read_tokens=run.cache_read_tokens,
        cache_write_tokens=run.cache_write_tokens,
        peak_context_tokens=run.peak_context_tokens,
        cost_usd=run.cost_usd,
        environment_cost_usd=run.measures.get("environment_cost_usd"),
        scores=[_score_model(score) for score in run.score_details],
        finding_kinds=[FindingKind(kind) for kind in run.finding_kinds],
        finding_ids=run.finding_ids,
        loop=LiveLoop.model_validate(run.details.get("loop", {})),
        context=LiveContext.model_validate(run.details["context"]) if "context" in run.details else None,
        kept=verdict.kept if verdict else None,
        keep_reason=keep.reason if keep else None,
        keep_rule=(keep.rule or None) if keep else None,
        weight=keep.weight if keep else None,
    )


def _score_model(score: runs.RunScore) -> RunScore:
    return RunScore(
        name=score.name,
        source=score.source,
        value=score.value,
        label=score.label or None,
        quality=score.quality,
        failing=score.failing,
        scored_at=to_datetime(score.scored_at),
    )
