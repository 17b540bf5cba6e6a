"""Who may use the ports."""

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
    """What the token allows. `admin` includes the others."""
    file: Path | None = None
    """A file that holds the token. It is read again when it changes."""
    env: str | None = None
    """A variable that holds the token."""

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
    """The receivers' certificate chain, in PEM."""
    key_file: FilePath
    """Its private key."""
    client_ca_file: FilePath | None = None
    """If set, senders must show a certificate signed by one of these."""


class AccessSettings(Section):
    tokens: list[TokenSettings] = []
    """With none, every request is allowed and only loopback may be bound."""
    allow_anonymous: bool = False
    """Permit binding another address without tokens."""
    allowed_hosts: list[str] = []
    """Further `Host` names that a port without tokens answers to. Empty: any name, except on loopback."""
    tls: TlsSettings | None = None
    """TLS for the OTLP receivers. The files are read again when they change."""
