"""Checks and stores the scores that are sent through the API, and those that people give on a run's page."""

from collections.abc import Callable, Collection, Sequence

from msgspec.structs import replace

from fleetlens_analytics.runs.scores import apply_scores
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.models.runs import MAX_REASON_LENGTH, NewScore, PersonScore, ScoresAccepted
from fleetlens_api.services.parameters import to_nanoseconds
from fleetlens_api.services.runs import get_run
from fleetlens_core.clock import plausible
from fleetlens_core.model.run import Run
from fleetlens_core.model.score import Score, Source
from fleetlens_core.queries.scores import people_scores, publish_scores
from fleetlens_core.settings import Settings
from fleetlens_core.settings.access import Scope
from fleetlens_core.settings.attributes import ScoreSettings
from fleetlens_core.store import Store

Redact = Callable[[Sequence[Score]], list[Score]]
"""The collector's redaction, so that a name or an id is stored the same way in scores and in spans.
The API may not import the collector, so the command passes this function in."""

_DEFAULT_SCALE = ScoreSettings()
_PERSON_VALUES = {"good": 1.0, "bad": 0.0, "withdrawn": None}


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
            within=store.within,
            # Default times are a nanosecond apart, so that a later item in the list replaces an earlier one.
            scored_at=to_nanoseconds(score.scored_at) if score.scored_at else now + index,
        )
        if store.within and not row.trace_id:
            raise ApiError(
                Code.INVALID, "With limited access, every score needs a trace_id. No score was stored."
            )
        if problem := _why_invalid(row, settings, now):
            raise ApiError(
                Code.INVALID, f"Score {index + 1} of {len(scores)}: {problem}. No score was stored."
            )
        rows.append(row)
    publish_scores(store, redact(rows))
    return ScoresAccepted(accepted=len(rows), source=source)


def set_person_score(
    store: Store, settings: Settings, trace_id: str, given: PersonScore, redact: Redact
) -> ScoresAccepted:
    """Store a person's score of a run that exists. A repeat, such as a double click, changes nothing."""
    get_run(store, settings, trace_id)
    value = _PERSON_VALUES[given.label]
    reason = given.reason.strip() if settings.redaction.store_content and value is not None else ""
    score = Score(trace_id=trace_id, name="review", source=Source.PERSON, value=value, label=given.label)
    # Redaction can make a text longer.
    score.reason = redact([replace(score, reason=reason)])[0].reason[:MAX_REASON_LENGTH]
    before = people_scores(store, [trace_id], settings.queries.limits()).get(trace_id)
    if before is None or (before.label, before.reason) != (score.label, score.reason):
        # A change of mind must win, even if another replica's clock is ahead.
        score.scored_at = max(store.clock.now(), before.scored_at + 1 if before else 0)
        publish_scores(store, [score])
    return ScoresAccepted(accepted=1, source=Source.PERSON)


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
