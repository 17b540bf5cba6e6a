"""The Prometheus metrics that all stages share. Each stage defines its own metrics in its own module."""

from enum import StrEnum

from prometheus_client import Counter, Gauge

from fleetlens_core.clock import SECOND, Clock


class SpanStage(StrEnum):
    RECEIVED = "received"
    REFUSED = "refused"
    SPOOLED = "spooled"
    SET_ASIDE = "set_aside"
    STORED = "stored"
    KEPT = "kept"
    EXPIRED = "expired"
    FORWARDED = "forwarded"


_SPANS = Counter("fleetlens_spans", "Spans that have reached each stage of the pipeline.", ["stage"])
_SPANS_BY_STAGE = {stage: _SPANS.labels(stage.value) for stage in SpanStage}

LAG = Gauge("fleetlens_lag_seconds", "Age of the oldest work that a stage has not yet done.", ["stage"])


def count_spans(stage: SpanStage, spans: int) -> None:
    _SPANS_BY_STAGE[stage].inc(spans)


def report_lag(stage: str, clock: Clock, waiting_since: int | None) -> None:
    """Record when a stage's oldest unfinished work arrived, or None if it has no work.

    The lag is computed at each scrape, so it keeps growing while the stage is stuck.
    """
    LAG.labels(stage).set_function(
        lambda: 0 if waiting_since is None else max(0, clock.now() - waiting_since) / SECOND
    )
