"""Settings for the collector: limits on what the receivers accept, and the spool."""

from datetime import timedelta
from typing import Annotated, Self

from pydantic import ByteSize, Field, model_validator

from fleetlens_core.settings.section import Bytes, Duration, Section

_MIB = 2**20
_Timeout = Annotated[Duration, Field(gt=timedelta(0))]


class LimitSettings(Section):
    request_bytes: Bytes = Field(default=ByteSize(64 * _MIB), le=1024 * _MIB)
    """The maximum size of a request, both before and after decompression. The default is the size that
    OTLP recommends."""
    request_spans: int = Field(default=250_000, ge=1)
    """The maximum number of spans or log records in one request. SDKs send 512 at a time, and the
    OpenTelemetry Collector sends 8,192."""
    in_flight_bytes: Bytes = ByteSize(256 * _MIB)
    """The maximum total size of requests that are in memory and not yet acknowledged. Above it, senders
    are asked to retry."""
    value_bytes: Bytes = ByteSize(_MIB)
    """An attribute value longer than this is truncated and marked as such. The default holds about 250,000
    tokens of text."""
    header_timeout: _Timeout = timedelta(seconds=10)
    """The time limit for a TLS handshake, for the settings frame of a new gRPC connection, and for a
    request's headers."""
    body_timeout: _Timeout = timedelta(seconds=60)
    """The time limit for a request's body to arrive, and for the sender to read the reply. The default is
    ample, because exporters give up within 30 s."""
    idle_timeout: _Timeout = timedelta(seconds=120)
    """A connection without requests is closed after this long. The default lets Go clients close their
    connections first, which they do after 90 s."""
    connection_age: _Timeout = timedelta(minutes=5)
    """A client is asked to reconnect after 90 to 100% of this time, so that new replicas get their share
    of the traffic."""

    @model_validator(mode="after")
    def _check_in_flight_bytes(self) -> Self:
        if self.in_flight_bytes < self.request_bytes:
            raise ValueError("limits.in_flight_bytes must be at least limits.request_bytes")
        return self


class SpoolSettings(Section):
    max_bytes: Bytes = ByteSize(4096 * _MIB)
    """The maximum disk space for acknowledged requests that are not yet in ClickHouse. Above it, senders
    are asked to retry."""
    drain_timeout: Duration = timedelta(seconds=20)
    """How long a process that is shutting down continues to load the spool into ClickHouse. The default
    fits within Kubernetes' grace period of 30 s."""
