"""The sampler's decision to keep or drop a trace, and requests to keep one."""

from enum import StrEnum

from fleetlens_core.model import Row


class Reason(StrEnum):
    PINNED = "pinned"
    RULE = "rule"
    FINDING = "finding"
    FAILED = "failed"
    FAILING_SCORE = "failing_score"
    ORPHANS = "orphans"
    INCOMPLETE = "incomplete"
    COHORT_EXAMPLE = "cohort_example"
    COHORT_CONTROL = "cohort_control"
    COST_OUTLIER = "cost_outlier"
    TOKEN_OUTLIER = "token_outlier"
    LATENCY_OUTLIER = "latency_outlier"
    NEW_VALUE = "new_value"
    BASELINE = "baseline"
    """The random sample of all traces, at `sampling.baseline_rate`. It does not use the learned baselines."""


class Verdict(Row, kw_only=True):
    """Whether a trace is kept, and why.

    A trace usually gets its first verdict when it closes. An open trace can have one if a pin or a finding
    asked to keep it, or if it had closed and was then reopened by a late span.
    """

    trace_id: str
    first_seen: int
    kept: bool
    reason: Reason
    """The reason that gave the trace its highest chance of being kept, even if it was then dropped."""
    rule: str = ""
    """The name of the sampling rule, if `reason` is `rule`."""
    threshold: int = 0
    """That chance, as a 56-bit rejection threshold (see `tracestate.py`)."""
    weight: float = 1.0
    """How many traces this kept trace represents."""
    consistent: bool = True
    """True if the trace's own random value decided. Only then may `threshold` be written to `tracestate`."""
    final: bool = False
    """Set by the sweep, once some of the trace's spans have left the hot window. The sampler then does not
    decide again. Only a keep that a sampler was already deciding can replace a final drop."""
    closed: bool = True
    spans: int = 0
    run_version: int = 0
    """The version of the run summary that the decision was based on."""
    version: int = 0
    batch_id: str = ""


class Pin(Row, kw_only=True):
    """A request to keep a trace. Pins are published on the findings stream."""

    trace_id: str
    reason: Reason = Reason.PINNED
    revision: int = 0
    """Of the rows with the same trace and reason, the one with the highest revision is current."""
    withdrawn: bool = False
    batch_id: str = ""
