"""Keeps the scores of different graders apart, and weights judged runs by their chance of being chosen.

A judge whose model or question has changed is a different grader, though its score keeps its name. The
functions here take the result of a `cohort_runs` query, in which the list columns `score_graders` and
`score_chances` run parallel to `score_names`. Both are null for a score that no judge gave.
"""

from collections.abc import Sequence

import polars as pl

from fleetlens_analytics.cohorts.frames import WEIGHT, map_columns
from fleetlens_analytics.cohorts.metrics import SCORE
from fleetlens_core.settings.judges import JudgeSettings

_LISTS = ("score_names", "score_values", "score_graders", "score_chances")


def of_current_graders(rows: pl.DataFrame, judges: Sequence[JudgeSettings]) -> pl.DataFrame:
    """Remove every judge's scores except those that the configured judges would give now."""
    return _keep_graders(rows, {judge.name: judge.grader for judge in judges})


def of_shared_graders(rows: pl.DataFrame, side: str) -> tuple[pl.DataFrame, list[str]]:
    """Keep, for each judge, only the grader that best covers both sides. Also return warnings.

    `side` names a boolean column. If the sides share no grader, only the scores of one side remain, so that
    the comparison reports the score as not measured.
    """
    if rows.is_empty():
        return rows, []
    entries = _entries(rows, side)
    by_grader = entries.group_by("score_names", "score_graders").agg(
        runs=pl.len(), smaller_side=pl.min_horizontal(pl.col(side).sum(), (~pl.col(side)).sum())
    )
    judged = by_grader.filter(pl.col("score_graders").is_not_null().any().over("score_names"))
    ranked = judged.sort("smaller_side", "runs", "score_graders", descending=True)
    graders, warnings = {}, []
    for group in ranked.partition_by("score_names"):
        name, graders[name], runs, smaller_side = group.row(0)
        if len(group) > 1:
            left_out = f"{group['runs'].sum() - runs:,} scores from its other versions are left out"
            effect = left_out if smaller_side else "no version scored both sides, so it is not compared"
            warnings.append(f"The judge {name} changed its model or question: {effect}.")
    return _keep_graders(rows, graders), sorted(warnings)


def weight_columns(rows: pl.DataFrame) -> list[pl.Series]:
    """Return a column `weight:score:<name>` for each judge: one over the run's chance of being judged."""
    if not rows["score_chances"].explode().is_not_null().any():
        return []
    chances = rows.select(chance_names="score_names", chance_values="score_chances")
    columns = map_columns(chances, "chance", WEIGHT + SCORE)
    return [(1 / column).alias(column.name) for column in columns if column.null_count() < len(column)]


def _entries(rows: pl.DataFrame, *others: str) -> pl.DataFrame:
    """Return a row for each score."""
    lists = rows.select(*_LISTS, *others, row=pl.int_range(pl.len()))
    return lists.explode(*_LISTS).drop_nulls("score_names")


def _keep_graders(rows: pl.DataFrame, graders: dict[str, int | None]) -> pl.DataFrame:
    """Keep a score only if its grader is the one given for its name. The default is no judge."""
    entries = _entries(rows)
    wanted = pl.col("score_names").replace_strict(graders, default=None, return_dtype=pl.UInt32)
    kept = entries.filter(pl.col("score_graders").eq_missing(wanted))
    if len(kept) == len(entries):
        return rows
    numbered = rows.drop(_LISTS).with_columns(row=pl.int_range(pl.len()))
    lists = kept.group_by("row").agg(*_LISTS)
    return numbered.join(lists, on="row", how="left", maintain_order="left").drop("row")
