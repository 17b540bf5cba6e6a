"""Compares two cohorts, a baseline and a candidate, and says whether the candidate is worse.

This is the release gate behind `fleetlens compare` and `GET /api/v1/compare`. Read in this order:

- `report.py`: the result.
- `runs.py`: the entry point, which reads both sides' runs from the store.
- `strata.py`: groups similar runs, so that like is compared with like.
- `gate.py`: chooses the gating metrics, and tests each metric.
- `verdict.py`: gives the verdict, and says what it does not cover.
- `sides.py`: suggests which two values of a dimension to compare.

Two words of the public interface have a meaning of their own here. The *baseline* is the cohort to compare
with, not something learned from earlier runs. The *verdict* is the gate's result, not the sampler's decision.
"""
