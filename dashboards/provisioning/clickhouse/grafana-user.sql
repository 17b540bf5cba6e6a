-- Put a password in place of the empty hash: printf %s "$PASSWORD" | sha256sum
-- readonly = 2 rather than 1, because the plugin sets max_execution_time on each query.
CREATE USER fleetlens_grafana IDENTIFIED WITH sha256_hash BY ''
SETTINGS readonly = 2, max_execution_time = 60 MIN 1 MAX 120, do_not_merge_across_partitions_select_final = 1;

GRANT SELECT ON fleetlens.fleet_runs TO fleetlens_grafana;
GRANT SELECT ON fleetlens.fleet_findings TO fleetlens_grafana;
GRANT SELECT ON fleetlens.fleet_incidents TO fleetlens_grafana;
GRANT SELECT ON fleetlens.otel_traces TO fleetlens_grafana;

-- A view reads its tables with its reader's rights. The stars also cover a cluster's local tables.
GRANT SELECT ON fleetlens.summaries* TO fleetlens_grafana;
GRANT SELECT ON fleetlens.findings* TO fleetlens_grafana;
GRANT SELECT ON fleetlens.incidents* TO fleetlens_grafana;
GRANT SELECT ON fleetlens.hot_spans* TO fleetlens_grafana;
GRANT SELECT ON fleetlens.spans* TO fleetlens_grafana;
