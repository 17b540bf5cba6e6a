"""Where kept traces are sent on to."""

import os
import re
import ssl
from datetime import timedelta
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import ByteSize, Field, FilePath, SecretStr, field_validator, model_validator

from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings.section import Bytes, Duration, Section

# What both HTTP and gRPC accept.
HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+$")]
_HEADER_VALUE = re.compile(r"[ -~]+")


class ForwardingDestination(Section):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")] = "default"
    """Names it in logs and metrics. Progress is recorded under it, so keep it when the endpoint moves."""
    endpoint: str
    """Such as `http://collector:4317`. `https` means TLS. For HTTP, the path defaults to `/v1/traces`."""
    protocol: Literal["grpc", "http"] = "grpc"
    """OTLP/gRPC, or OTLP/HTTP with protobuf."""
    headers: dict[HeaderName, SecretStr] = {}
    """Sent with each request."""
    headers_env: dict[HeaderName, str] = {}
    """Further headers, as name: the variable that holds the value."""
    compression: Literal["gzip", "none"] = "gzip"
    """Every OTLP server accepts both."""
    ca_file: FilePath | None = None
    """Certificates to trust in place of the default ones."""
    cert_file: FilePath | None = None
    """A client certificate, in PEM."""
    key_file: FilePath | None = None
    """Its private key."""
    timeout: Duration = Field(default=timedelta(seconds=10), gt=timedelta(0))
    """For one request. The default is the SDKs'."""
    request_bytes: Bytes = ByteSize(3 * 2**20)
    """The largest request before compression, unless it is one span. gRPC servers often stop at 4 MiB."""
    placeholders: bool = False
    """Add a marked span for each missing parent, for back ends that hide orphans."""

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
        """Checked here because the HTTP and gRPC libraries quote a bad value in their errors."""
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
    """OTLP endpoints that each receive every kept trace."""

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if len({each.name for each in self.destinations}) < len(self.destinations):
            raise ValueError("give each destination a different name")
        return self
