"""Settings for when a trace is finished, which traces are kept, and where kept traces are forwarded."""

import os
import re
import ssl
from datetime import timedelta
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    ByteSize,
    Field,
    FilePath,
    NonNegativeInt,
    PositiveInt,
    SecretStr,
    field_validator,
    model_validator,
)

from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings.section import Bytes, Duration, Section, Share

RULE_FIELDS = (
    "name",
    "state",
    "outcome",
    "failure",
    "session_id",
    "is_run",
    "spans",
    "orphans",
    "llm_calls",
    "failed_llm_calls",
    "tool_calls",
    "input_tokens",
    "output_tokens",
    "peak_context_tokens",
    "cost_usd",
    "seconds",
    "finding",
)
"""The run fields that a sampling rule can test. A rule can also test dimensions and `score:<name>`."""


class Bounds(Section):
    above: float | None = None
    """Matches numbers greater than this."""
    below: float | None = None
    """Matches numbers less than this."""

    @model_validator(mode="after")
    def _check_given(self) -> Self:
        if self.above is None and self.below is None:
            raise ValueError("give above, below or both")
        return self


Scalar = bool | int | float | str
Condition = Scalar | list[Scalar] | Bounds


class Rule(Section):
    name: str = Field(min_length=1)
    """The name that is shown as the reason for keeping or dropping a trace."""
    action: Literal["keep", "drop"]
    """What to do with a trace that meets every condition: `keep` or `drop`."""
    rate: Share = 1.0
    """For a `keep` rule, the share of matching traces that is kept."""
    when: dict[str, Condition] = {}
    """Conditions on run fields, dimensions and scores. Each is a value, a list of values, or bounds."""
    attributes: dict[str, Condition] = {}
    """Conditions on span or resource attributes. Each must be met by at least one span of the trace."""


class SamplingSettings(Section):
    baseline_rate: Share = 0.05
    """The share of ordinary traces that is kept, when there is no other reason to keep them."""
    by_session: bool = False
    """Make the random choice once per session instead of once per trace, so that conversations are kept
    whole."""
    rules: list[Rule] = []
    """Your own rules. They are tried in order, before the built-in reasons, and the first match decides."""
    cap_per_minute: PositiveInt = 100
    """How many traces a minute are always kept for each built-in reason and agent. Above this number the
    chance of keeping a trace falls, so that about twice as many are kept in total."""
    first_runs: NonNegativeInt = 3
    """How many runs are kept for each dimension value that has not been seen before."""
    runs_per_incident: Annotated[int, Field(ge=0, le=10_000)] = 300
    """How many bad runs of an incident about a cohort are kept for its regression set, beside those kept for
    other reasons. The default is about what `compare` needs to rule out a loss of 10 points."""
    settle: Duration = timedelta(seconds=30)
    """A trace that has its root span and no missing parents is complete after this long without a new
    span. The default covers several of the SDKs' 5 s export intervals."""
    idle_timeout: Duration = timedelta(minutes=30)
    """A trace that lacks its root span or a parent span is closed as incomplete after this long without a
    new span."""
    hot_window: Duration = timedelta(hours=6)
    """The minimum time for which every span is stored. During this time a dropped trace can still be kept."""
    entry_points: list[str] = []
    """Services whose callers export no spans. In these services, a span with a remote parent counts as a
    root span."""


# These are the header names and values that both HTTP and gRPC accept.
HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+$")]
_HEADER_VALUE = re.compile(r"[ -~]+")


class ForwardingDestination(Section):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")] = "default"
    """The name used in logs and metrics. Progress is saved under this name, so keep it when the endpoint
    changes."""
    endpoint: str
    """The OTLP endpoint, such as `http://collector:4317`. Use `https` for TLS. With `protocol: http`, the
    default path is `/v1/traces`."""
    protocol: Literal["grpc", "http"] = "grpc"
    """`grpc` for OTLP/gRPC, or `http` for OTLP/HTTP with protobuf."""
    headers: dict[HeaderName, SecretStr] = {}
    """Headers to send with each request."""
    headers_env: dict[HeaderName, str] = {}
    """More headers, as `header name: environment variable that contains the value`."""
    compression: Literal["gzip", "none"] = "gzip"
    """`gzip` or `none`. Every OTLP server accepts both."""
    ca_file: FilePath | None = None
    """The certificates to trust instead of the default ones."""
    cert_file: FilePath | None = None
    """A client certificate, in PEM format."""
    key_file: FilePath | None = None
    """The private key of the client certificate."""
    timeout: Duration = Field(default=timedelta(seconds=10), gt=timedelta(0))
    """The time limit for one request. The default is the same as in the OpenTelemetry SDKs."""
    request_bytes: Bytes = ByteSize(3 * 2**20)
    """The maximum size of a request before compression. A single larger span is still sent. The default
    stays under 4 MiB, which is the limit of many gRPC servers."""
    placeholders: bool = False
    """Add a placeholder span for each missing parent. Use this for back ends that hide spans whose parent
    is missing."""

    @field_validator("endpoint")
    @classmethod
    def _check_endpoint(cls, endpoint: str) -> str:
        url = urlsplit(endpoint)
        if url.scheme not in ("http", "https") or not url.hostname or re.search(r"[^!-~]", endpoint):
            raise ValueError("must be a URL such as http://collector:4317 or https://otlp.example.com")
        if url.username or url.password or url.query:
            raise ValueError("cannot hold credentials or a query; give secrets as headers")
        if url.port == 0:
            raise ValueError("cannot have port 0")
        return endpoint

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        url = urlsplit(self.endpoint)
        if self.protocol == "grpc" and url.path.strip("/"):
            raise ValueError("a gRPC endpoint has no path; remove it, or set protocol: http")
        if (self.cert_file is None) != (self.key_file is None):
            raise ValueError("give both cert_file and key_file, or neither")
        if self.ca_file or self.cert_file:
            if url.scheme != "https":
                raise ValueError("certificates need an https endpoint")
            try:
                self.tls_context()
            except OSError as error:
                raise ValueError(f"cannot load ca_file, cert_file and key_file as PEM: {error}") from None
        return self

    def tls_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.ca_file)
        if self.cert_file:
            context.load_cert_chain(self.cert_file, self.key_file, password="")
        return context

    def read_headers(self) -> dict[str, str]:
        """Return all headers, with lower-case names.

        Values are checked here because the HTTP and gRPC libraries would quote a bad value, which may be a
        secret, in their error messages.
        """
        values = {name: value.get_secret_value() for name, value in self.headers.items()}
        values.update((name, os.environ.get(variable, "")) for name, variable in self.headers_env.items())
        for name, value in values.items():
            if not _HEADER_VALUE.fullmatch(value.strip()):
                source = f" (from {self.headers_env[name]})" if name in self.headers_env else ""
                raise FleetlensError(
                    f"The header {name}{source} of the forwarding destination {self.name!r}"
                    " must be one line of ASCII, and not empty."
                )
        return {name.lower(): value.strip() for name, value in values.items()}


class ForwardingSettings(Section):
    destinations: list[ForwardingDestination] = []
    """OTLP endpoints to forward to. Each one receives every kept trace."""

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if len({each.name for each in self.destinations}) < len(self.destinations):
            raise ValueError("give each destination a different name")
        return self
