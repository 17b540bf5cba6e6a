"""A run's current scores, from all that were ever sent."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from fleetlens_core.model.run import Run, RunScore
from fleetlens_core.model.score import Score, Source
from fleetlens_core.settings import Settings
from fleetlens_core.settings.dialects import ScoreSettings

_DEFAULT_SCALE = ScoreSettings()
_LABEL_PASS_MARK = 0.5
# These say how the run did. `yes` and `true` only answer the score's question, so they follow its direction.
_VERDICTS = {
    **dict.fromkeys(
        ("pass", "passed", "correct", "relevant", "good", "success", "positive", "thumbs_up"), 1.0
    ),
    **dict.fromkeys(("fail", "failed", "incorrect", "not_relevant", "irrelevant", "bad", "failure"), 0.0),
    **dict.fromkeys(("negative", "thumbs_down"), 0.0),
}
_ANSWERS = {"yes": True, "true": True, "no": False, "false": False}


def apply_scores(run: Run, scores: Sequence[Score], settings: Settings) -> None:
    """Replaces the run's scores. The result does not depend on the order of `scores`, or on repeats."""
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
    """The latest score of each span or response, oldest first. One of the whole run stands alone."""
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
    """Scores of several calls are averaged, and one that fails is enough to fail the run."""
    judged = [verdict for score in scores if (verdict := _judge(score, scale))]
    values = [score.value for score in scores if score.value is not None]
    return RunScore(
        name=scores[-1].name,
        source=scores[-1].source,
        value=sum(value / len(values) for value in values) if values else None,
        label=scores[-1].label,
        quality=fmean(quality for quality, _ in judged) if judged else None,
        failing=any(failing for _, failing in judged),
        scored_at=scores[-1].scored_at,
    )


def _judge(score: Score, scale: ScoreSettings) -> tuple[float, bool] | None:
    """Quality, and whether it fails. A value off its scale says that the scale is not the one set."""
    label = score.label.strip().lower()
    value = score.value
    if value is None and label in _ANSWERS and label not in map(str.lower, scale.labels):
        value = scale.max if _ANSWERS[label] else scale.min
    if value is not None and scale.min <= value <= scale.max:
        share = (value - scale.min) / (scale.max - scale.min)
        threshold = (scale.min + scale.max) / 2 if scale.threshold is None else scale.threshold
        return (share, value < threshold) if scale.higher_is_better else (1 - share, value > threshold)
    quality = {name.lower(): each for name, each in scale.labels.items()}.get(label, _VERDICTS.get(label))
    return None if quality is None else (quality, quality < _LABEL_PASS_MARK)
