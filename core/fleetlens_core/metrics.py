"""The Prometheus metrics that all stages share. Each stage defines its own metrics in its own module."""

from collections.abc import Callable, Iterable
from enum import StrEnum

from prometheus_client import REGISTRY, Counter, Metric, generate_latest

from fleetlens_core.clock import SECOND, Clock
from fleetlens_core.job_gauges import JobGauge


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

LAG = JobGauge(
    "fleetlens_lag_seconds", "Age of the oldest work that a stage has not yet done.", ["stage"], combine=max
)

CHILD_METRICS: list[Callable[[], list[Metric]]] = []
"""Each returns the metrics of a child process, which are served as part of this process's."""
_RESOURCES = ("process_cpu_seconds", "process_resident_memory_bytes")


def exposition() -> bytes:
    """Return all metrics in Prometheus's text format."""
    return generate_latest(_WithChildren())


class _WithChildren:
    def collect(self) -> Iterable[Metric]:
        # Later stages are read first, so that no more spans seem to be stored than were spooled.
        families = {family.name: family for family in REGISTRY.collect()}
        for family in (family for read in list(CHILD_METRICS) for family in read()):
            is_served = family.name.startswith("fleetlens_") or family.name in _RESOURCES
            if is_served and (own := families.setdefault(family.name, family)) is not family:
                _merge(own, family)
        return families.values()


def _merge(own: Metric, childs: Metric) -> None:
    """Add up counts and resources. Of two states or times, keep the greater."""
    samples = {(each.name, *sorted(each.labels.items())): each for each in own.samples}
    for each in childs.samples:
        key = (each.name, *sorted(each.labels.items()))
        values = (each.value, samples[key].value if key in samples else 0)
        adds_up = each.name.endswith("_total") or each.name in _RESOURCES
        samples[key] = each._replace(value=sum(values) if adds_up else max(values))
    own.samples = list(samples.values())


def count_spans(stage: SpanStage, spans: int) -> None:
    _SPANS_BY_STAGE[stage].inc(spans)


def report_lag(stage: str, clock: Clock, waiting_since: int | None) -> None:
    """Record when a stage's oldest unfinished work arrived, or None if it has no work.

    The lag is computed at each scrape, so it keeps growing while the stage is stuck.
    """
    LAG.labels(stage).set_function(
        lambda: 0 if waiting_since is None else max(0, clock.now() - waiting_since) / SECOND
    )
