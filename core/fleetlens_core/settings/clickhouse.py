"""Where the tables live and how long their rows last."""

from datetime import timedelta
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import Field, FilePath, SecretStr, field_validator, model_validator

from fleetlens_core.settings.section import Duration, Section

Identifier = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
Period = Annotated[Duration, Field(ge=timedelta(hours=1))]


class ClickHouseSettings(Section):
    url: str | None = None
    """The server's HTTP interface, such as `https://clickhouse:8443`. Null: embedded, in `data_dir`."""
    user: str = "default"
    """The user, who must be able to create the database and its tables."""
    password: SecretStr = SecretStr("")
    """That user's password."""
    database: Identifier = "fleetlens"
    """Created if it does not exist."""
    cluster: Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]*$")] | None = None
    """A name in `system.clusters`, to shard and replicate over. Null: one server, or ClickHouse Cloud."""
    ca_file: FilePath | None = None
    """Certificates to trust for an `https` URL, in place of the system's."""

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        if not url:
            return None
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("must be the server's HTTP interface, such as http://localhost:8123")
        if parts.username or parts.password:
            raise ValueError("give the credentials as clickhouse.user and clickhouse.password")
        return url

    @model_validator(mode="after")
    def _check_cluster(self) -> Self:
        if self.cluster and not self.url:
            raise ValueError("cluster needs url: the embedded engine is one server")
        return self


class RetentionSettings(Section):
    spans: Period = timedelta(days=30)
    """Kept traces, counted from when they leave the hot window."""
    steps: Period = timedelta(days=7)
    """Every span's slim facts. Once a run's steps are gone, only scores can change it."""
    runs: Period = timedelta(days=90)
    """Run summaries with their scores and verdicts."""
    findings: Period = timedelta(days=90)
    """Findings, counted from their last change."""
    incidents: Period = timedelta(days=365)
    """Incidents and their notes, counted from their last change."""
    deliveries: Period = timedelta(days=30)
    """Notifications and the attempts to deliver them."""
