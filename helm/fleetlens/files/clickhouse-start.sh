#!/bin/sh
# Exports the hashes of the users' passwords, then runs the given command. The chart and compose.yaml use it.
# ClickHouse parses a from_env value as XML, so it would not start with a plain password that contains & or <.
set -eu

digest() {
    printf %s "$1" | sha256sum | cut -d ' ' -f 1
}

FLEETLENS_CLICKHOUSE_PASSWORD_SHA256=$(digest "$FLEETLENS_CLICKHOUSE__PASSWORD")
export FLEETLENS_CLICKHOUSE_PASSWORD_SHA256
if [ -n "${GRAFANA_CLICKHOUSE_PASSWORD+set}" ]; then
    GRAFANA_CLICKHOUSE_PASSWORD_SHA256=$(digest "$GRAFANA_CLICKHOUSE_PASSWORD")
    export GRAFANA_CLICKHOUSE_PASSWORD_SHA256
fi
exec "$@"
