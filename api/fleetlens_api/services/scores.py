"""Scores that are sent through the API."""

from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Annotated, Self

from pydantic import Field, model_validator

from fleetlens_analytics.runs.scores import apply_scores
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.models import Model
from fleetlens_api.parameters import SpanId, TraceId, instant
from fleetlens_core.clock import plausible
from fleetlens_core.model.run import Run
from fleetlens_core.model.score import Score, Source
from fleetlens_core.settings import Settings
from fleetlens_core.settings.dialects import ScoreSettings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import Stream, write_batch

Name = Annotated[str, Field(min_length=1, max_length=200)]
Redact = Callable[[Sequence[Score]], list[Score]]
"""The collector's redaction, which the command passes in, so that a name or an id is stored one way."""

_DEFAULT_SCALE = ScoreSettings()


class NewScore(Model):
    """Needs `trace_id` or `response_id`, and `value` or `label`."""

    trace_id: TraceId | None = None
    span_id: SpanId | None = None
    """The span that was judged. Without it or `response_id`, the score is of the whole run."""
    response_id: Name | None = None
    """The provider's id of the reply that was judged, for graders that do not know the trace."""
    name: Name
    value: Annotated[float, Field(allow_inf_nan=False)] | None = None
    """By default from 0 to 1, higher is better, and under 0.5 fails. The `scores` setting changes that."""
    label: Name | None = None
    """Such as `pass` or `fail`."""
    scored_at: datetime | None = None
    """By default now. The later of two scores holds, so give it if you send them out of order."""

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        if self.trace_id is None and self.response_id is None:
            raise ValueError("give trace_id or response_id")
        if self.trace_id is not None and not self.trace_id.strip("0"):
            raise ValueError("an all-zero trace_id names no trace; the span was probably not recording")
        if self.value is None and self.label is None:
            raise ValueError("give value or label")
        return self


def add_scores(
    store: Store, settings: Settings, scores: Sequence[NewScore], source: Source, redact: Redact
) -> None:
    """Stores all of them durably, or none."""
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
            # A nanosecond apart, so that a later item in the list corrects an earlier one.
            scored_at=instant(score.scored_at) if score.scored_at else now + index,
        )
        if fault := _fault(row, settings, now):
            raise ApiError(Code.INVALID, f"Score {index + 1} of {len(scores)}: {fault}. None was stored.")
        rows.append(row)
    write_batch(store, Stream.SPANS, "scores", redact(rows))


def _fault(score: Score, settings: Settings, now: int) -> str | None:
    """A score that cannot be judged would count for nothing, so its sender is told at once."""
    if not plausible(score.scored_at, now):
        return "scored_at is before 2000 or more than a day ahead"
    scale = settings.scores.get(score.name, _DEFAULT_SCALE)
    if score.value is not None:
        if scale.min <= score.value <= scale.max:
            return None
        return (
            f"{score.value:g} is outside the scale of {score.name!r}, {scale.min:g} to {scale.max:g}."
            " For another scale, set min and max under that name in the `scores` setting"
        )
    apply_scores(judged := Run(trace_id=score.trace_id), [score], settings)
    if judged.scores:
        return None
    return (
        f"it is not known whether {score.label!r} is good or bad. Send a value with it,"
        f" or add it to the labels of {score.name!r} in the `scores` setting"
    )
