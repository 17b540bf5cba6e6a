"""Totals of run quality, grouped by how much of the context window the runs used."""

from typing import NamedTuple

from fleetlens_core.clock import DAY, HOUR
from fleetlens_core.store import Store, Values


class QualityTotals(NamedTuple):
    agent: str
    model: str
    metric: str
    """`score:<name>`, or `success` for the run's outcome."""
    bands: list[tuple[int, int, float]]
    """For each band that has runs: the band's index, the number of runs, and the sum of their quality."""


def quality_by_context_share(
    store: Store,
    since: int,
    until: int,
    *,
    agent: str,
    model: str,
    band_count: int,
    limit: int,
    limits: Values = None,
) -> list[QualityTotals]:
    """Return totals for the runs that ended in the time range. The groups with the most runs come first.

    An empty `agent` or `model` allows any. Runs whose model changed or whose environment failed are left out,
    because their quality says nothing about the model.
    """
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
        ) GROUP BY agent, model, metric ORDER BY sum(runs) DESC, agent, model, metric LIMIT {limit:UInt32}
        """,
        {
            "bands": band_count,
            # `hour` is when a run was first seen, and a long run is first seen well before it ends.
            "hour": max(0, since - DAY) // HOUR,
            "start": since,
            "end": until,
            "agent": agent,
            "model": model,
            "limit": limit,
        },
        limits,
    )
    return [QualityTotals(*row) for row in rows]
