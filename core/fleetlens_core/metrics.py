"""The Prometheus metrics that every stage shares. A stage's own metrics live beside it."""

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
    """The age is worked out at each scrape, so it keeps growing while the stage is stuck. None: no work."""
    LAG.labels(stage).set_function(
        lambda: 0 if waiting_since is None else max(0, clock.now() - waiting_since) / SECOND
    )
