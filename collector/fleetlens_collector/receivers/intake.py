"""The steps of a request that gRPC and HTTP share: admit, parse, write to the spool, or refuse."""

import asyncio
import logging
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

from prometheus_client import Counter

from fleetlens_collector.otlp.compression import decompress
from fleetlens_collector.otlp.errors import MalformedError, TooLargeError, UnsupportedError
from fleetlens_collector.otlp.parse import Parsed, parse_request
from fleetlens_collector.receivers.replies import Reason, RefusalError
from fleetlens_collector.receivers.senders import Senders, keep_scores
from fleetlens_collector.receivers.uploads import InFlightBytes, Upload
from fleetlens_collector.record import Record, Signal
from fleetlens_collector.spool.commit import Committer
from fleetlens_collector.spool.directory import SpoolFullError
from fleetlens_collector.spool.segment import encoded_size
from fleetlens_core.clock import Clock
from fleetlens_core.metrics import SpanStage, count_spans
from fleetlens_core.settings import Settings

_LOG = logging.getLogger(__name__)
_REQUESTS = Counter("fleetlens_otlp_requests", "OTLP requests, by how they were answered.", ["outcome"])
_ACCEPTED = _REQUESTS.labels("accepted")
_REFUSED = {reason: _REQUESTS.labels(reason.name.lower()) for reason in Reason}
_REASONS: dict[type[Exception], Reason] = {
    MalformedError: Reason.MALFORMED,
    TooLargeError: Reason.TOO_LARGE,
    UnsupportedError: Reason.UNSUPPORTED,
    SpoolFullError: Reason.UNAVAILABLE,
}
# A body up to this size is parsed on the event loop. That takes a few milliseconds at most, which is not
# worth the switch to another thread.
_INLINE_PROTOBUF_BYTES, _INLINE_JSON_BYTES = 2**19, 2**15
_PARSING_THREADS = 2
_LOG_EVERY_SECONDS = 60


class Intake:
    """A receiver calls `admit` with the headers, fills the upload, and calls `accept`.

    If any of that raises, the receiver calls `refuse`. Everything runs on one event loop, so there are no
    locks.
    """

    def __init__(self, settings: Settings, committer: Committer, clock: Clock) -> None:
        self.request_bytes = settings.limits.request_bytes
        self.limits = settings.limits
        self._settings = settings
        self._committer = committer
        self._clock = clock
        self._senders = Senders(settings, clock)
        self._claims = None
        if any(token.where for token in settings.access.tokens):
            # This imports Polars and Arrow, which the receiving process otherwise does without.
            from fleetlens_collector.receivers.claims import Claims

            self._claims = Claims(settings)
        self._parsers = ThreadPoolExecutor(_PARSING_THREADS, "otlp-parse")
        self._logged_at: dict[Reason, float] = {}
        self._in_flight = InFlightBytes(settings.limits)
        self.stopping = False

    def admit(self, signal: Signal, headers: Mapping[str, str]) -> Upload:
        """Check the headers before any of the body is read. Header names must be in lower case."""
        sender = self._senders.identify(signal, headers)
        if self.stopping:
            raise RefusalError(Reason.UNAVAILABLE, "Fleetlens is stopping.")
        return Upload(self._in_flight, signal, sender)

    async def accept(self, upload: Upload, encoding: str, *, json: bool) -> Parsed:
        """Parse the upload and write it to the spool. The request is on disk when this returns."""
        if upload.sender.allowance:  # so that a sender over its rate costs no parsing
            upload.sender.allowance.check()
        parsed = await self._parse(upload, encoding, json)
        spooled = 0
        try:
            if parsed.items:
                await self._spool(upload, parsed)
            spooled = parsed.items
        finally:
            if upload.signal is Signal.TRACES:
                received = parsed.items + parsed.rejected
                count_spans(SpanStage.RECEIVED, received)
                count_spans(SpanStage.SPOOLED, spooled)
                count_spans(SpanStage.REFUSED, received - spooled)
        _ACCEPTED.inc()
        return parsed

    def refuse(self, error: Exception) -> RefusalError:
        """Count and log a failed request, and return the answer. After an internal error, ask for a retry."""
        expected = isinstance(error, RefusalError) or type(error) in _REASONS
        if isinstance(error, RefusalError):
            refusal = error
        elif expected:
            refusal = RefusalError(_REASONS[type(error)], str(error))
        else:
            refusal = RefusalError(Reason.UNAVAILABLE, "Fleetlens could not handle the request.")
        _REFUSED[refusal.reason].inc()
        now = time.monotonic()
        if now >= self._logged_at.get(refusal.reason, -_LOG_EVERY_SECONDS) + _LOG_EVERY_SECONDS:
            self._logged_at[refusal.reason] = now
            _LOG.warning("Refused an OTLP request: %s", refusal, exc_info=None if expected else error)
        return refusal

    async def close(self) -> None:
        await self._committer.close()
        self._parsers.shutdown(wait=False, cancel_futures=True)

    async def _parse(self, upload: Upload, encoding: str, json: bool) -> Parsed:
        body, where = upload.take_body(), upload.sender.where

        def parse(limit: int) -> Parsed:
            decompressed = decompress(encoding, body, min(limit, self.request_bytes))
            parsed = parse_request(upload.signal, decompressed, json=json, limits=self._settings.limits)
            parsed = keep_scores(parsed) if upload.sender.scores_only else parsed
            if where and self._claims:
                return self._claims.keep_own(upload.signal, parsed, where)
            return parsed

        if not where:  # checking claims takes milliseconds, which other senders must not wait for
            with suppress(TooLargeError):
                return parse(_INLINE_JSON_BYTES if json else _INLINE_PROTOBUF_BYTES)
        return await asyncio.get_running_loop().run_in_executor(self._parsers, parse, self.request_bytes)

    async def _spool(self, upload: Upload, parsed: Parsed) -> None:
        record = Record(
            signal=upload.signal,
            payload=parsed.payload,
            items=parsed.items,
            received_at=self._clock.now(),
            source=upload.sender.source,
        )
        if encoded_size([record]) > self._settings.spool.max_bytes:
            raise TooLargeError(self._settings.spool.max_bytes, "spool.max_bytes")
        # Repairing can make a payload larger. Count at most the limit for one request, so that a request that
        # arrived within that limit can always be accepted.
        upload.resize(min(len(parsed.payload), self.request_bytes))
        allowance = upload.sender.allowance
        with allowance.spending(len(parsed.payload)) if allowance else nullcontext():
            await self._committer.commit(record)
