"""The traces that the tracker holds in memory."""

from collections import OrderedDict
from collections.abc import Container
from dataclasses import dataclass, field

from fleetlens_analytics.detectors.registry import new_screens
from fleetlens_analytics.detectors.screens import RunScreens
from fleetlens_analytics.runs.trace import Trace

_MAX_SHARE_WITHOUT_STEPS = 0.8
_SCREEN_BYTES_PER_STEP, _MAX_SCREEN_BYTES = 100, 4000  # the loop screen remembers the latest words


@dataclass(slots=True)
class TrackedTrace(Trace):
    """A trace, with the state that the tracker needs in order to schedule it."""

    screens: RunScreens = field(default_factory=new_screens)
    indexed: bool = False
    """True once the trace has a row in `trace_index`."""
    cooldown_until: int = 0
    """A huge trace is not revised again before this time."""

    @property
    def other_bytes(self) -> int:
        screens = min(self.screens.steps * _SCREEN_BYTES_PER_STEP, _MAX_SCREEN_BYTES)
        return super(TrackedTrace, self).other_bytes + screens  # `slots=True` breaks a bare `super()`


class Cache:
    """Holds traces within a memory limit.

    Over the limit, the traces that changed longest ago release their steps, which one query can reload.
    Evicting a whole trace costs more, because its next span must restore it. So traces are evicted only when
    they would use most of the limit even without their steps.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._traces: OrderedDict[str, tuple[TrackedTrace, int]] = OrderedDict()
        """Each trace, with its size apart from its steps. The trace that changed longest ago comes first."""
        self._steps: OrderedDict[str, int] = OrderedDict()
        """The size of each trace's steps, in the same order."""
        self._other_bytes = self._step_bytes = 0

    @property
    def bytes(self) -> int:
        return self._other_bytes + self._step_bytes

    @property
    def overfull(self) -> bool:
        """True if traces must be evicted. If this is still True after `trim`, some must be written first."""
        return self._other_bytes > _MAX_SHARE_WITHOUT_STEPS * self._max_bytes

    def get(self, trace_id: str) -> TrackedTrace | None:
        entry = self._traces.get(trace_id)
        return entry[0] if entry else None

    def put(self, trace: TrackedTrace) -> None:
        """Add a trace. Call this again after the trace changes, to update its size."""
        self.evict(trace.id)
        other_bytes = trace.other_bytes
        self._traces[trace.id] = trace, other_bytes
        self._other_bytes += other_bytes
        if trace.step_bytes:
            self._steps[trace.id] = trace.step_bytes
            self._step_bytes += trace.step_bytes

    def evict(self, trace_id: str) -> None:
        if entry := self._traces.pop(trace_id, None):
            self._other_bytes -= entry[1]
            self._step_bytes -= self._steps.pop(trace_id, 0)

    def trim(self, unwritten: Container[str]) -> None:
        """Free memory. A trace with unwritten changes may release its steps, but is never evicted."""
        if self.overfull:
            for trace_id in [each for each in self._traces if each not in unwritten]:
                self.evict(trace_id)
                if not self.overfull:
                    break
        while self._steps and self.bytes > self._max_bytes:
            trace_id, size = self._steps.popitem(last=False)
            self._traces[trace_id][0].release_steps()
            self._step_bytes -= size
