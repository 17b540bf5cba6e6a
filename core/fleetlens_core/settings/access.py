"""Settings for tokens and TLS, which control who may use the ports."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Self

from pydantic import Field, FilePath, model_validator

from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings.section import Section


class Scope(StrEnum):
    INGEST = "ingest"
    SCORE = "score"
    READ = "read"
    ADMIN = "admin"


class TokenSettings(Section):
    scopes: list[Scope] = Field(min_length=1)
    """What the token allows. `admin` includes all other scopes."""
    file: Path | None = None
    """A file that contains the token. Fleetlens reads the file again when it changes."""
    env: str | None = None
    """An environment variable that contains the token."""

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if (self.file is None) == (self.env is None):
            raise ValueError("give exactly one of file and env")
        return self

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
    allow_anonymous: bool = False
    """Allow `host` to be a non-loopback address even though there are no tokens."""
    allowed_hosts: list[str] = []
    """Extra names that are accepted in the `Host` header when there are no tokens. If empty, any name is
    accepted, unless `host` is a loopback address."""
    tls: TlsSettings | None = None
    """TLS for the OTLP receivers. Fleetlens reads the files again when they change."""
