"""The check that an agent calls between its steps."""

import logging
from collections.abc import Callable

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from fleetlens_guard._client import Endpoint
from fleetlens_guard._current import current_span
from fleetlens_guard._watcher import Watcher

_LOG = logging.getLogger("fleetlens_guard")

_STOP_SPAN = "fleetlens.stop"
"""A span with this name tells Fleetlens when the agent learned of the stop."""
_WHOLE_TRACE = 0  # no span has this id


class RunStopped(RuntimeError):  # noqa: N818 - a stop is not an error
    """Fleetlens said to stop the run `trace_id`. `reason` is `loop`, `ceiling` or `responder`."""

    # Fleetlens knows the exception by this full name. It is a RuntimeError so that LangGraph does not retry.
    __module__ = "fleetlens_guard"

    def __init__(self, trace_id: str, reason: str) -> None:
        super().__init__(trace_id, reason)
        self.trace_id = trace_id
        self.reason = reason

    def __str__(self) -> str:
        return f"Fleetlens stopped run {self.trace_id} ({self.reason})"


class Guard:
    """Watches the runs of this process. Make one, after OpenTelemetry is set up.

    `url` is that of the Fleetlens API, and `token` needs the `verdict` scope. The guard asks about the open
    runs every `interval` seconds, until `tracer_provider` (by default the global one) shuts down.
    """

    def __init__(
        self,
        url: str,
        token: str | None = None,
        *,
        on_stop: Callable[[RunStopped], object] | None = None,
        interval: float = 1.0,
        tracer_provider: trace.TracerProvider | None = None,
    ) -> None:
        provider = tracer_provider or trace.get_tracer_provider()
        if not isinstance(provider, TracerProvider):
            raise ValueError(
                "Guard needs the OpenTelemetry SDK's TracerProvider. Pass it as tracer_provider, or call"
                " trace.set_tracer_provider() first."
            )
        if not 0 < interval <= 3600:
            raise ValueError("interval must be above 0 and at most 3600 seconds.")
        self._on_stop = on_stop
        self._tracer = provider.get_tracer("fleetlens_guard")
        self._watcher = Watcher(Endpoint(url, (token or "").strip()), interval)
        self._warned = False
        provider.add_span_processor(self._watcher)

    def check(self) -> None:
        """Raise `RunStopped` if the caller's run should stop, or pass it to `on_stop` if that was given.

        This reads only memory. A loop's stop reaches only the code that runs beneath the looping span.
        """
        span = current_span()
        if span is None:
            self._warn_of_no_run()
            return
        self._watcher.watch(span)  # it may have started before the guard, or before a fork
        trace_id = span.get_span_context().trace_id
        if (known := self._watcher.stops.get(trace_id)) is None:
            return
        stop, marked = known
        reached = stop.span_ids.intersection(self._watcher.lineage(span)) if stop.span_ids else {_WHOLE_TRACE}
        if not reached:
            return
        if not reached <= marked:
            marked.update(reached)
            parent = trace.set_span_in_context(span)
            self._tracer.start_span(_STOP_SPAN, parent, attributes={"fleetlens.reason": stop.reason}).end()
        stopped = RunStopped(trace.format_trace_id(trace_id), stop.reason)
        if self._on_stop is None:
            raise stopped
        self._on_stop(stopped)

    def _warn_of_no_run(self) -> None:
        if not self._warned:
            self._warned = True
            _LOG.warning(
                "check() was called outside any span, so it cannot tell which run to stop."
                " Call it inside the run's span, or inside a LangGraph node."
            )
