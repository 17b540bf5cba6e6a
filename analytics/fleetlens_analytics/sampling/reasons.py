"""The built-in reasons for keeping a finished trace."""

from collections.abc import Iterator

from fleetlens_core.clock import SECOND
from fleetlens_core.model.norm import Norm, Quantiles
from fleetlens_core.model.run import Outcome, Run, State
from fleetlens_core.model.verdict import Reason

# An outlier is past the 99th percentile and also this many times the median, so that an agent
# whose runs are all alike has none.
_TIMES_THE_MEDIAN = 2
# A burst of outliers lifts the 99th percentile to itself, so this many times the 90th also counts.
_TIMES_THE_90TH = 3


def reasons(run: Run, norm: Norm | None) -> Iterator[Reason]:
    if run.finding_kinds:
        yield Reason.FINDING
    if run.outcome is Outcome.FAILED:
        yield Reason.FAILED
    if run.failing_score:
        yield Reason.FAILING_SCORE
    if run.state is State.INCOMPLETE:
        yield Reason.ORPHANS if run.has_root else Reason.INCOMPLETE
    if norm and run.is_run:
        if _is_outlier(run.cost_usd, norm.cost_usd):
            yield Reason.COST_OUTLIER
        if _is_outlier((run.input_tokens or 0) + (run.output_tokens or 0), norm.tokens):
            yield Reason.TOKEN_OUTLIER
        if _is_outlier((run.ended_at - run.started_at) / SECOND, norm.seconds):
            yield Reason.LATENCY_OUTLIER


def _is_outlier(value: float | None, usual: Quantiles | None) -> bool:
    if value is None or usual is None:
        return False
    return value > max(min(usual.p99, _TIMES_THE_90TH * usual.p90), _TIMES_THE_MEDIAN * usual.p50)
