"""The kinds of problem that Fleetlens reports. Findings and incidents share this list."""

from enum import StrEnum


class Kind(StrEnum):
    # Each of these kinds has one declaration in `fleetlens_analytics.detectors`. Add new detectors here.
    LOOP = "loop"
    CONTEXT_RISK = "context_risk"
    CONTEXT_EXHAUSTED = "context_exhausted"
    COHORT_REGRESSION = "cohort_regression"
    SUSPICIOUS_IMPROVEMENT = "suspicious_improvement"
    ENVIRONMENT_FAULT = "environment_fault"
    PREFIX_BREAK = "prefix_break"
    MODEL_CHANGED = "model_changed"
    FALSE_COMPLETION = "false_completion"
    REWARD_HACKING = "reward_hacking"
    SPLIT_LEAK = "split_leak"
    REPLAY_DIVERGENCE = "replay_divergence"
    DRIFT = "drift"
    CEILING_PASSED = "ceiling_passed"

    # These are incidents without findings. They report missing data, or a problem in Fleetlens itself.
    NO_TRAFFIC = "no_traffic"
    NO_SCORES = "no_scores"
    PIPELINE_FAULT = "pipeline_fault"
    DATA_DAMAGED = "data_damaged"


_INCIDENTS_ONLY = (Kind.NO_TRAFFIC, Kind.NO_SCORES, Kind.PIPELINE_FAULT, Kind.DATA_DAMAGED)

FINDING_KINDS = tuple(kind for kind in Kind if kind not in _INCIDENTS_ONLY)
"""The kinds that a finding can have."""

COHORT_SCAN_KINDS = (Kind.COHORT_REGRESSION, Kind.SUSPICIOUS_IMPROVEMENT)
"""The kinds of finding that the cohort scan makes."""
