"""Reports how well symptoms and judges agree with the scores of people and of graders."""

from datetime import datetime
from typing import Literal

from fleetlens_analytics.cohorts.metrics import configured_metrics
from fleetlens_analytics.cohorts.selection import Answer
from fleetlens_analytics.statistics.intervals import Z95, wilson
from fleetlens_api.services.parameters import day_or_range
from fleetlens_core.clock import to_datetime
from fleetlens_core.model.score import Source
from fleetlens_core.model.symptom import is_symptom_metric
from fleetlens_core.queries.judge_calls import grader_of_period
from fleetlens_core.queries.summaries.agreement import Cells, Reference, against_people, against_scores
from fleetlens_core.queries.summaries.cohorts import Selection
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

_MIN_RUNS = 10  # with fewer, the interval can cover well over half of the scale
_MAX_SCORES = 20
_CHOSEN_BY_PEOPLE = (
    "Runs that people choose to score are not a random sample. These figures describe only those runs."
    " If people mostly open bad runs, precision looks better than it is for the fleet."
    " If they find them by a symptom or a judge, so does recall."
)
_CHOSEN_BY_SENDER = (
    "These figures describe only the runs that have this score."
    " A judge reads more runs of new releases and suspect cohorts, and its counts are not weighted."
)


class AgreementShare(Answer):
    value: float | None
    low: float | None
    """`low` and `high` are Wilson's 95% interval, which treats the runs as independent."""
    high: float | None
    why_unknown: str | None


class SignalAgreement(Answer):
    """One symptom or judge against one score. A run counts only if both are known for it."""

    kind: Literal["symptom", "judge"]
    name: str
    """`symptom_rate`, `symptom:<name>` or a judge's name."""
    flagged_bad: int
    """Runs that have the symptom or that the judge failed, and that the score calls bad."""
    flagged_good: int
    unflagged_bad: int
    unflagged_good: int
    precision: AgreementShare
    """The share of flagged runs that are bad."""
    recall: AgreementShare
    """The share of bad runs that are flagged."""


class ScoreAgreement(Answer):
    source: Source
    name: str | None
    """The score's name. Null for people's scores."""
    runs: int
    bad_runs: int
    caution: str
    signals: list[SignalAgreement]


class Agreement(Answer):
    since: datetime
    until: datetime
    agent: str | None
    items: list[ScoreAgreement]
    """People's scores, and then the most common other scores."""
    truncated: bool
    """True if there are more scores than are listed."""


def get_agreement(
    store: Store, settings: Settings, since: datetime | None, until: datetime | None, agent: str | None
) -> Agreement:
    start, end = day_or_range(since, until, store.now())
    selection, limits = Selection(start, end, {"agent": agent} if agent else {}), settings.queries.limits()
    metrics = configured_metrics(settings)
    symptoms = {name: metric.sql for name, metric in metrics.items() if is_symptom_metric(name)}
    people = against_people(store, selection, symptoms, limits)
    others = against_scores(store, selection, symptoms, _MAX_SCORES + 1, limits)
    references = [people, *others[:_MAX_SCORES]]

    judges = {cells.signal for each in references for cells in each.cells if cells.grader >= 0}
    signals = [Cells(name, -1) for name in symptoms]
    # As in the charts, only a judge's last model and question of the period count.
    configured = () if store.within else (judge.name for judge in settings.judges)
    for name in sorted(judges.union(configured)):
        signals.append(Cells(name, grader_of_period(store, name, start, end, limits) or 0))
    return Agreement(
        since=to_datetime(start),
        until=to_datetime(end),
        agent=agent,
        items=[_score_agreement(each, signals) for each in references],
        truncated=len(others) > _MAX_SCORES,
    )


def _score_agreement(reference: Reference, signals: list[Cells]) -> ScoreAgreement:
    """`signals` has empty cells for each signal to report."""
    counted = {(cells.signal, cells.grader): cells for cells in reference.cells}
    return ScoreAgreement(
        source=Source(reference.source),
        name=reference.name or None,
        runs=reference.runs,
        bad_runs=reference.bad_runs,
        caution=_CHOSEN_BY_PEOPLE if reference.source == Source.PERSON else _CHOSEN_BY_SENDER,
        signals=[_signal_agreement(counted.get((each.signal, each.grader), each)) for each in signals],
    )


def _signal_agreement(cells: Cells) -> SignalAgreement:
    return SignalAgreement(
        kind="symptom" if cells.grader < 0 else "judge",
        name=cells.signal,
        flagged_bad=cells.both_bad,
        flagged_good=cells.only_signal_bad,
        unflagged_bad=cells.only_reference_bad,
        unflagged_good=cells.both_good,
        precision=_share(cells.both_bad, cells.both_bad + cells.only_signal_bad, "flagged"),
        recall=_share(cells.both_bad, cells.both_bad + cells.only_reference_bad, "bad"),
    )


def _share(hits: int, runs: int, kind: str) -> AgreementShare:
    if runs < _MIN_RUNS:
        why = f"Needs {_MIN_RUNS} {kind} runs, has {runs}"
        return AgreementShare(value=None, low=None, high=None, why_unknown=why)
    low, high = wilson(hits / runs, runs, Z95)
    return AgreementShare(value=hits / runs, low=low, high=high, why_unknown=None)
