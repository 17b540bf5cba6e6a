"""Reads a random sample of an incident's runs and of the compared runs, as a table of their traits."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fleetlens_analytics.explanations import traits
from fleetlens_analytics.explanations.report import TraitKind
from fleetlens_analytics.explanations.traits import Key, Sighting, Traits
from fleetlens_analytics.runs.assemble import assemble
from fleetlens_analytics.runs.view import is_whole
from fleetlens_analytics.statistics import Floats, Ints, Mask
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.run import Run
from fleetlens_core.model.step import Step
from fleetlens_core.queries.span_attributes import short_attributes
from fleetlens_core.queries.steps import steps_of_runs
from fleetlens_core.queries.summaries import read_summaries
from fleetlens_core.queries.summaries.bad_runs import UNNAMED, Problem, SampledRun, Stratum, sample_runs
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

# These limit each of the four groups: affected or compared, and bad or healthy.
_MAX_RUNS = 400
_MAX_SPANS = 12_000
_MAX_SPANS_OF_RUN = 2_000  # the steps of a longer run are not read

_MAX_USUAL_STEPS = 200
_MIN_RUNS_FOR_USUAL = 10
_NEARLY_ALWAYS, _OFTEN = 0.8, 0.4
_CONTEXTS = ("agent", "task_category")


@dataclass(frozen=True)
class Sample:
    """Each array has an entry for each run."""

    runs: list[Run]
    traits: list[Traits]
    affected: Mask
    bad: Mask
    weights: Floats
    """How many runs each one stands for. The compared runs are weighted to the affected runs' mix."""
    sessions: Ints
    has_steps: Mask
    has_attributes: Mask

    def shows(self, kind: TraitKind) -> Mask:
        """Return the runs in which a trait of this kind would be seen."""
        if kind in (TraitKind.DIMENSION, TraitKind.SYMPTOM, TraitKind.FINDING):
            return np.ones(len(self.runs), bool)
        return self.has_attributes if kind is TraitKind.ATTRIBUTE else self.has_steps


def read_sample(store: Store, settings: Settings, problem: Problem, strata: Sequence[Stratum]) -> Sample:
    limits = settings.queries.limits()
    chosen = _within_budget(sample_runs(store, problem, _MAX_RUNS, limits))
    summaries = read_summaries(store, {each.trace_id: each.first_seen for each in chosen}, limits)
    agents = {each.agent for each in strata if each.affected}
    agents |= {each.agent for each in strata if UNNAMED in agents}
    chosen = [each for each in chosen if each.trace_id in summaries]
    weights = _weights(chosen, [summaries[each.trace_id] for each in chosen], strata)
    in_use = np.array([each.agent in agents for each in chosen], bool)
    chosen = [each for each, used in zip(chosen, in_use, strict=True) if used]
    runs = [summaries[each.trace_id] for each in chosen]

    short = [run for run in runs if run.spans <= _MAX_SPANS_OF_RUN]
    steps: defaultdict[str, list[Step]] = defaultdict(list)
    for step in steps_of_runs(store, short, limits):
        steps[step.trace_id].append(step)
    attributes = short_attributes(store, short, traits.skipped_attributes(settings), limits)
    has_steps = np.array([len(steps[run.trace_id]) >= run.spans for run in runs], bool)
    sample = Sample(
        runs=runs,
        traits=[
            _traits(run, steps[run.trace_id] if whole else [], settings)
            | traits.of_attributes(attributes.get(run.trace_id, ()))
            for run, whole in zip(runs, has_steps, strict=True)
        ],
        affected=np.array([each.affected for each in chosen], bool),
        bad=np.array([each.bad for each in chosen], bool),
        weights=weights[in_use],
        sessions=np.unique([run.session_id or run.trace_id for run in runs], return_inverse=True)[1],
        has_steps=has_steps,
        has_attributes=np.array([run.trace_id in attributes for run in runs], bool),
    )
    for agent in agents:
        _add_missing_steps(sample, np.flatnonzero(has_steps & [run.agent == agent for run in runs]))
    return sample


def _within_budget(runs: list[SampledRun]) -> list[SampledRun]:
    """The runs are in random order, so the first ones of each group are still a random sample."""
    spans: Counter[tuple[bool, bool]] = Counter()
    chosen = []
    for run in runs:
        if spans[run.affected, run.bad] < _MAX_SPANS:
            spans[run.affected, run.bad] += min(run.spans, _MAX_SPANS_OF_RUN)
            chosen.append(run)
    return chosen


def _traits(run: Run, steps: list[Step], settings: Settings) -> Traits:
    if not steps:
        return traits.of_summary(run, run.tool_calls or 0)
    view = assemble(run.trace_id, steps, [], [], settings, Learned())
    named = traits.named_steps(view)
    return traits.of_summary(run, len(named)) | traits.of_steps(view, named)


def matching_weights(strata: Sequence[Stratum]) -> dict[tuple[str, str], float]:
    """Return the weight of a compared run in each stratum that gives those runs the affected runs' mix.

    Affected runs of a category that has no compared run are matched with all of their agent's. Those
    that have not named their agent yet are matched with all the compared runs.
    """
    unmatched: Counter[str] = Counter()
    compared: Counter[str] = Counter()
    for each in strata:
        compared[each.agent] += each.compared
        unmatched[each.agent] += 0 if each.compared else each.affected
    return {
        (each.agent, each.category): each.affected / each.compared
        + unmatched[each.agent] / compared[each.agent]
        + unmatched[UNNAMED] / compared.total()
        for each in strata
        if each.compared
    }


def expected_rate(strata: Sequence[Stratum]) -> float | None:
    """Return the share of bad runs that the affected runs would have if they were like the compared ones."""
    weights = matching_weights(strata)
    weighted = [(weights.get((each.agent, each.category), 0), each) for each in strata]
    runs = sum(weight * each.compared for weight, each in weighted)
    return sum(weight * each.compared_bad for weight, each in weighted) / runs if runs else None


def _weights(chosen: Sequence[SampledRun], runs: Sequence[Run], strata: Sequence[Stratum]) -> Floats:
    totals = {
        (True, True): sum(each.affected_bad for each in strata),
        (True, False): sum(each.affected - each.affected_bad for each in strata),
        (False, True): sum(each.compared_bad for each in strata),
        (False, False): sum(each.compared - each.compared_bad for each in strata),
    }
    sampled = Counter((each.affected, each.bad) for each in chosen)
    matching = matching_weights(strata)
    weights = []
    for each, run in zip(chosen, runs, strict=True):
        stratum = run.agent, run.dimensions.get("task_category", "")
        match = 1 if each.affected else matching.get(stratum, matching.get((run.agent, ""), 0))
        weights.append(match * totals[each.affected, each.bad] / sampled[each.affected, each.bad])
    return np.array(weights)


def _add_missing_steps(sample: Sample, rows: Ints) -> None:
    """Mark the steps that one agent's runs lack, although healthy runs like them have the step.

    Runs are alike if they have the same task category or another step in common. A step that no such context
    predicts well is expected wherever it often occurs.
    """
    rows = rows[[is_whole(sample.runs[row]) for row in rows]] if len(rows) else rows
    usual = ~sample.bad[rows] & ~sample.affected[rows]
    if usual.sum() < _MIN_RUNS_FOR_USUAL:
        usual = ~sample.bad[rows]
    counts = Counter(
        key
        for row in rows[usual]
        for key in sample.traits[row]
        if key.kind is TraitKind.STEP or (key.kind is TraitKind.DIMENSION and key.name in _CONTEXTS)
    )
    keys = [key for key, runs in counts.most_common(_MAX_USUAL_STEPS) if runs >= _MIN_RUNS_FOR_USUAL]
    if not keys:
        return
    absent = Sighting(np.nan)
    places = np.array([[sample.traits[row].get(key, absent).position for key in keys] for row in rows])
    has = np.isfinite(places).astype(np.float32)
    # How often a healthy run with the row's context has the column's step.
    chance = has[usual].T @ has[usual] / has[usual].sum(axis=0)[:, None]
    np.fill_diagonal(chance, 0)
    for column, key in enumerate(keys):
        if key.kind is not TraitKind.STEP:
            continue
        present = has[:, column] > 0
        expected = has @ (chance[:, column] >= _NEARLY_ALWAYS) > 0
        if expected[usual & present].mean() < _NEARLY_ALWAYS:
            expected = has @ (chance[:, column] >= _OFTEN) > 0
        follows = np.nansum(np.sign(places[usual] - places[usual, column, None]), axis=0) > 0
        for row, own in zip(rows[expected & ~present], places[expected & ~present], strict=True):
            place = np.nanmin(np.floor(own[follows]), initial=traits.AFTER_THE_END)
            sample.traits[row][Key(TraitKind.MISSING_STEP, key.name)] = Sighting(float(place))
