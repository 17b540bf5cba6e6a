"""What the receivers accept, and the spool behind them."""

from datetime import timedelta
from typing import Annotated, Self

from pydantic import ByteSize, Field, model_validator

from fleetlens_core.settings.section import Bytes, Duration, Section

_MIB = 2**20
_Timeout = Annotated[Duration, Field(gt=timedelta(0))]


class LimitSettings(Section):
    request_bytes: Bytes = Field(default=ByteSize(64 * _MIB), le=1024 * _MIB)
    """The largest request, before and after decompression. The default is the one that OTLP recommends."""
    request_spans: int = Field(default=250_000, ge=1)
    """The most spans, or log records, in one request. SDKs send 512 at a time, and the Collector 8,192."""
    in_flight_bytes: Bytes = ByteSize(256 * _MIB)
    """Request bytes held in memory and not yet acknowledged. Beyond it senders are asked to retry."""
    value_bytes: Bytes = ByteSize(_MIB)
    """A longer attribute value is cut, with a marker. The default holds about 250,000 tokens of text."""
    header_timeout: _Timeout = timedelta(seconds=10)
    """Time for a TLS handshake, for a new gRPC connection's settings, and for a request's headers."""
    body_timeout: _Timeout = timedelta(seconds=60)
    """Time for a request's body to arrive, and for a reply to be read. Exporters give up within 30 s."""
    idle_timeout: _Timeout = timedelta(seconds=120)
    """A connection with no request is closed after this. Go's clients close theirs first, after 90 s."""
    connection_age: _Timeout = timedelta(minutes=5)
    """After 90 to 100% of this a client is asked to reconnect, so that new replicas get their share."""

    @model_validator(mode="after")
    def _check_room(self) -> Self:
        if self.in_flight_bytes < self.request_bytes:
            raise ValueError("limits.in_flight_bytes must be at least limits.request_bytes")
        return self


class SpoolSettings(Section):
    max_bytes: Bytes = ByteSize(4096 * _MIB)
    """Acknowledged requests waiting for ClickHouse. Beyond it senders are asked to retry."""
    drain_timeout: Duration = timedelta(seconds=20)
    """How long a stopping process goes on loading. The default fits Kubernetes' 30 s of grace."""
