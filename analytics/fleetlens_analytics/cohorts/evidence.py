"""A change, told as a finding."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fleetlens_analytics.cohorts.examination import Change
from fleetlens_analytics.cohorts.history import ABSENT, AGENT, members
from fleetlens_analytics.cohorts.metrics import Metric, Scale
from fleetlens_analytics.cohorts.sample import Sample
from fleetlens_analytics.cohorts.shift import Shift
from fleetlens_analytics.statistics import Floats, Ints, Mask
from fleetlens_analytics.statistics.intervals import Z95
from fleetlens_core.clock import MINUTE, rfc3339, to_datetime
from fleetlens_core.model.finding import Finding, finding_id
from fleetlens_core.model.kinds import Kind

_EXAMPLES = 5
_EXAMPLES_FROM = 200  # the latest runs, whose spans are the likeliest still to be held
_POINTS = 48
_RUNS_A_POINT = 25
_LEVELS = ("observed", "expected")
_WHOLE_FLEET = ("agent", "service", "environment")


@dataclass(frozen=True)
class Reading:
    """A change as it stands, which may be later than the test that found it."""

    sample: Sample
    change: Change
    shift: Shift
    rows: Mask
    """The runs that `shift` was measured on."""
    expected: Floats
    """For every run of the cohort."""


def cohort_name(sample: Sample, change: Change) -> dict[str, str]:
    """The whole fleet goes by the name of its one agent, service or environment, if it has only one."""
    if change.attribution.cohort:
        return sample.history.named(change.attribution.cohort)
    shared = _shared(sample, sample.started >= change.onset)
    return next(({name: shared[name]} for name in _WHOLE_FLEET if name in shared), {})


def describe(reading: Reading, also_moved: list[dict[str, Any]], earlier: Finding | None) -> Finding:
    """With `earlier`, this is a new version of that finding."""
    sample, change, shift = reading.sample, reading.change, reading.shift
    metric, cohort = sample.metric, cohort_name(sample, change)
    kind = Kind.COHORT_REGRESSION if change.sign > 0 else Kind.SUSPICIOUS_IMPROVEMENT
    period = (sample.started >= change.onset) & (sample.started <= sample.started[reading.rows][-1])
    share = len(np.unique(sample.sessions[reading.rows])) / len(np.unique(sample.sessions[period]))
    evidence = {
        **levels(metric, shift),
        "runs": shift.runs,
        "sessions": len(np.unique(sample.sessions[reading.rows])),
        "baseline_runs": int(change.baseline.taught.sum()),
        "compared_with": _incumbents(sample, change, reading.rows),
        "log_likelihood_ratio": round(change.evidence, 1),
        "threshold": round(change.threshold, 1),
        "cannot_tell_from": [sample.history.named(other) for other in change.attribution.alternatives],
        "also_moved": also_moved,
        "series": _series(reading),
        "as_of": rfc3339(sample.now),
    }
    if earlier and earlier.cohort == cohort:
        examples, controls = earlier.examples, earlier.controls
    else:
        examples, controls = _examples(reading)
    if earlier and (first := earlier.evidence.get("first_named", earlier.cohort)) != cohort:
        evidence["first_named"] = first
    return Finding(
        id=earlier.id if earlier else finding_id(kind, metric.name, *map(str, cohort.items()), change.onset),
        kind=kind,
        summary=_summary(metric, cohort, change, evidence, share),
        detected_at=earlier.detected_at if earlier else sample.now,
        evidence=evidence,
        informational=change.sign < 0,
        onset=change.onset,
        dimensions=_shared(sample, reading.rows),
        cohort=cohort,
        metric=metric.name,
        effect=evidence["effect"],
        session_share=round(share, 4),
        examples=examples,
        controls=controls,
    )


def levels(metric: Metric, shift: Shift) -> dict[str, Any]:
    """The effect is negative for a change for the better."""
    return {
        "observed": _rounded(metric.natural(shift.observed)),
        "expected": _rounded(metric.natural(shift.expected)),
        "effect": _rounded(metric.effect(shift.excess)),
        "effect_interval": [_rounded(metric.effect(shift.excess + z * shift.error)) for z in (-Z95, Z95)],
    }


def _summary(
    metric: Metric, cohort: dict[str, str], change: Change, facts: dict[str, Any], share: float
) -> str:
    who = ", ".join(f"{name}={value}" for name, value in cohort.items()) or "the whole fleet"
    if metric.scale is Scale.AMOUNT:
        observed, expected = (
            f"{facts[key]:,.0f}" if facts[key] >= 100 else f"{facts[key]:.3g}" for key in _LEVELS
        )
        size = f"up {facts['effect']:.0%}"
    else:
        observed, expected = (f"{facts[key]:.1%}" for key in _LEVELS)
        way = "up" if facts["observed"] > facts["expected"] else "down"
        size = f"{way} {abs(facts['effect']) * 100:.1f} points"
    against = ", ".join(f"{name}={' or '.join(values)}" for name, values in facts["compared_with"].items())
    return (
        f"{metric.name} is {size} for {who} since {to_datetime(change.onset):%Y-%m-%d %H:%M} UTC: {observed}"
        f" against {expected} expected{f' from {against}' if against else ''}, in {share:.0%} of sessions"
        + (", with no new model, prompt or version to explain it" if change.sign < 0 else "")
    )


def _shared(sample: Sample, rows: Mask) -> dict[str, str]:
    codes = sample.codes[rows]
    same = np.flatnonzero((codes == codes[0]).all(axis=0) & (codes[0] != ABSENT))
    return sample.history.named({int(column): int(codes[0, column]) for column in same})


def _incumbents(sample: Sample, change: Change, rows: Mask) -> dict[str, list[str]]:
    """Where the cohort names a new value, the values whose runs set what was expected of it."""
    found: dict[str, list[str]] = {}
    for release in change.baseline.releases:
        named = change.attribution.cohort.get(release.column) == release.code
        if named and release.members(sample.codes[rows]).any():
            counts = np.bincount(release.donors[:, release.column])
            common = np.flatnonzero(counts >= counts.max() / 5)
            values = [sample.history.values[release.column][code] or "(none)" for code in common]
            name = sample.history.dimensions[release.column]
            found[name] = sorted({*found.get(name, ()), *values})[:_EXAMPLES]
    return found


def _examples(reading: Reading) -> tuple[list[str], list[str]]:
    """The runs furthest from what was expected, and for each an ordinary one most like it."""
    sample, change = reading.sample, reading.change
    latest = np.flatnonzero(reading.rows)[-_EXAMPLES_FROM:]
    excess = change.sign * (sample.values[latest] - reading.expected[latest])
    worst = latest[np.argsort(-excess, kind="stable")][: int((excess > 0).sum())]
    examples = worst[np.sort(np.unique(sample.sessions[worst], return_index=True)[1])][:_EXAMPLES]
    outside = ~(members(sample.codes, change.attribution.cohort) & (sample.started >= change.onset))
    others = np.flatnonzero(outside & ~sample.suspect)[-10 * _EXAMPLES_FROM :][::-1]
    controls: list[int] = []
    for example in examples:
        sound = others[change.sign * (sample.values[others] - reading.expected[example]) <= 0]
        sound = sound[~np.isin(sound, controls)]
        if len(sound):
            alike = sample.codes[sound] == sample.codes[example]
            controls.append(int(sound[(alike.sum(axis=1) + alike.shape[1] * alike[:, AGENT]).argmax()]))
    return _trace_ids(sample, examples), _trace_ids(sample, np.array(controls, np.intp))


def _trace_ids(sample: Sample, rows: Ints) -> list[str]:
    return sample.history.trace_ids.gather(sample.rows[rows]).to_list()


def _series(reading: Reading) -> list[dict[str, Any]]:
    """The cohort, the band that 95% of healthy points fall in, and the fleet, around the onset."""
    sample, change, metric = reading.sample, reading.change, reading.sample.metric
    minutes = (int(sample.started[-1]) - change.onset) / MINUTE + 1
    step = MINUTE * math.ceil(minutes * max(2 / _POINTS, min(_RUNS_A_POINT / reading.shift.runs, 1 / 4)))
    after = math.ceil(minutes * MINUTE / step)
    origin = change.onset // MINUTE * MINUTE
    edges = np.searchsorted(sample.started, origin + step * np.arange(-max(after, _POINTS // 4), after + 2))
    inside, points = members(sample.codes, change.attribution.cohort), []
    for place, (first, last) in enumerate(itertools.pairwise(edges), start=-max(after, _POINTS // 4)):
        if first == last:
            continue
        rows = first + np.flatnonzero(inside[first:last])
        point: dict[str, Any] = {"at": rfc3339(origin + place * step), "runs": len(rows)}
        point |= dict.fromkeys(("observed", "expected", "low", "high"))
        if len(rows):
            expected = reading.expected[rows]
            variance = (
                change.baseline.inflation * float(change.baseline.variance(expected).mean()) / len(rows)
            )
            level, reach = float(expected.mean()), Z95 * math.sqrt(variance + reading.shift.uncertainty)
            band = np.clip([level - reach, level + reach], *((0, 1) if metric.bounded else (None, None)))
            low, high = sorted(_rounded(metric.natural(edge)) for edge in band)
            observed = _rounded(metric.natural(sample.values[rows].mean()))
            point |= {
                "observed": observed,
                "expected": _rounded(metric.natural(level)),
                "low": low,
                "high": high,
            }
        points.append(point | {"fleet": _rounded(metric.natural(sample.values[first:last].mean()))})
    return points


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
