"""Runs the release gate on real outcomes: GPT-4 in March and June 2023, and random halves of every arm.

python -m benchmarks.cohorts.real_outcomes [--data ../shared/data] [--splits 100]
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np

from fleetlens_analytics.cohorts.compare.gate import LEVEL, Question, compare
from testkit.real_outcomes import compare_gpt4_versions, runs_by_arm


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--splits", type=int, default=100, help="for each arm")
    options = parser.parse_args()
    by_arm = runs_by_arm(options.data)
    for each in compare_gpt4_versions(by_arm).metrics[0].categories:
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
