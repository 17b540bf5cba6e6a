"""Published per-task outcomes of real models, as input for the release gate."""

from pathlib import Path

import polars as pl

from fleetlens_analytics.cohorts.compare.gate import Question, compare
from fleetlens_analytics.cohorts.compare.report import Comparison

_MARCH, _JUNE = "gpt-4-0314", "gpt-4-0613"


def runs_by_arm(data: Path) -> dict[str, pl.DataFrame]:
    """Return a frame of runs for each arm, which is one model or agent set-up in an experiment."""
    labels = pl.read_ndjson(data / "runs" / "cohorts" / "labels.jsonl", infer_schema_length=None)
    runs = labels.select(
        "arm",
        "trace_id",
        pl.col("task_id").alias("label:task_id"),
        pl.col("category").alias("dimension:task_category"),
        pl.col("success").cast(pl.Float64).alias("score:success"),
        session_id=pl.lit(""),
        environment_failure=False,
    )
    return {arm: part for (arm,), part in runs.partition_by("arm", as_dict=True).items()}


def compare_gpt4_versions(by_arm: dict[str, pl.DataFrame]) -> Comparison:
    """Compare GPT-4 of June 2023 with GPT-4 of March 2023."""
    runs = pl.concat([by_arm[_MARCH], by_arm[_JUNE]]).with_columns(candidate=pl.col("arm") == _JUNE)
    return compare(runs, Question({"model": _MARCH}, {"model": _JUNE}))
