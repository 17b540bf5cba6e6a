"""Quality against the share of the context window used."""

from typing import Annotated

from fastapi import APIRouter, Query

from fleetlens_analytics.detectors.context.quality import BANDS, Band, falls_from, interval
from fleetlens_api.dependencies import LimitsDep, StoreDep
from fleetlens_api.models import Model
from fleetlens_api.parameters import Since, Text, Until, time_range
from fleetlens_core.clock import DAY, HOUR
from fleetlens_core.store import Store, Values

router = APIRouter(prefix="/api/v1", tags=["context"])

_DEFAULT_PERIOD = 7 * DAY
_MOST_CURVES = 200


class ContextQualityQuery(Model):
    agent: Text | None = None
    model: Text | None = None
    since: Since = None
    until: Until = None


class ContextBand(Model):
    share_from: float
    share_to: float
    """The last band also holds runs that went past a configured limit."""
    runs: int
    quality: float
    """The mean, from 0 to 1; higher is better."""
    low: float
    high: float
    """A 95% interval for `quality`."""


class ContextCurve(Model):
    agent: str
    model: str
    metric: str
    """`score:<name>`, or `success` for the share of runs that ended without failing."""
    runs: int
    falls_from: float | None
    """The share of the window above which quality is significantly lower, if there is one."""
    bands: list[ContextBand]


class ContextQuality(Model):
    curves: list[ContextCurve]
    """Those with the most runs first."""
    truncated: bool
    """There were more curves. Name an agent or a model to see them."""


@router.get("/context/quality")
def get_context_quality(
    store: StoreDep, limits: LimitsDep, query: Annotated[ContextQualityQuery, Query()]
) -> ContextQuality:
    """Closed runs' quality by their peak share of the input limit, per agent, model and metric.

    `since` and `until` apply to a run's end. Without `since`, it covers the seven days before `until`.
    Hard tasks both fill windows and fail, so a fall is an association, not a cause.
    """
    return context_quality(store, query, limits)


def context_quality(store: Store, query: ContextQualityQuery, limits: Values) -> ContextQuality:
    start, end = time_range(query.since, query.until)
    if query.since is None:
        start = max(0, min(end, store.clock.now()) - _DEFAULT_PERIOD)
    rows = store.rows(
        """
        SELECT agent, model, metric, groupArray((band, runs, total)) FROM (
            SELECT agent, model, measured.1 AS metric, count() AS runs, sum(measured.2) AS total,
                toUInt8(least(floor(measures['context_share'] * {bands:UInt8}), {bands:UInt8} - 1)) AS band
            FROM runs ARRAY JOIN arrayConcat(
                arrayMap((k, v) -> (concat('score:', k), v), mapKeys(scores), mapValues(scores)),
                arrayFilter(x -> outcome != 'unknown', [('success', toFloat64(outcome = 'ok'))])
            ) AS measured
            WHERE hour >= {hour:UInt32} AND ended_at >= {start:Int64} AND ended_at < {end:Int64}
                AND state != 'open' AND mapContains(measures, 'context_share')
                AND measures['model_changed'] = 0 AND measures['environment_failure'] = 0
                AND ({agent:String} = '' OR agent = {agent:String})
                AND ({model:String} = '' OR model = {model:String})
            GROUP BY agent, model, metric, band
        ) GROUP BY agent, model, metric ORDER BY sum(runs) DESC, agent, model, metric LIMIT {most:UInt32}
        """,
        {
            "bands": BANDS,
            # Spans are seen after they end, but a long run is first seen well before its own end.
            "hour": max(0, start - DAY) // HOUR,
            "start": start,
            "end": end,
            "agent": query.agent or "",
            "model": query.model or "",
            "most": _MOST_CURVES + 1,
        },
        limits,
    )
    curves = [
        _curve(agent, model, metric, [Band(*band) for band in sorted(bands)])
        for agent, model, metric, bands in rows[:_MOST_CURVES]
    ]
    return ContextQuality(curves=curves, truncated=len(rows) > _MOST_CURVES)


def _curve(agent: str, model: str, metric: str, bands: list[Band]) -> ContextCurve:
    return ContextCurve(
        agent=agent,
        model=model,
        metric=metric,
        runs=sum(band.runs for band in bands),
        falls_from=falls_from(bands),
        bands=[_band(band) for band in bands],
    )


def _band(band: Band) -> ContextBand:
    low, high = interval(band.total, band.runs)
    return ContextBand(
        share_from=band.index / BANDS,
        share_to=(band.index + 1) / BANDS,
        runs=band.runs,
        quality=band.total / band.runs,
        low=low,
        high=high,
    )
