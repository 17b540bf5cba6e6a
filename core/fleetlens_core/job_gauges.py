"""Gauges whose values come and go with the jobs that set them, as work moves between replicas."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from prometheus_client import REGISTRY
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector


class GaugeValues:
    """What one group of jobs has set in `JobGauge`s. It is exported between `show` and `hide`."""

    def __init__(self) -> None:
        self.by_series: dict[_Series, Callable[[], float]] = {}

    def show(self) -> None:
        _SHOWN.add(self)

    def hide(self) -> None:
        _SHOWN.discard(self)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Collect here the values that are set in this block, and in threads that copy its context."""
        token = _IN_USE.set(self)
        try:
            yield
        finally:
            _IN_USE.reset(token)


_OF_PROCESS = GaugeValues()
_SHOWN = {_OF_PROCESS}
_IN_USE = ContextVar("gauge_values", default=_OF_PROCESS)


class JobGauge(Collector):
    """A gauge that a job sets. It is used like a `Gauge`.

    A replica runs a second copy of a job for the slots that it has taken over, so `combine` makes one value
    of theirs. When a job is handed over, its value goes with it.
    """

    def __init__(
        self,
        name: str,
        documentation: str,
        labels: Sequence[str] = (),
        combine: Callable[[Iterable[float]], float] = sum,
    ) -> None:
        self._name, self._documentation, self._labelnames, self._combine = (
            name,
            documentation,
            labels,
            combine,
        )
        REGISTRY.register(self)

    def labels(self, *values: str) -> "_Series":
        return _Series(self, values)

    def set(self, value: float) -> None:
        self.labels().set_function(lambda: value)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        found: dict[tuple[str, ...], list[float]] = defaultdict(list, {} if self._labelnames else {(): [0]})
        for values in _SHOWN.copy():
            for series, read in values.by_series.copy().items():
                if series.gauge is self:
                    found[series.labels].append(read())
        family = GaugeMetricFamily(self._name, self._documentation, labels=self._labelnames)
        for labels, each in found.items():
            family.add_metric(labels, self._combine(each))
        yield family


@dataclass(frozen=True)
class _Series:
    gauge: JobGauge
    labels: tuple[str, ...]

    def set_function(self, read: Callable[[], float]) -> None:
        _IN_USE.get().by_series[self] = read
