"""Clients for the embedded engine or a server. This is the only place that tells them apart."""

import importlib.util
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import clickhouse_connect
from clickhouse_connect.driver import Client
from clickhouse_connect.driver.exceptions import ClickHouseError
from urllib3.exceptions import HTTPError

from fleetlens_core.settings import Settings
from fleetlens_core.store import cluster
from fleetlens_core.store.errors import StoreError, translate

STATEMENT_SECONDS = 60
"""The default limit on a statement. Feeds and the sweep rely on no insert taking longer."""

_MOST_CLIENTS = 16
_SESSION: dict[str, Any] = {
    "max_execution_time": STATEMENT_SECONDS,
    "async_insert": 0,
    "output_format_json_quote_64bit_integers": 0,
    "output_format_arrow_compression_method": "none",
    "output_format_arrow_string_as_string": 1,
    "input_format_skip_unknown_fields": 0,
    # Every table's partition follows from its key, so no row has versions in two partitions.
    "do_not_merge_across_partitions_select_final": 1,
}
# The embedded engine shares its cores with the pipeline, and nobody reads its logs or profiles.
_EMBEDDED_SESSION: dict[str, Any] = {
    "input_format_parallel_parsing": 0,
    "output_format_parallel_formatting": 0,
    "query_profiler_real_time_period_ns": 0,
    "query_profiler_cpu_time_period_ns": 0,
    "log_queries": 0,
    "log_processors_profiles": 0,
    "log_profile_events": 0,
}
_SERVER_SESSION: dict[str, Any] = {
    # Whatever the user's profile says: a partial or remembered answer would pass for the whole truth.
    "timeout_overflow_mode": "throw",
    "read_overflow_mode": "throw",
    "result_overflow_mode": "throw",
    "use_query_cache": 0,
    # On ClickHouse Cloud, makes a replica catch up before it answers. A single server ignores it.
    "select_sequential_consistency": 1,
}
_CLUSTER_FRESH_SECONDS = 5  # a replica that joins must soon count towards the quorum


class Connections:
    """A bounded pool. Clients connect on first use, so a process can start while the server is down."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._idle: list[Client] = []
        self._slots = threading.BoundedSemaphore(_MOST_CLIENTS)
        self._connecting = threading.Lock()
        self.cluster: cluster.Cluster | None = None
        """As it was when a client was last borrowed."""
        self._cluster_read_at = 0.0

    @contextmanager
    def borrow(self) -> Iterator[Client]:
        with self._slots:
            client = self._take()
            try:
                if name := self._settings.clickhouse.cluster:
                    self._follow_cluster(client, name)
                yield client
            except (ClickHouseError, OSError) as error:
                raise translate(error) from error
            except HTTPError as error:
                raise StoreError(f"ClickHouse's answer was cut short: {str(error)[:300]}") from error
            finally:
                self._idle.append(client)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _follow_cluster(self, client: Client, name: str) -> None:
        if self.cluster is None or time.monotonic() - self._cluster_read_at > _CLUSTER_FRESH_SECONDS:
            self.cluster = cluster.describe(name, client.query(cluster.SHARDS, {"cluster": name}).result_rows)
            self._cluster_read_at = time.monotonic()
        client.set_client_setting("insert_quorum", self.cluster.replicas)

    def _take(self) -> Client:
        try:
            return self._idle.pop()
        except IndexError:
            with self._connecting:
                return self._connect()

    def _connect(self) -> Client:
        clickhouse = self._settings.clickhouse
        try:
            client = self._server() if clickhouse.url else self._embedded()
            if not client.command(f"EXISTS DATABASE {clickhouse.database}"):
                everywhere = cluster.on_cluster(clickhouse.cluster)
                client.command(f"CREATE DATABASE IF NOT EXISTS {clickhouse.database}{everywhere}")
        except (ClickHouseError, OSError, HTTPError, ImportError) as error:
            if clickhouse.url:
                where = f"reach ClickHouse at {clickhouse.url} as {clickhouse.user!r}"
                remedy = "Check the clickhouse settings, or unset the URL for the embedded store"
            else:
                where = f"open the embedded store in {self._settings.data_dir}"
                remedy = "Choose a writable --data-dir, or set clickhouse.url"
            raise StoreError(f"Cannot {where}. {remedy}. Cause: {_root_cause(error)}") from error
        client.database = clickhouse.database
        return client

    def _embedded(self) -> Client:
        if importlib.util.find_spec("chdb") is None:
            raise StoreError("The embedded engine is not installed. Set clickhouse.url, or install chdb.")
        path = self._settings.data_dir.resolve() / "clickhouse"
        path.mkdir(parents=True, exist_ok=True)
        session = _SESSION | _EMBEDDED_SESSION
        return clickhouse_connect.get_client(interface="chdb", path=str(path), settings=session)

    def _server(self) -> Client:
        clickhouse = self._settings.clickhouse
        url = urlsplit(clickhouse.url or "")
        return clickhouse_connect.get_client(
            interface=url.scheme,
            host=url.hostname,
            port=url.port or (8443 if url.scheme == "https" else 8123),
            proxy_path=url.path.strip("/"),
            username=clickhouse.user,
            password=clickhouse.password.get_secret_value(),
            ca_cert=str(clickhouse.ca_file) if clickhouse.ca_file else None,
            autogenerate_session_id=False,
            connect_timeout=5,
            send_receive_timeout=3600,
            settings=_SESSION | _SERVER_SESSION | (cluster.SESSION if clickhouse.cluster else {}),
        )


def _root_cause(error: BaseException) -> str:
    """urllib3 wraps "Connection refused" in three errors, each of which repeats the last."""
    while inner := error.__cause__:
        error = inner
    return str(error)[:300]
