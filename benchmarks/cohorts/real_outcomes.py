"""`compare` on real outcomes: GPT-4 in March and June 2023, and random halves of every arm.

python -m benchmarks.cohorts.real_outcomes [--data ../shared/data] [--splits 100]
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np
import polars as pl

from fleetlens_analytics.cohorts.compare.gate import LEVEL, Question, compare

_MARCH, _JUNE = "gpt-4-0314", "gpt-4-0613"


def arms(data):
    """Each arm's runs, as the frames that the gate takes, from the outcomes published with the traces."""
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


def drift(by_arm):
    runs = pl.concat([by_arm[_MARCH], by_arm[_JUNE]]).with_columns(candidate=pl.col("arm") == _JUNE)
    return compare(runs, Question({"model": _MARCH}, {"model": _JUNE}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--splits", type=int, default=100, help="for each arm")
    options = parser.parse_args()
    by_arm = arms(options.data)
    for each in drift(by_arm).metrics[0].categories:
        print(
            f"{each.category}: {each.difference:+.1%} ({each.low:+.1%} to {each.high:+.1%}), {each.direction}"
        )
    rng, verdicts, halves = np.random.default_rng(1000), Counter(), Question({"half": "a"}, {"half": "b"})
    for runs in by_arm.values():
        for _ in range(options.splits):
            split = runs.with_columns(candidate=rng.permutation(len(runs)) % 2 == 0)
            verdicts[compare(split, halves).verdict.value] += 1
    share = verdicts["regression"] / verdicts.total()
    print(
        f"Random halves of {len(by_arm)} arms: {dict(verdicts)};"
        f" {share:.1%} regressions at a level of {LEVEL:.0%}"
    )


if __name__ == "__main__":
    main()
