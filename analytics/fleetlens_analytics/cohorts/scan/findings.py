"""Turns a confirmed change into a finding, with its evidence, example runs and chart."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fleetlens_analytics.cohorts.metrics import Metric
from fleetlens_analytics.cohorts.scan.confirmation import Change
from fleetlens_analytics.cohorts.scan.history import ABSENT, AGENT, members
from fleetlens_analytics.cohorts.scan.predictor import Shift
from fleetlens_analytics.cohorts.scan.prompt_variants import ROLES
from fleetlens_analytics.cohorts.scan.snapshot import BETTER, WORSE, Snapshot
from fleetlens_analytics.statistics import Floats, Ints, Mask
from fleetlens_analytics.statistics.intervals import Z95
from fleetlens_core.clock import MINUTE, rfc3339
from fleetlens_core.model.finding import Finding, finding_id
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.owners import OWNER_DIMENSIONS, Owners, owners_from
from fleetlens_core.model.prompt import PROMPT_CHANGE

_MAX_EXAMPLES = 5
_EXAMPLES_FROM_LATEST = 200  # the spans of the latest runs are the most likely to be still stored
_CONTROLS_FROM_LATEST = 2_000
_MAX_REPLACED_VALUES = 5
# A finding shows a prompt's diff if a variant has this share of its runs, but had under this share before.
_VARIANT_SHARE, _EARLIER_VARIANT_SHARE = 0.7, 0.2
_RUNS_BEFORE_PROMPT_CHANGE = 500
_CHART_POINTS = 48
_RUNS_PER_POINT = 25
_FLEET_NAME_DIMENSIONS = ("agent", "service", "environment")


@dataclass(frozen=True)
class Measurement:
    """The current figures of a change. They may be newer than the test that found the change."""

    snapshot: Snapshot
    change: Change
    shift: Shift
    rows: Mask
    """The runs that `shift` was measured on."""
    expected: Floats
    """An entry for each run of the snapshot. Only the entries of the cohort's runs are meaningful."""


def to_finding(
    measurement: Measurement, also_moved: list[dict[str, Any]], earlier: Finding | None
) -> Finding:
    """Return a new finding, or a new version of `earlier`. `docs/guides/cohorts.md` describes the fields."""
    snapshot, change, shift, rows = (
        measurement.snapshot,
        measurement.change,
        measurement.shift,
        measurement.rows,
    )
    metric, cohort = snapshot.metric, _cohort_name(snapshot, change)
    kind = Kind.COHORT_REGRESSION if change.direction == WORSE else Kind.SUSPICIOUS_IMPROVEMENT
    sessions = len(np.unique(snapshot.sessions[rows]))
    session_share = _session_share(snapshot, change, rows)
    evidence = {
        **effect_fields(metric, shift),
        "runs": shift.runs,
        "sessions": sessions,
        "baseline_runs": int(change.predictor.training.sum()),
        "compared_with": _replaced_values(snapshot, change, rows),
        "log_likelihood_ratio": round(change.evidence, 1),
        "threshold": round(change.threshold, 1),
        "cannot_tell_from": [
            snapshot.history.decode_cohort(other) for other in change.attribution.alternatives
        ],
        "also_moved": also_moved,
        "series": _series(measurement),
        "as_of": rfc3339(snapshot.now),
    }
    if prompt_change := _prompt_change(snapshot, change.onset, rows):
        evidence[PROMPT_CHANGE] = prompt_change
    if earlier and earlier.cohort == cohort:
        examples, controls = earlier.examples, earlier.controls
    else:
        examples, controls = _examples_and_controls(measurement)
    if earlier and (first := earlier.evidence.get("first_named", earlier.cohort)) != cohort:
        evidence["first_named"] = first
    return Finding(
        id=earlier.id if earlier else finding_id(kind, metric.name, *map(str, cohort.items()), change.onset),
        kind=kind,
        summary="",  # the scanner writes it, in the units of the metric
        detected_at=earlier.detected_at if earlier else snapshot.now,
        evidence=evidence,
        informational=change.direction == BETTER,
        onset=change.onset,
        dimensions=_shared_values(snapshot, rows),
        owners=_owners(snapshot, rows),
        cohort=cohort,
        metric=metric.name,
        effect=evidence["effect"],
        session_share=round(session_share, 4),
        examples=examples,
        controls=controls,
    )


def effect_fields(metric: Metric, shift: Shift) -> dict[str, Any]:
    """Return a shift as evidence fields, in the metric's own units. An improvement has a negative effect."""
    return {
        "observed": _rounded(metric.natural(shift.observed)),
        "expected": _rounded(metric.natural(shift.expected)),
        "effect": _rounded(metric.effect(shift.excess)),
        "effect_interval": [_rounded(metric.effect(shift.excess + z * shift.error)) for z in (-Z95, Z95)],
    }


def _cohort_name(snapshot: Snapshot, change: Change) -> dict[str, str]:
    """Return the cohort's values. A fleet with one agent, service or environment is named after that."""
    if change.attribution.cohort:
        return snapshot.history.decode_cohort(change.attribution.cohort)
    shared = _shared_values(snapshot, snapshot.started >= change.onset)
    return next(({name: shared[name]} for name in _FLEET_NAME_DIMENSIONS if name in shared), {})


def _prompt_change(snapshot: Snapshot, onset: int, rows: Mask) -> dict[str, Any] | None:
    """If these runs share a variant that their agent hardly had before, return it and the earlier variants.

    The job replaces this with the diff, because the templates are in the store.
    """
    if (column := snapshot.variant_column) is None:
        return None
    agent = np.bincount(snapshot.codes[rows, AGENT]).argmax()
    known = (snapshot.codes[:, AGENT] == agent) & (snapshot.codes[:, column] != ABSENT)
    since = np.bincount(snapshot.codes[known & rows, column], minlength=1)
    earlier = snapshot.codes[known & (snapshot.started < onset), column][-_RUNS_BEFORE_PROMPT_CHANGE:]
    before, variant = np.bincount(earlier, minlength=len(since)), int(since.argmax())
    if since[variant] <= _VARIANT_SHARE * since.sum() or before[variant] > _EARLIER_VARIANT_SHARE * len(
        earlier
    ):
        return None
    names = snapshot.history.value_by_code
    others = [names[column][code] for code in np.argsort(-before) if before[code] and code != variant]
    return {"agent": names[AGENT][agent], "variant": names[column][variant], "earlier": others}


def _shared_values(snapshot: Snapshot, rows: Mask) -> dict[str, str]:
    """Return the dimension values that all of these runs have."""
    codes = snapshot.codes[rows]
    same = np.flatnonzero((codes == codes[0]).all(axis=0) & (codes[0] != ABSENT))
    shared = snapshot.history.decode_cohort({int(column): int(codes[0, column]) for column in same})
    return {name: value for name, value in shared.items() if name != ROLES}


def _owners(snapshot: Snapshot, rows: Mask) -> Owners:
    history, values = snapshot.history, {}
    for column, name in enumerate(history.dimensions):
        if name in OWNER_DIMENSIONS and ABSENT not in (codes := np.unique(snapshot.codes[rows, column])):
            values[name] = [history.value_by_code[column][code] for code in codes]
    return owners_from(values)


def _replaced_values(snapshot: Snapshot, change: Change, rows: Mask) -> dict[str, list[str]]:
    """If the cohort is a release, return the earlier values that it was compared with, by dimension."""
    replaced: dict[str, list[str]] = {}
    history = snapshot.history
    for release in change.predictor.releases:
        named = change.attribution.cohort.get(release.column) == release.code
        if named and release.members(snapshot.codes[rows]).any():
            counts = np.bincount(release.stand_ins[:, release.column])
            common = np.flatnonzero(counts >= counts.max() / 5)
            values = [history.value_by_code[release.column][code] or "(none)" for code in common]
            name = history.dimensions[release.column]
            replaced[name] = sorted({*replaced.get(name, ()), *values})[:_MAX_REPLACED_VALUES]
    return replaced


def _examples_and_controls(measurement: Measurement) -> tuple[list[str], list[str]]:
    """Return the trace ids of the most affected runs, and of a similar but unaffected run for each."""
    snapshot, change = measurement.snapshot, measurement.change
    latest = np.flatnonzero(measurement.rows)[-_EXAMPLES_FROM_LATEST:]
    excess = change.direction * (snapshot.values[latest] - measurement.expected[latest])
    worst = latest[np.argsort(-excess, kind="stable")][: int((excess > 0).sum())]
    first_of_each_session = np.sort(np.unique(snapshot.sessions[worst], return_index=True)[1])
    examples = worst[first_of_each_session][:_MAX_EXAMPLES]
    outside = ~(members(snapshot.codes, change.attribution.cohort) & (snapshot.started >= change.onset))
    others = np.flatnonzero(outside & ~snapshot.abnormal)[-_CONTROLS_FROM_LATEST:][::-1]
    controls: list[int] = []
    for example in examples:
        healthy = others[change.direction * (snapshot.values[others] - measurement.expected[example]) <= 0]
        healthy = healthy[~np.isin(healthy, controls)]
        if len(healthy):
            # Count the equal dimensions. Having the same agent outweighs all the others.
            equal = snapshot.codes[healthy] == snapshot.codes[example]
            controls.append(int(healthy[(equal.sum(axis=1) + equal.shape[1] * equal[:, AGENT]).argmax()]))
    return _trace_ids(snapshot, examples), _trace_ids(snapshot, np.array(controls, np.intp))


def _trace_ids(snapshot: Snapshot, rows: Ints) -> list[str]:
    return snapshot.history.trace_ids.gather(snapshot.rows[rows]).to_list()


def _series(measurement: Measurement) -> list[dict[str, Any]]:
    """Return chart points from before and after the onset, for the cohort and for the whole fleet."""
    snapshot, onset = measurement.snapshot, measurement.change.onset
    minutes = (int(snapshot.started[-1]) - onset) / MINUTE + 1
    # Each point covers this share of the time since the onset. A small cohort gets fewer, fuller points.
    share = max(2 / _CHART_POINTS, min(_RUNS_PER_POINT / measurement.shift.runs, 1 / 4))
    time_step = MINUTE * math.ceil(minutes * share)
    points_after = math.ceil(minutes * MINUTE / time_step)
    points_before = max(points_after, _CHART_POINTS // 4)
    origin = onset // MINUTE * MINUTE
    edges = np.searchsorted(
        snapshot.started, origin + time_step * np.arange(-points_before, points_after + 2)
    )
    inside, points = members(snapshot.codes, measurement.change.attribution.cohort), []
    for position, (first, last) in enumerate(itertools.pairwise(edges), start=-points_before):
        if first == last:
            continue
        rows = first + np.flatnonzero(inside[first:last])
        fleet = _rounded(snapshot.metric.natural(snapshot.values[first:last].mean()))
        at = rfc3339(origin + position * time_step)
        points.append({"at": at, "runs": len(rows), **_point_levels(measurement, rows), "fleet": fleet})
    return points


def _point_levels(measurement: Measurement, rows: Ints) -> dict[str, float | None]:
    """Return the runs' observed and expected means, and the range that holds 95% of healthy means."""
    if not len(rows):
        return dict.fromkeys(("observed", "expected", "low", "high"))
    metric, predictor = measurement.snapshot.metric, measurement.change.predictor
    expected = measurement.expected[rows]
    variance = predictor.inflation * float(predictor.variance(expected).mean()) / len(rows)
    level, half_width = float(expected.mean()), Z95 * math.sqrt(variance + measurement.shift.uncertainty)
    band = np.clip([level - half_width, level + half_width], *((0, 1) if metric.bounded else (None, None)))
    low, high = sorted(_rounded(metric.natural(edge)) for edge in band)
    observed = _rounded(metric.natural(measurement.snapshot.values[rows].mean()))
    return {"observed": observed, "expected": _rounded(metric.natural(level)), "low": low, "high": high}


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def _session_share(snapshot: Snapshot, change: Change, rows: Mask) -> float:
    """Return the cohort's share of the sessions since the onset. For a judge, unjudged runs count too."""
    history, last = snapshot.history, snapshot.started[rows][-1]
    started, sessions = snapshot.started, snapshot.sessions
    if snapshot.is_judged:
        started, sessions = history.started, history.sessions
        rows = members(history.codes, change.attribution.cohort)
    period = (started >= change.onset) & (started <= last)
    return len(np.unique(sessions[rows & period])) / len(np.unique(sessions[period]))
