"""Clients for the embedded engine or a server. This is the only place that tells them apart."""

import importlib.util
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

import clickhouse_connect
from clickhouse_connect.driver import Client
from clickhouse_connect.driver.exceptions import ClickHouseError, ProgrammingError
from urllib3.exceptions import HTTPError

from fleetlens_core.settings import Settings
from fleetlens_core.store import cluster, session
from fleetlens_core.store.errors import StoreError, translate

STATEMENT_SECONDS = 60
"""The default limit on a statement. Feeds and the sweep rely on no insert taking longer."""

_TIME_LIMIT = {"max_execution_time": STATEMENT_SECONDS}
_MOST_CLIENTS = 16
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
            if clickhouse.url and _forbidden_by_profile(error):
                where = f"use ClickHouse at {clickhouse.url} as {clickhouse.user!r}"
                remedy = "That user's profile must allow it to write and to change query settings"
            elif clickhouse.url:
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
        settings = session.EMBEDDED | _TIME_LIMIT
        return clickhouse_connect.get_client(interface="chdb", path=str(path), settings=settings)

    def _server(self) -> Client:
        clickhouse = self._settings.clickhouse
        url = urlsplit(clickhouse.url or "")
        client = clickhouse_connect.get_client(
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
            settings=session.SERVER | _TIME_LIMIT | (cluster.SESSION if clickhouse.cluster else {}),
        )
        # `compatibility` gives hundreds of settings the defaults of an older version, which no test covers.
        if not client.server_settings["compatibility"].readonly:
            client.set_client_setting("compatibility", "")
        return client


def _forbidden_by_profile(error: Exception) -> bool:
    """The client refuses a locked setting itself. The codes are READONLY and SETTING_CONSTRAINT_VIOLATION."""
    locked = isinstance(error, ProgrammingError) and "readonly" in str(error)
    return locked or getattr(error, "code", None) in (164, 452)


def _root_cause(error: BaseException) -> str:
    """urllib3 wraps "Connection refused" in three errors, each of which repeats the last."""
    while inner := error.__cause__:
        error = inner
    return str(error)[:300]
