"""Works out a run's current scores from all the scores that were sent for it."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from fleetlens_core.model.run import Run, RunScore
from fleetlens_core.model.score import Score, Source
from fleetlens_core.settings import Settings
from fleetlens_core.settings.attributes import ScoreSettings

_DEFAULT_SCALE = ScoreSettings()
_LABEL_PASS_MARK = 0.5
# These labels say directly how well the run did.
_LABEL_QUALITY = {
    **dict.fromkeys(
        ("pass", "passed", "correct", "relevant", "good", "success", "positive", "thumbs_up"), 1.0
    ),
    **dict.fromkeys(("fail", "failed", "incorrect", "not_relevant", "irrelevant", "bad", "failure"), 0.0),
    **dict.fromkeys(("negative", "thumbs_down"), 0.0),
}
# These labels only answer the score's question, so `higher_is_better` decides whether "yes" is good.
_ANSWERS = {"yes": True, "true": True, "no": False, "false": False}


def apply_scores(run: Run, scores: Sequence[Score], settings: Settings) -> None:
    """Replace the run's scores. The result does not depend on the order of `scores`, or on repeats."""
    groups: dict[tuple[str, Source], list[Score]] = defaultdict(list)
    for score in scores:
        groups[score.name, score.source].append(score)
    run.score_details = [
        _combined(_current(groups[key]), settings.scores.get(key[0], _DEFAULT_SCALE))
        for key in sorted(groups)
    ]
    ranked = sorted(run.score_details, key=lambda detail: detail.source is Source.GRADER)
    deciding = {detail.name: detail for detail in ranked}
    run.scores = {name: detail.quality for name, detail in deciding.items() if detail.quality is not None}
    run.failing_score = any(detail.failing for detail in deciding.values())


def _current(scores: list[Score]) -> list[Score]:
    """Return the latest score of each span or response, oldest first.

    A score of the whole run replaces all earlier scores, and any later score replaces it.
    """
    response_of = dict(sorted((s.span_id, s.response_id) for s in scores if s.span_id and s.response_id))
    latest: dict[str, Score] = {}
    for score in sorted(scores, key=lambda s: (s.scored_at, s.batch_id, s.value or 0, s.label)):
        subject = score.response_id or response_of.get(score.span_id) or score.span_id
        if not subject or "" in latest:
            latest.clear()
        latest.pop(subject, None)
        latest[subject] = score
    return list(latest.values())


def _combined(scores: list[Score], scale: ScoreSettings) -> RunScore:
    """Average the scores of several calls. If any of them fails, the combined score fails."""
    rated = [rating for score in scores if (rating := _quality(score, scale))]
    values = [score.value for score in scores if score.value is not None]
    return RunScore(
        name=scores[-1].name,
        source=scores[-1].source,
        value=sum(value / len(values) for value in values) if values else None,
        label=scores[-1].label,
        quality=fmean(quality for quality, _ in rated) if rated else None,
        failing=any(failing for _, failing in rated),
        scored_at=scores[-1].scored_at,
    )


def _quality(score: Score, scale: ScoreSettings) -> tuple[float, bool] | None:
    """Return the quality from 0 to 1 and whether the score fails, or None if the score cannot be read.

    A value outside the scale shows that the configured scale is wrong, so only the label is then used.
    """
    label = score.label.strip().lower()
    value = score.value
    if value is None and label in _ANSWERS and label not in map(str.lower, scale.labels):
        value = scale.max if _ANSWERS[label] else scale.min
    if value is not None and scale.min <= value <= scale.max:
        share = (value - scale.min) / (scale.max - scale.min)
        threshold = (scale.min + scale.max) / 2 if scale.threshold is None else scale.threshold
        return (share, value < threshold) if scale.higher_is_better else (1 - share, value > threshold)
    quality = {name.lower(): each for name, each in scale.labels.items()}.get(
        label, _LABEL_QUALITY.get(label)
    )
    return None if quality is None else (quality, quality < _LABEL_PASS_MARK)
