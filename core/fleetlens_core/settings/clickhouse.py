"""Settings for ClickHouse: the connection, how long rows are kept, and limits on queries."""

from datetime import timedelta
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import ByteSize, Field, FilePath, SecretStr, field_validator, model_validator

from fleetlens_core.settings.section import Bytes, Duration, Identifier, Section

Period = Annotated[Duration, Field(ge=timedelta(hours=1))]


class ClickHouseSettings(Section):
    url: str | None = None
    """The URL of the server's HTTP interface, such as `https://clickhouse:8443`. If null, Fleetlens runs
    an embedded database in `data_dir`."""
    user: str = "default"
    """The ClickHouse user, who must be allowed to create the database and its tables."""
    password: SecretStr = SecretStr("")
    """The password of that user."""
    database: Identifier = "fleetlens"
    """The name of the database. Fleetlens creates it if it does not exist."""
    cluster: Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]*$")] | None = None
    """The cluster to shard and replicate over, as named in `system.clusters`. Leave it null for a single
    server or ClickHouse Cloud."""
    ca_file: FilePath | None = None
    """The certificates to trust for an `https` URL, instead of the system's certificates."""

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
            raise ValueError("cluster needs url: the embedded database cannot be a cluster")
        return self


class RetentionSettings(Section):
    spans: Period = timedelta(days=30)
    """How long the spans of kept traces are stored, counted from when they leave `sampling.hot_window`."""
    steps: Period = timedelta(days=7)
    """How long steps are stored. A step is the small record that is made of every span. After a run's
    steps have expired, only new scores can change the run."""
    runs: Period = timedelta(days=90)
    """How long run summaries are stored, with their scores and sampling verdicts."""
    findings: Period = timedelta(days=90)
    """How long findings are stored, counted from their last change."""
    incidents: Period = timedelta(days=365)
    """How long incidents and their notes are stored, counted from their last change."""
    deliveries: Period = timedelta(days=30)
    """How long notifications and their delivery attempts are stored."""


class QuerySettings(Section):
    # The minimum is one second, because ClickHouse treats a limit of 0 as no limit.
    timeout: Annotated[Duration, Field(ge=timedelta(seconds=1))] = timedelta(seconds=10)
    """How long one statement may run for the API or a page. The default is ten times what a list should
    take."""
    memory: Bytes = ByteSize(1 << 30)
    """How much memory one such statement may use. The embedded database runs in the same process as
    ingest, so they compete for memory."""

    def limits(self) -> dict[str, int]:
        """Return these limits as ClickHouse settings for one statement."""
        return {"max_execution_time": int(self.timeout.total_seconds()), "max_memory_usage": int(self.memory)}
