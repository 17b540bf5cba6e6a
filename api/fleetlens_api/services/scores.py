"""Checks and stores the scores that are sent through the API."""

from collections.abc import Callable, Collection, Sequence

from fleetlens_analytics.runs.scores import apply_scores
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.models.runs import NewScore, ScoresAccepted
from fleetlens_api.services.parameters import to_nanoseconds
from fleetlens_core.clock import plausible
from fleetlens_core.model.run import Run
from fleetlens_core.model.score import Score, Source
from fleetlens_core.queries.scores import publish_scores
from fleetlens_core.settings import Settings
from fleetlens_core.settings.access import Scope
from fleetlens_core.settings.attributes import ScoreSettings
from fleetlens_core.store import Store

Redact = Callable[[Sequence[Score]], list[Score]]
"""The collector's redaction, so that a name or an id is stored the same way in scores and in spans.
The API may not import the collector, so the command passes this function in."""

_DEFAULT_SCALE = ScoreSettings()


def add_scores(
    store: Store, settings: Settings, scores: Sequence[NewScore], scopes: Collection[Scope], redact: Redact
) -> ScoresAccepted:
    """Store all of the scores durably, or none if any is invalid. `scopes` are the sender's."""
    source = Source.GRADER if Scope.SCORE in scopes else Source.AGENT
    now = store.clock.now()
    rows = []
    for index, score in enumerate(scores):
        row = Score(
            trace_id=score.trace_id or "",
            span_id=score.span_id or "",
            response_id=score.response_id or "",
            name=score.name,
            value=score.value,
            label=score.label or "",
            source=source,
            # Default times are a nanosecond apart, so that a later item in the list replaces an earlier one.
            scored_at=to_nanoseconds(score.scored_at) if score.scored_at else now + index,
        )
        if problem := _why_invalid(row, settings, now):
            raise ApiError(
                Code.INVALID, f"Score {index + 1} of {len(scores)}: {problem}. No score was stored."
            )
        rows.append(row)
    publish_scores(store, redact(rows))
    return ScoresAccepted(accepted=len(rows), source=source)


def _why_invalid(score: Score, settings: Settings, now: int) -> str | None:
    """Return why the score cannot be used, or None. An unusable score would otherwise be ignored silently."""
    if not plausible(score.scored_at, now):
        return "scored_at is before 2000 or more than a day in the future"
    scale = settings.scores.get(score.name, _DEFAULT_SCALE)
    if score.value is not None:
        if scale.min <= score.value <= scale.max:
            return None
        return (
            f"{score.value:g} is outside the scale of {score.name!r}, {scale.min:g} to {scale.max:g}."
            " For another scale, set min and max under that name in the `scores` setting"
        )
    scratch_run = Run(trace_id=score.trace_id)
    apply_scores(scratch_run, [score], settings)
    if scratch_run.scores:
        return None
    return (
        f"it is not known whether {score.label!r} is good or bad. Send a value with it,"
        f" or add it to the labels of {score.name!r} in the `scores` setting"
    )
