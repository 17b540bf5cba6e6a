"""Settings for tokens and TLS, which control who may use the ports."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, FilePath, model_validator

from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings.section import Bytes, Section


class Scope(StrEnum):
    INGEST = "ingest"
    SCORE = "score"
    READ = "read"
    RESPOND = "respond"
    VERDICT = "verdict"
    ADMIN = "admin"


_Values = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256)]], Field(min_length=1, max_length=1000)
]
Where = dict[Literal["agent", "service", "environment", "tenant"], _Values]


class TokenSettings(Section):
    name: Annotated[str, Field(min_length=1, max_length=100)] | None = None
    """The name that is recorded with the token's actions. If null, its variable or file name is used."""
    scopes: list[Scope] = Field(min_length=1)
    """What the token allows. `admin` includes all other scopes."""
    file: Path | None = None
    """A file that contains the token. Fleetlens reads the file again when it changes."""
    env: str | None = None
    """An environment variable that contains the token."""
    where: Where = {}
    """Limits the token to runs with one of these values, as in `{tenant: [acme]}`. The keys are `agent`,
    `service`, `environment` and `tenant`. If there are several, all must hold."""
    bytes_per_second: Bytes | None = None
    """The most that the token may add to each collector's spool, uncompressed. Over that, it is asked to
    retry. It needs `name`, and tokens with the same name share it."""

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if (self.file is None) == (self.env is None):
            raise ValueError("give exactly one of file and env")
        if self.bytes_per_second and not self.name:
            raise ValueError("a token with bytes_per_second needs a name")
        return self

    @property
    def recorded_name(self) -> str:
        return self.name or f"token {self.file.name if self.file else self.env}"

    def read(self) -> str:
        try:
            text = self.file.read_text("utf-8-sig") if self.file else os.environ.get(self.env or "", "")
        except (OSError, UnicodeError) as error:
            raise FleetlensError(f"Cannot read the token file {self.file}: {error}.") from error
        if not text.strip():
            raise FleetlensError(f"The token in {self.file or self.env} is missing or empty.")
        return text.strip()


class TlsSettings(Section):
    cert_file: FilePath
    """The certificate chain of the OTLP receivers, in PEM format."""
    key_file: FilePath
    """The private key of that certificate."""
    client_ca_file: FilePath | None = None
    """If set, senders must present a client certificate signed by an authority in this file."""


class AccessSettings(Section):
    tokens: list[TokenSettings] = []
    """The bearer tokens that are accepted. If there are none, every request is allowed, and `host` must be
    a loopback address."""
    shared_services: list[Annotated[str, Field(min_length=1, max_length=256)]] = []
    """Services that every team's traces may pass through, such as a gateway or a database. For `where`, their
    spans belong to whoever owns the spans around them. A change applies to runs as they are analysed."""
    allow_anonymous: bool = False
    """Allow `host` to be a non-loopback address even though there are no tokens."""
    allowed_hosts: list[str] = []
    """Extra names that are accepted in the `Host` header when there are no tokens. If empty, any name is
    accepted, unless `host` is a loopback address."""
    tls: TlsSettings | None = None
    """TLS for the OTLP receivers. Fleetlens reads the files again when they change."""
