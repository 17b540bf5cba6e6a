"""Whether a trace is kept, and why."""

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


class Verdict(Row, kw_only=True):
    """An open trace has none, unless it is pinned or was closed before."""

    trace_id: str
    first_seen: int
    kept: bool
    reason: Reason
    """What gave the trace its best chance, whether or not that sufficed."""
    rule: str = ""
    """The rule's name, where `reason` is `rule`."""
    threshold: int = 0
    """The 56-bit rejection threshold of that chance."""
    weight: float = 1.0
    """How many traces a kept one stands for."""
    consistent: bool = True
    """Whether the trace's own randomness was compared with `threshold`, so that it may go in `ot=th`."""
    final: bool = False
    """Some of its spans have left the hot window, so nothing can change the verdict."""
    closed: bool = True
    spans: int = 0
    run_version: int = 0
    """The summary that was judged."""
    version: int = 0
    batch_id: str = ""


class Pin(Row, kw_only=True):
    """A request to keep a trace. Published on the findings stream."""

    trace_id: str
    reason: Reason = Reason.PINNED
    batch_id: str = ""
