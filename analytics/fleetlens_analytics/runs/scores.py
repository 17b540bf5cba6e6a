"""Works out a run's current scores from all the scores that were sent for it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from fleetlens_core.model.run import Run, RunScore
from fleetlens_core.model.score import JUDGE_CHANCE, JUDGE_GRADER, Score, Source
from fleetlens_core.settings import Settings
from fleetlens_core.settings.attributes import ScoreSettings

_DEFAULT_SCALE = ScoreSettings()
_PRECEDENCE = (Source.AGENT, Source.GRADER, Source.JUDGE)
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
    run.score_details = []
    for name, source in sorted(groups):
        current, scale = _current(groups[name, source]), settings.scores.get(name, _DEFAULT_SCALE)
        if source is Source.JUDGE:
            scale = _DEFAULT_SCALE  # a judge's "yes" is always 1, and always good
            run.measures[JUDGE_CHANCE + name] = current[-1].chance or 1.0
            run.measures[JUDGE_GRADER + name] = float(current[-1].grader)
        run.score_details.append(_combined(current, scale))
    deciding = deciding_scores(run.score_details)
    run.scores = {each.name: each.quality for each in deciding if each.quality is not None}
    run.failing_score = any(each.failing for each in deciding)


def deciding_scores(details: Iterable[RunScore]) -> list[RunScore]:
    """Return one score for each name: a judge's, or else a grader's, or else the agent's own."""
    ranked = sorted(details, key=lambda detail: _PRECEDENCE.index(detail.source))
    return list({detail.name: detail for detail in ranked}.values())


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
        reason=scores[-1].reason,
        chance=scores[-1].chance,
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
