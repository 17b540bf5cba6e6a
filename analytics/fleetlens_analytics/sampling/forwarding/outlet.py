"""One destination's place in the verdicts, and its deliveries."""

import logging
from collections.abc import Iterable, Iterator, Sequence

from prometheus_client import Counter

from fleetlens_analytics.sampling.forwarding.placeholders import is_placeholder
from fleetlens_analytics.sampling.forwarding.transport import (
    ExportError,
    InvalidError,
    TooLargeError,
    Transport,
    connect,
)
from fleetlens_analytics.sampling.forwarding.unsent import Unsent
from fleetlens_core.clock import SECOND
from fleetlens_core.metrics import SpanStage, count_spans
from fleetlens_core.model.verdict import Verdict
from fleetlens_core.queries.spans import StoredSpan, to_otlp
from fleetlens_core.settings.forwarding import ForwardingDestination
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import Feed, Stream

_LOG = logging.getLogger(__name__)
_REJECTED = Counter(
    "fleetlens_forwarding_rejected_spans", "Spans that a destination refused for good.", ["destination"]
)
_FAILURES = Counter("fleetlens_forwarding_failures", "Requests that will be tried again.", ["destination"])

_MOST_VERDICTS = 5000
# The span ids of a group of traces are held in memory together.
_MOST_TRACES = 500
_MOST_SPANS = 50_000
_LONGEST_BACK_OFF = 30  # seconds, as in the Collector's exporters
_LONGEST_HINT = 300


class Outlet:
    """At least once: spans are recorded as sent after the reply, and the feed moves on after them all."""

    def __init__(self, destination: ForwardingDestination, store: Store) -> None:
        self._destination = destination
        self._headers = destination.read_headers()
        self._store = store
        self._feed = Feed(store, Stream.VERDICTS, f"forwarder:{destination.name}")
        self._transport: Transport | None = None
        self._round: Iterator[bool] | None = None
        self._started = False
        self._failures = 0
        self._retry_at = 0
        self._rejected = _REJECTED.labels(destination.name)
        self._failed = _FAILURES.labels(destination.name)

    def step(self) -> bool:
        """Make at most one delivery. True means that more is waiting."""
        if self._store.clock.now() < self._retry_at:
            return False
        # After any error the round is begun again, and skips what is recorded as sent.
        current, self._round = self._round or self._deliveries(), None
        try:
            if next(current, False):
                self._round = current
        except ExportError as error:
            self._back_off(error)
            return False
        return self._round is not None or self._feed.behind

    def _deliveries(self) -> Iterator[bool]:
        for verdicts in _grouped(self._kept()):
            unsent = Unsent(self._store, self._destination, verdicts)
            for page in unsent.pages():
                waiting = [page]
                while waiting:
                    spans = waiting.pop()
                    if parts := self._deliver(spans):
                        waiting += parts
                    else:
                        unsent.mark_sent(spans)
                    yield True
        self._feed.commit()

    def _kept(self) -> list[Verdict]:
        if not self._started:
            self._feed.start_now_if_new()
            self._started = True
        if not (batch_ids := [manifest.batch_id for manifest in self._feed.poll(_MOST_VERDICTS)]):
            return []
        return self._store.select(
            Verdict,
            "FROM verdicts WHERE batch_id IN {ids:Array(String)} AND kept"
            " ORDER BY first_seen, trace_id, version DESC LIMIT 1 BY trace_id",
            {"ids": batch_ids},
        )

    def _deliver(self, spans: list[StoredSpan]) -> list[list[StoredSpan]]:
        """Gives nothing if the spans are done with, or else the smaller parts to try in their place."""
        request = to_otlp(spans).SerializeToString()
        if len(request) > self._destination.request_bytes and len(spans) > 1:
            return _halves(spans)
        try:
            rejected, cause = min(self._export(request), len(spans)), "partial success"
        except TooLargeError as error:
            if len(spans) > 1:
                return _halves(spans)
            rejected, cause = 1, f"{error}, for a span of {len(request)} bytes"
        except InvalidError as error:
            # A server that also refuses an empty request is wrongly set up, and the data is not at fault.
            self._export(b"")
            if len(trace_ids := sorted({span.trace_id for span in spans})) > 1:
                middle = trace_ids[len(trace_ids) // 2]
                return _halves(spans, sum(span.trace_id < middle for span in spans))
            rejected, cause = len(spans), f"{error}, for trace {trace_ids[0]}"
        if rejected:
            self._rejected.inc(rejected)
            _LOG.warning("%s rejected %d forwarded spans: %s.", self._destination.name, rejected, cause)
        count_spans(SpanStage.FORWARDED, max(sum(not is_placeholder(span) for span in spans) - rejected, 0))
        return []

    def _export(self, request: bytes) -> int:
        self._transport = self._transport or connect(self._destination, self._headers)
        rejected = self._transport.export(request)
        if self._failures:
            _LOG.info("Forwarding to %s works again.", self._destination.name)
        self._failures = 0
        return rejected

    def _back_off(self, error: ExportError) -> None:
        self._failed.inc()
        self._failures += 1
        wait = max(min(2 ** (self._failures - 1), _LONGEST_BACK_OFF), min(error.retry_after, _LONGEST_HINT))
        self._retry_at = self._store.clock.now() + int(wait * SECOND)
        if self._failures.bit_count() == 1:  # ever more rarely as an outage goes on
            _LOG.warning(
                "Cannot forward to %s at %s: %s. Kept traces wait in the store and will be tried again.",
                self._destination.name,
                self._destination.endpoint,
                error,
            )
        # A new connection resolves the name and reads the certificates afresh.
        if self._transport:
            self._transport.close()
            self._transport = None


def _halves(spans: list[StoredSpan], at: int | None = None) -> list[list[StoredSpan]]:
    at = at or len(spans) // 2
    return [spans[at:], spans[:at]]


def _grouped(verdicts: Iterable[Verdict]) -> Iterator[Sequence[Verdict]]:
    group: list[Verdict] = []
    spans = 0
    for verdict in verdicts:
        group.append(verdict)
        spans += verdict.spans
        if len(group) == _MOST_TRACES or spans >= _MOST_SPANS:
            yield group
            group, spans = [], 0
    if group:
        yield group
