"""The forwarder job: sends each kept trace to every destination, and retries until that succeeds."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import urlsplit

from prometheus_client import Counter

from fleetlens_analytics.sampling.forwarding.transport import (
    ExportError,
    InvalidError,
    TooLargeError,
    Transport,
    connect,
)
from fleetlens_analytics.sampling.forwarding.unsent import UnsentSpans, is_placeholder
from fleetlens_core.clock import SECOND
from fleetlens_core.errors import FleetlensError
from fleetlens_core.metrics import SpanStage, count_spans
from fleetlens_core.model.slots import ALL_SLOTS, Slots
from fleetlens_core.model.span import StoredSpan
from fleetlens_core.model.span_export import to_otlp
from fleetlens_core.model.verdict import Verdict
from fleetlens_core.queries.verdicts import keeps_in_batches
from fleetlens_core.roles import Role
from fleetlens_core.settings import Settings
from fleetlens_core.settings.sampling import ForwardingDestination
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import Feed, Stream
from fleetlens_core.store.fence import fence_of

_LOG = logging.getLogger(__name__)
_REJECTED = Counter(
    "fleetlens_forwarding_rejected_spans", "Spans that a destination permanently rejected.", ["destination"]
)
_FAILURES = Counter(
    "fleetlens_forwarding_failures", "Failed requests, which will be retried.", ["destination"]
)

_VERDICTS_PER_POLL = 5000
# The span ids of a group of traces are held in memory together.
_TRACES_PER_GROUP = 500
_SPANS_PER_GROUP = 50_000
_MAX_BACK_OFF_SECONDS = 30  # as in the OpenTelemetry Collector's exporters
_MAX_RETRY_AFTER_SECONDS = 300


class Forwarder:
    """Reads its slots' new verdicts and kept spans, sends the spans, and records them in `forwarded`.

    Destinations take turns, and each has its own feed, so a destination that is down does not delay the
    others. For each destination, the job holds the span ids of one group of traces and one page of spans.
    """

    name = "forwarder"
    interval = 2.0

    def __init__(self, settings: Settings, store: Store, slots: Slots = ALL_SLOTS) -> None:
        for destination in settings.forwarding.destinations:
            if _is_own_receiver(destination, settings):
                raise FleetlensError(
                    f"The forwarding destination {destination.name!r} is this process's own OTLP port."
                    " Point it at the Collector or back end that should receive the kept traces."
                )
        self._exporters = [_Exporter(each, store, slots) for each in settings.forwarding.destinations]

    def tick(self) -> bool:
        more_waiting = [exporter.send_next() for exporter in self._exporters]
        return any(more_waiting)


def _is_own_receiver(destination: ForwardingDestination, settings: Settings) -> bool:
    url = urlsplit(destination.endpoint)
    own_hosts = {settings.host}
    if settings.host in ("127.0.0.1", "localhost", "0.0.0.0", "::"):
        own_hosts |= {"127.0.0.1", "localhost"}
    own_ports = settings.otlp_grpc_port, settings.otlp_http_port
    return Role.COLLECTOR in settings.roles and url.hostname in own_hosts and url.port in own_ports


class _Exporter:
    """Sends to one destination.

    Delivery is at least once. Spans are recorded as sent only after the reply, and the feed is committed only
    after all spans of the polled verdicts are recorded.
    """

    def __init__(self, destination: ForwardingDestination, store: Store, slots: Slots) -> None:
        self._destination = destination
        self._slots = slots
        self._headers = destination.read_headers()
        self._store = store
        self._feed = Feed(store, Stream.VERDICTS, f"forwarder:{destination.name}", slots)
        self._transport: Transport | None = None
        self._round: Iterator[bool] | None = None
        """The unfinished work from one poll of the feed."""
        self._started = False
        self._failures = 0
        self._retry_at = 0
        self._rejected = _REJECTED.labels(destination.name)
        self._failed = _FAILURES.labels(destination.name)

    def send_next(self) -> bool:
        """Try to send one page of spans. Return True if more is waiting."""
        if self._store.clock.now() < self._retry_at:
            return False
        # After any error a new round starts, and skips the spans that are recorded as sent.
        current, self._round = self._round or self._start_round(), None
        try:
            if next(current, False):
                self._round = current
        except ExportError as error:
            self._back_off(error)
            return False
        return self._round is not None or self._feed.behind

    def _start_round(self) -> Iterator[bool]:
        """Send the traces from one poll of the feed. Yields after each attempt, to give others a turn."""
        for verdicts in _grouped(self._poll_keeps()):
            unsent = UnsentSpans(self._store, self._destination, verdicts)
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

    def _poll_keeps(self) -> list[Verdict]:
        if not self._started:
            self._feed.start_now_if_new()
            self._started = True
        batches = self._feed.poll(_VERDICTS_PER_POLL)
        return keeps_in_batches(self._store, batches.ids, self._slots) if batches else []

    def _deliver(self, spans: list[StoredSpan]) -> list[list[StoredSpan]]:
        """Send the spans. Return smaller parts to try instead, or [] if they were accepted or rejected."""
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
            # If the server also refuses an empty request, its set-up is wrong and the data is not. This
            # call then raises, and the spans are retried later.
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
        fence_of(self._store).check()
        self._transport = self._transport or connect(self._destination, self._headers)
        rejected = self._transport.export(request)
        if self._failures:
            _LOG.info("Forwarding to %s works again.", self._destination.name)
        self._failures = 0
        return rejected

    def _back_off(self, error: ExportError) -> None:
        self._failed.inc()
        self._failures += 1
        back_off = min(2 ** (self._failures - 1), _MAX_BACK_OFF_SECONDS)
        wait = max(back_off, min(error.retry_after, _MAX_RETRY_AFTER_SECONDS))
        self._retry_at = self._store.clock.now() + int(wait * SECOND)
        if self._failures.bit_count() == 1:  # log only failures 1, 2, 4, 8 and so on
            _LOG.warning(
                "Cannot forward to %s at %s: %s. Kept traces wait in the store and will be tried again.",
                self._destination.name,
                self._destination.endpoint,
                error,
            )
        # Reconnect next time, which resolves the host name and reads the certificates again.
        if self._transport:
            self._transport.close()
            self._transport = None


def _halves(spans: list[StoredSpan], at: int | None = None) -> list[list[StoredSpan]]:
    """The second half comes first, because the caller takes parts from the end of its list."""
    at = at or len(spans) // 2
    return [spans[at:], spans[:at]]


def _grouped(verdicts: Iterable[Verdict]) -> Iterator[Sequence[Verdict]]:
    group: list[Verdict] = []
    spans = 0
    for verdict in verdicts:
        group.append(verdict)
        spans += verdict.spans
        if len(group) == _TRACES_PER_GROUP or spans >= _SPANS_PER_GROUP:
            yield group
            group, spans = [], 0
    if group:
        yield group
