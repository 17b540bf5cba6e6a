#!/bin/sh
# Runs its arguments with the hashes of the users' passwords in the environment, in the chart and in
# compose.yaml. ClickHouse parses a from_env value as XML, so a password with & or < would stop it.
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
