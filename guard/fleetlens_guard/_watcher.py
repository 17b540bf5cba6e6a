"""Follows the open spans of the process, and asks Fleetlens about their runs from one background thread."""

import logging
import os
import random
import threading
import weakref
from contextlib import closing
from dataclasses import dataclass

from opentelemetry import context, trace
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor

from fleetlens_guard._client import MAX_RUNS_PER_REQUEST, Client, Endpoint

_LOG = logging.getLogger("fleetlens_guard")

_MAX_SPANS = 100_000
_MAX_STOPS = 50_000
_LONGEST_RETRY_SECONDS = 15.0


@dataclass
class Stop:
    reason: str
    marked: bool = False
    """True once the run's trace shows the stop."""


class Watcher(SpanProcessor):
    """The agent's threads never wait for the background thread: they share only single dict operations."""

    def __init__(self, endpoint: Endpoint, interval: float) -> None:
        self.stops: dict[int, Stop] = {}
        """By trace id, oldest first. Only the background thread adds and removes entries."""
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
        """Return False if there was no run to ask about."""
        spans = (reference() for reference in self._open.valuerefs())
        traces = {span.get_span_context().trace_id for span in spans if span and span.is_recording()}
        wanted = [each for each in traces if each not in self.stops]
        for start in range(0, len(wanted), MAX_RUNS_PER_REQUEST):
            for trace_id, reason in client.reasons_to_stop(wanted[start : start + MAX_RUNS_PER_REQUEST]):
                self.stops[trace_id] = Stop(reason)
                if len(self.stops) > _MAX_STOPS:
                    del self.stops[next(iter(self.stops))]
        return bool(wanted)
