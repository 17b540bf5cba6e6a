"""Closed runs, read from `summaries` as the frames that the scan takes."""

from collections.abc import Sequence

import polars as pl

from fleetlens_analytics.cohorts.history import DIMENSION, KNOWN, MOST_SCORES
from fleetlens_analytics.cohorts.metrics import (
    ENVIRONMENT_FAILED,
    METRICS,
    MODEL_CHANGED,
    SCORE,
)
from fleetlens_core.clock import DAY, HOUR
from fleetlens_core.store import Store, Values

_RESTORED_DAYS = 30
_SHARES = 1 << 20


# A run that its environment failed, or whose model was swapped, says nothing of any cohort's quality.
_UNCREDITED = f"{ENVIRONMENT_FAILED} OR {MODEL_CHANGED}"
_METRICS = ", ".join(
    f"toFloat64(if({_UNCREDITED}, NULL, {metric.sql})) AS `metric:{name}`"
    for name, metric in METRICS.items()
    if metric.scanned
)
_COLUMNS = f"""
    trace_id, session_id, version, started_at, ended_at, first_closed, last_seen, inserted_at,
    CAST(mapKeys(dimensions), 'Array(String)') AS dimension_names,
    CAST(mapValues(dimensions), 'Array(String)') AS dimension_values,
    CAST(if({_UNCREDITED}, [], mapKeys(scores)), 'Array(String)') AS score_names,
    if({_UNCREDITED}, [], mapValues(scores)) AS score_values,
    arrayMax(JSONExtract(score_details, 'Array(Tuple(scored_at Int64))').1) AS scored_at,
    {_METRICS}
"""
_CLOSED = "is_run AND state != 'open'"


def in_batches(store: Store, batch_ids: Sequence[str]) -> pl.DataFrame:
    sql = f"SELECT {_COLUMNS} FROM summaries WHERE batch_id IN {{ids:Array(String)}} AND {_CLOSED}"
    return _read(store, sql, {"ids": list(batch_ids)})


def closed_before(store: Store, instant: int, most: int) -> pl.DataFrame:
    """At most about `most` runs. The room is shared between bands of age, and whole sessions are drawn."""
    newest = store.scalar("SELECT max(hour) FROM summaries")
    band = "roundDown(greatest(toInt64({newest:UInt32}) - hour, 0), [0, 2, 12, 72])"
    where = f"hour >= {{oldest:UInt32}} AND {_CLOSED} AND first_closed <= {{instant:Int64}}"
    values = {"newest": newest, "oldest": max(newest - _RESTORED_DAYS * DAY // HOUR, 0), "instant": instant}
    sizes = store.rows(
        f"SELECT {band} AS b, count() AS n FROM runs WHERE {where} GROUP BY b ORDER BY n", values
    )
    bands, shares, room = [-1], [0], most
    for done, (age, size) in enumerate(sizes):
        quota = min(size, room // (len(sizes) - done))
        bands.append(age)
        shares.append(_SHARES * quota // size)
        room -= quota
    drawn = (
        f"halfMD5(if(session_id = '', trace_id, concat(session_id, toString(hour)))) % {_SHARES}"
        f" < {{shares:Array(UInt32)}}[indexOf({{bands:Array(Int64)}}, {band})]"
    )
    sql = f"SELECT {_COLUMNS} FROM runs WHERE {where} AND {drawn} LIMIT {{most:UInt64}}"
    return _read(store, sql, {**values, "bands": bands, "shares": shares, "most": 2 * most})


def _read(store: Store, sql: str, values: Values) -> pl.DataFrame:
    rows = store.frame(sql, values)
    if rows.is_empty():
        return rows
    rows = rows.sort("version").unique("trace_id", keep="last", maintain_order=True)
    # Nothing happens after it has arrived. A sender whose clock is ahead is moved back to that.
    ahead = (pl.col("ended_at") - pl.col("last_seen")).clip(lower_bound=0)
    rows = rows.with_columns(pl.col("started_at", "ended_at", "scored_at") - ahead)
    dimensions = spread(rows, "dimension", DIMENSION, None)
    scores = spread(rows, "score", SCORE, 4 * MOST_SCORES)
    scored_at = pl.min_horizontal("scored_at", "inserted_at")
    return rows.select(
        "trace_id",
        "session_id",
        pl.min_horizontal("started_at", "ended_at").alias("started_at"),
        "ended_at",
        *(
            pl.col(name).alias(name.removeprefix("metric:"))
            for name in rows.columns
            if name.startswith("metric:")
        ),
        *dimensions,
        *scores,
        *(scored_at.alias(KNOWN + score.name) for score in scores),
    )


def spread(rows: pl.DataFrame, stem: str, prefix: str, most: int | None) -> list[pl.Series]:
    """A column for each of the commonest keys of a map."""
    entries = rows.select(pl.int_range(pl.len()).alias("row"), name=f"{stem}_names", value=f"{stem}_values")
    entries = entries.explode("name", "value").drop_nulls("name")
    groups = sorted(entries.partition_by("name"), key=lambda group: (-len(group), group["name"][0]))[:most]
    blank = pl.repeat(None, len(rows), dtype=entries["value"].dtype, eager=True)
    return [blank.clone().scatter(g["row"], g["value"]).alias(prefix + g["name"][0]) for g in groups]
