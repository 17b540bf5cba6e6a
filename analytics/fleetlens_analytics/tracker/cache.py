"""The traces held in memory."""

from collections import OrderedDict
from collections.abc import Container

from fleetlens_analytics.tracker.trace import Trace

_MOST_WITHOUT_STEPS = 0.8


class Cache:
    """Over its limit, the quietest traces give up their steps, which one query brings back when needed.

    Forgetting a trace altogether costs more, since it is then rebuilt at its next span. That happens
    only when the traces would take most of the limit even without their steps.
    """

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._traces: OrderedDict[str, tuple[Trace, int]] = OrderedDict()
        self._steps: OrderedDict[str, int] = OrderedDict()
        self._other_bytes = self._step_bytes = 0

    @property
    def bytes(self) -> int:
        return self._other_bytes + self._step_bytes

    @property
    def overfull(self) -> bool:
        """After `trim`: it can shrink only once some traces have been written."""
        return self._other_bytes > _MOST_WITHOUT_STEPS * self._most_bytes

    def get(self, trace_id: str) -> Trace | None:
        entry = self._traces.get(trace_id)
        return entry[0] if entry else None

    def put(self, trace: Trace) -> None:
        """Call it again whenever the trace has changed."""
        self.forget(trace.id)
        other_bytes = trace.other_bytes
        self._traces[trace.id] = trace, other_bytes
        self._other_bytes += other_bytes
        if trace.step_bytes:
            self._steps[trace.id] = trace.step_bytes
            self._step_bytes += trace.step_bytes

    def forget(self, trace_id: str) -> None:
        if entry := self._traces.pop(trace_id, None):
            self._other_bytes -= entry[1]
            self._step_bytes -= self._steps.pop(trace_id, 0)

    def trim(self, unwritten: Container[str]) -> None:
        if self.overfull:
            for trace_id in [each for each in self._traces if each not in unwritten]:
                self.forget(trace_id)
                if not self.overfull:
                    break
        while self._steps and self.bytes > self._most_bytes:
            trace_id, size = self._steps.popitem(last=False)
            self._traces[trace_id][0].release_steps()
            self._step_bytes -= size
