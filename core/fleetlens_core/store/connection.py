"""Connects to the embedded engine or to a ClickHouse server, with the settings that Fleetlens relies on."""

import importlib.util
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import clickhouse_connect
from clickhouse_connect.driver import Client
from clickhouse_connect.driver.exceptions import ClickHouseError, ProgrammingError
from urllib3.exceptions import HTTPError

from fleetlens_core.settings import Settings
from fleetlens_core.store import cluster
from fleetlens_core.store.errors import StoreError, translate

STATEMENT_SECONDS = 60
"""The default time limit for a statement. Feeds and the sweep rely on no insert taking longer."""

_MAX_CLIENTS = 16
_CLOSE_SECONDS = 3
_CLUSTER_REFRESH_SECONDS = 5  # a replica that joins must soon count towards the quorum

# These go with every statement, so that a server's own defaults cannot change a result.
_COMMON_SETTINGS: dict[str, Any] = {
    "max_execution_time": STATEMENT_SECONDS,
    "async_insert": 0,
    # Every table's partition follows from its key, so no row has versions in two partitions.
    "do_not_merge_across_partitions_select_final": 1,
    # Rows are written as JSON. A nested value goes into a String column as its text.
    "input_format_skip_unknown_fields": 0,
    "input_format_json_read_arrays_as_strings": 1,
    "input_format_json_read_objects_as_strings": 1,
    "input_format_json_read_numbers_as_strings": 1,
    "input_format_json_read_bools_as_strings": 1,
    # `inserted_at` and other columns are left out of an insert, and get their DEFAULT.
    "input_format_defaults_for_omitted_fields": 1,
    "input_format_null_as_default": 1,
    "input_format_arrow_allow_missing_columns": 1,
    # Rows are read as JSON or Arrow.
    "output_format_json_quote_64bit_integers": 0,
    "output_format_json_quote_64bit_floats": 0,
    "output_format_json_quote_denormals": 0,
    "output_format_arrow_compression_method": "none",
    "output_format_arrow_string_as_string": 1,
    "output_format_arrow_low_cardinality_as_dictionary": 0,
}

_EMBEDDED_SETTINGS: dict[str, Any] = {
    **_COMMON_SETTINGS,
    # The embedded engine shares its cores with the pipeline, and nobody reads its logs or profiles.
    "input_format_parallel_parsing": 0,
    "output_format_parallel_formatting": 0,
    "query_profiler_real_time_period_ns": 0,
    "query_profiler_cpu_time_period_ns": 0,
    "log_queries": 0,
    "log_processors_profiles": 0,
    "log_profile_events": 0,
}

_SERVER_SETTINGS: dict[str, Any] = {
    **_COMMON_SETTINGS,
    # The rest are ClickHouse's defaults, which a user's profile may have changed.
    # This group affects what the SQL means.
    "enable_analyzer": 1,
    "prefer_column_name_to_alias": 0,
    "aggregate_functions_null_for_empty": 0,
    "empty_result_for_aggregation_by_empty_set": 0,
    "least_greatest_legacy_null_behavior": 0,
    "join_use_nulls": 0,
    "group_by_use_nulls": 0,
    "transform_null_in": 0,
    "cast_keep_nullable": 0,
    "data_type_default_nullable": 0,
    "count_distinct_implementation": "uniqExact",
    "final": 0,
    "extremes": 0,
    # A truncated or cached result would be mistaken for a complete one, and a skipped row would be lost.
    "limit": 0,
    "timeout_overflow_mode": "throw",
    "read_overflow_mode": "throw",
    "result_overflow_mode": "throw",
    "group_by_overflow_mode": "throw",
    "sort_overflow_mode": "throw",
    "distinct_overflow_mode": "throw",
    "set_overflow_mode": "throw",
    "join_overflow_mode": "throw",
    "transfer_overflow_mode": "throw",
    "use_query_cache": 0,
    "input_format_allow_errors_num": 0,
    "input_format_allow_errors_ratio": 0,
    # An erasure reports rows as gone when its DELETE returns.
    "lightweight_deletes_sync": 2,
    "apply_deleted_mask": 1,
    # Not a default. On ClickHouse Cloud it makes a replica catch up before it answers. A single server
    # ignores it.
    "select_sequential_consistency": 1,
}


class Connections:
    """A bounded pool of clients. They connect on first use, so start-up does not need the server."""

    def __init__(self, settings: Settings, reply_seconds: int = 3600) -> None:
        self._settings = settings
        self._reply_seconds = reply_seconds
        self._idle: list[Client] = []
        self._available = threading.BoundedSemaphore(_MAX_CLIENTS)
        self._connecting = threading.Lock()
        self._closed = False
        self.cluster: cluster.Cluster | None = None
        """The cluster's shape when a client was last borrowed."""
        self._cluster_read_at = 0.0

    @contextmanager
    def borrow(self) -> Iterator[Client]:
        with self._available:
            if self._closed:
                raise StoreError("The store has been closed.")
            client = self._take()
            try:
                if name := self._settings.clickhouse.cluster:
                    self._update_quorum(client, name)
                yield client
            except (ClickHouseError, OSError) as error:
                raise translate(error) from error
            except HTTPError as error:
                raise StoreError(f"ClickHouse's answer was cut short: {str(error)[:300]}") from error
            finally:
                self._idle.append(client)

    def close(self) -> None:
        """Refuse new statements, and wait briefly for those that a background thread is still running.

        Closing the embedded engine during a statement would hang, so it is then left to the process's exit.
        """
        self._closed = True
        deadline = time.monotonic() + _CLOSE_SECONDS
        held = sum(
            self._available.acquire(timeout=max(deadline - time.monotonic(), 0)) for _ in range(_MAX_CLIENTS)
        )
        while held == _MAX_CLIENTS and self._idle:
            self._idle.pop().close()
        for _ in range(held):
            self._available.release()

    def _update_quorum(self, client: Client, name: str) -> None:
        if self.cluster is None or time.monotonic() - self._cluster_read_at > _CLUSTER_REFRESH_SECONDS:
            self.cluster = cluster.describe(
                name, client.query(cluster.SHARDS_QUERY, {"cluster": name}).result_rows
            )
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
        return clickhouse_connect.get_client(interface="chdb", path=str(path), settings=_EMBEDDED_SETTINGS)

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
            send_receive_timeout=self._reply_seconds,
            settings=_SERVER_SETTINGS | (cluster.QUERY_SETTINGS if clickhouse.cluster else {}),
        )
        # `compatibility` gives hundreds of settings the defaults of an older version, which no test covers.
        if not client.server_settings["compatibility"].readonly:
            client.set_client_setting("compatibility", "")
        return client


def _forbidden_by_profile(error: Exception) -> bool:
    """Return True if the ClickHouse user may not write, or may not change a query setting."""
    # The client itself refuses a locked setting. The codes are READONLY and SETTING_CONSTRAINT_VIOLATION.
    locked = isinstance(error, ProgrammingError) and "readonly" in str(error)
    return locked or getattr(error, "code", None) in (164, 452)


def _root_cause(error: BaseException) -> str:
    """Return the innermost error's text. urllib3 wraps "Connection refused" in three repetitive errors."""
    while inner := error.__cause__:
        error = inner
    return str(error)[:300]
