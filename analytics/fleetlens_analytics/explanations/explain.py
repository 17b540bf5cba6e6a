"""Puts an incident's explanation together. It only reads, and each statement has the API's limits."""

from collections.abc import Mapping, Sequence

import numpy as np

from fleetlens_analytics.explanations import traits, wording
from fleetlens_analytics.explanations.fix import check_fix
from fleetlens_analytics.explanations.problem import runs_of
from fleetlens_analytics.explanations.ranking import MIN_BAD_RUNS, Evidence, rank
from fleetlens_analytics.explanations.releases import find_releases
from fleetlens_analytics.explanations.report import (
    Affected,
    Cause,
    Count,
    Example,
    Explanation,
    Group,
    Loss,
    Member,
    Shared,
    Trait,
    TraitKind,
)
from fleetlens_analytics.explanations.sample import Sample, expected_rate, read_sample
from fleetlens_analytics.explanations.traits import Key
from fleetlens_core.clock import to_datetime
from fleetlens_core.conventions.messages import as_text
from fleetlens_core.conventions.transcript import transcript
from fleetlens_core.model.incident import Incident
from fleetlens_core.model.kinds import Kind
from fleetlens_core.queries.spans import read_span
from fleetlens_core.queries.summaries.bad_runs import (
    Problem,
    Stratum,
    count_affected,
    count_strata,
    regression_set_runs,
)
from fleetlens_core.queries.verdicts import read_verdicts
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.text import plural

_ABOUT_FLEETLENS = (Kind.PIPELINE_FAULT, Kind.DATA_DAMAGED)


def explain(store: Store, settings: Settings, incident: Incident) -> Explanation:
    now = store.clock.now()
    answer = Explanation(incident_id=incident.id, as_of=to_datetime(now), summary="")
    if incident.is_flood:
        return _only(answer, "This is a summary of many incidents. Each of them has its own explanation.")
    if incident.kind in _ABOUT_FLEETLENS:
        return _only(answer, "This incident is about Fleetlens itself, and not about any runs.")
    runs = runs_of(store, settings, incident)
    problem = runs.problem
    answer.releases = find_releases(store, settings, incident, problem)
    if not runs.bad_means:
        return _only(answer, "This incident has no bad runs to compare with healthy ones.")
    strata = count_strata(store, problem, settings.queries.limits())
    kept = regression_set_runs(store, runs.in_cohort, settings.queries.limits())
    answer.loss = Loss(
        bad_means=f"A run counts as bad if {runs.bad_means}.",
        agents=sorted({each.agent for each in strata if each.affected and each.agent}),
        where={**problem.where, **problem.release},
        since=to_datetime(problem.onset),
        until=to_datetime(min(problem.until, now)),
        runs=sum(each.affected for each in strata),
        bad_runs=sum(each.affected_bad for each in strata),
        kept_bad_runs=len(kept),
        compared_runs=sum(each.compared for each in strata),
        expected_rate=expected_rate(strata),
    )
    answer.affected = _affected(store, settings, problem, answer.loss.bad_runs)
    answer.fix = check_fix(store, settings, incident, runs, answer.releases)
    if answer.loss.bad_runs < MIN_BAD_RUNS:
        return _only(
            answer, f"With {plural(answer.loss.bad_runs, 'bad run')}, it is too early to say what they share."
        )
    answer.shared, answer.notes = what_bad_runs_share(
        store, settings, problem, strata, [incident.kind, *incident.kinds], runs.narrowed_by
    )
    answer.summary = answer.shared.summary
    return answer


def _only(answer: Explanation, reason: str) -> Explanation:
    answer.summary, answer.notes = reason, [reason]
    return answer


def _affected(store: Store, settings: Settings, problem: Problem, bad_runs: int) -> Affected:
    groups = {
        name: Group(
            count=count.distinct or None,
            bad_runs_without=count.runs_without,
            most_affected=[Member(name=member, bad_runs=runs) for member, runs in count.largest],
        )
        for name, count in count_affected(store, problem, settings.queries.limits()).items()
    }
    return Affected(summary=wording.affected(bad_runs, groups), **groups)


def what_bad_runs_share(
    store: Store,
    settings: Settings,
    problem: Problem,
    strata: Sequence[Stratum],
    kinds: Sequence[str],
    cohort: Mapping[str, str],
) -> tuple[Shared, list[str]]:
    """Also return notes on what could not be examined. `kinds` and `cohort` are the incident's."""
    sample = read_sample(store, settings, problem, strata)
    ignored = {Key(TraitKind.DIMENSION, *pair) for pair in problem.release.items()}
    named = {Key(TraitKind.DIMENSION, *pair) for pair in cohort.items()}
    ranking = rank(sample, ignored | {Key(TraitKind.FINDING, kind) for kind in kinds}, named)
    describe = _Describer(store, settings, sample)
    causes = [
        Cause(**dict(describe.trait(each)), goes_with=list(map(describe.trait, each.goes_with)))
        for each in ranking.causes
    ]
    examined, bad_runs = int((sample.affected & sample.bad).sum()), sum(each.affected_bad for each in strata)
    summary = wording.shared(causes, ranking.tried, examined=examined, bad_runs=bad_runs)
    shared = Shared(
        summary="There is no healthy run to compare the bad runs with." if sample.bad.all() else summary,
        causes=causes,
        also_changed=[describe.trait(each) for each in ranking.also_changed],
        traits_tried=ranking.tried,
        bad_runs_examined=examined,
        healthy_runs_examined=int((~sample.bad).sum()),
    )
    return shared, _notes(sample, examined, bad_runs)


def _notes(sample: Sample, examined: int, bad_runs: int) -> list[str]:
    notes = []
    if examined < bad_runs:
        notes.append(f"Traits are counted in a random {examined:,} of the {bad_runs:,} bad runs.")
    if sample.affected.all() and not sample.bad.all():
        notes.append(
            "There are no earlier runs, so the bad runs are compared only with the incident's healthy ones."
        )
    total = f"of the {plural(len(sample.runs), 'run')} examined"
    if missing := int((~sample.has_steps).sum()):
        notes.append(f"Steps were not read for {missing:,} {total}: they have expired, or are too many.")
    if missing := int((~sample.has_attributes).sum()):
        notes.append(
            f"Attributes were not read for {missing:,} {total}: they have left the hot window,"
            " or are too many."
        )
    return notes


class _Describer:
    """Adds counts, an example and any text to the evidence about a trait."""

    def __init__(self, store: Store, settings: Settings, sample: Sample) -> None:
        self._store, self._settings, self._sample = store, settings, sample
        self._bad = sample.affected & sample.bad
        first_seen = {
            run.trace_id: run.first_seen for run, bad in zip(sample.runs, self._bad, strict=True) if bad
        }
        verdicts = read_verdicts(store, first_seen, settings.queries.limits())
        self._kept = {trace_id for trace_id, verdict in verdicts.items() if verdict.kept}

    def trait(self, evidence: Evidence) -> Trait:
        sample, key = self._sample, evidence.key
        rows = np.flatnonzero(evidence.has & self._bad)
        best = max(
            rows, key=lambda row: (sample.runs[row].trace_id in self._kept, sample.runs[row].started_at)
        )
        example = Example(
            trace_id=sample.runs[best].trace_id, span_id=sample.traits[best][key].span_id or None
        )
        details = [sample.traits[row][key].detail for row in rows]
        name = key.name or (details[0] if len(set(details)) == 1 else None)
        bad, healthy = (
            Count(runs=int((evidence.has & side).sum()), out_of=int(side.sum()))
            for side in (evidence.shows & self._bad, evidence.shows & ~sample.bad)
        )
        return Trait(
            summary=wording.trait(key.kind, name, key.value),
            kind=key.kind,
            name=name,
            value=key.value or None,
            text=self._text(key, details, example) or wording.left_out(key.kind, name, key.value),
            share_of_loss=None if evidence.share is None else round(max(evidence.share, 0), 2),
            bad=bad,
            healthy=healthy,
            p_value=float(f"{evidence.p_value:.2g}"),
            example=example,
        )

    def _text(self, key: Key, details: list[str], example: Example) -> str:
        if key.kind is TraitKind.ATTRIBUTE:
            return key.text
        if not self._settings.redaction.store_content:
            return ""
        if key.kind is TraitKind.ERROR:
            return traits.common_text(details)
        if key.kind is TraitKind.RESULT and example.span_id:
            span = read_span(self._store, example.trace_id, example.span_id, self._settings.queries.limits())
            # A call that only the messages show has the span of the model call, which holds no result.
            if span and (result := transcript(span, None, self._settings).result) is not None:
                return traits.first_words(as_text(result))
        return ""
