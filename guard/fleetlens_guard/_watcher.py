"""Follows the open spans of the process, and asks Fleetlens about their runs from one background thread."""

import logging
import os
import random
import threading
import weakref
from contextlib import closing

from opentelemetry import context, trace
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor

from fleetlens_guard._client import MAX_RUNS_PER_REQUEST, Client, Endpoint, Stop

_LOG = logging.getLogger("fleetlens_guard")

_MAX_SPANS = 100_000
_MAX_STOPS = 50_000
_LONGEST_RETRY_SECONDS = 15.0


class Watcher(SpanProcessor):
    """The agent's threads never wait for the background thread: they share only single dict operations."""

    def __init__(self, endpoint: Endpoint, interval: float) -> None:
        self.stops: dict[int, tuple[Stop, set[int]]] = {}
        """By trace id, oldest first. Only the background thread adds and removes entries.

        The set holds the stopped spans for which the trace already shows the stop."""
        self._endpoint = endpoint
        self._interval = interval
        self._is_shut_down = False
        self._reset()
        if hasattr(os, "register_at_fork"):
            reset = weakref.WeakMethod(self._reset)
            os.register_at_fork(after_in_child=lambda: (method := reset()) and method())

    def _reset(self) -> None:
        """A forked child has no thread, and must not ask about the runs that its parent goes on with."""
        # The references are weak, so a span that is dropped without being ended is forgotten too.
        self._open: weakref.WeakValueDictionary[int, trace.Span] = weakref.WeakValueDictionary()
        self._wake = threading.Event()
        self._started = threading.Lock()  # never released: whoever gets it starts the thread

    def watch(self, span: trace.Span) -> None:
        if span.is_recording() and len(self._open) < _MAX_SPANS:
            self._open.setdefault(span.get_span_context().span_id, span)
        if self._started.acquire(blocking=False):
            try:
                threading.Thread(target=self._run, name="fleetlens-guard", daemon=True).start()
            except RuntimeError as error:
                _LOG.warning("The guard could not start, so no run will be stopped: %s", error)

    def lineage(self, span: trace.Span) -> list[int]:
        """Return the ids of the span and its ancestors, up to the first that is not open in this process."""
        ids = [span.get_span_context().span_id]
        parent = getattr(self._open.get(ids[0], span), "parent", None)
        while parent and parent.span_id not in ids:
            ids.append(parent.span_id)
            parent = getattr(self._open.get(parent.span_id), "parent", None)
        return ids

    def on_start(self, span: trace.Span, parent_context: context.Context | None = None) -> None:
        self.watch(span)

    def on_end(self, span: ReadableSpan) -> None:
        if span.context:
            self._open.pop(span.context.span_id, None)

    def shutdown(self) -> None:
        self._is_shut_down = True
        self._wake.set()

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return True  # the base class returns None, and the provider would then flush no later processor

    def _run(self) -> None:
        # The SDK's exporters set the same key, so that instrumented HTTP clients make no span.
        context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True, context.Context()))
        with closing(Client(self._endpoint)) as client:
            self._ask_until_shutdown(client)

    def _ask_until_shutdown(self, client: Client) -> None:
        jitter = random.Random()  # the agent may have seeded the shared generator
        pause, failing = self._interval, False
        while not (self._is_shut_down or self._wake.wait(pause * jitter.uniform(0.9, 1.1))):
            try:
                asked = self._ask(client)
            except Exception as error:
                client.close()
                if not failing:
                    _LOG.warning("Runs go on unguarded until %s answers: %s", self._endpoint.url, error)
                pause, failing = min(2 * pause, max(_LONGEST_RETRY_SECONDS, self._interval)), True
                continue
            if asked and failing:
                _LOG.info("Fleetlens answers again.")
                pause, failing = self._interval, False

    def _ask(self, client: Client) -> bool:
        """Ask about stopped runs too, as a stop can move or be withdrawn. Return False if none is open."""
        spans = (reference() for reference in self._open.valuerefs())
        traces = list({span.get_span_context().trace_id for span in spans if span and span.is_recording()})
        for start in range(0, len(traces), MAX_RUNS_PER_REQUEST):
            asked = traces[start : start + MAX_RUNS_PER_REQUEST]
            stops = client.stops(asked)
            for trace_id in asked:
                self._update(trace_id, stops.get(trace_id))
        return bool(traces)

    def _update(self, trace_id: int, stop: Stop | None) -> None:
        if stop is None:
            self.stops.pop(trace_id, None)
            return
        _, marked = self.stops.get(trace_id, (None, set[int]()))
        self.stops[trace_id] = stop, marked
        if len(self.stops) > _MAX_STOPS:
            del self.stops[next(iter(self.stops))]
