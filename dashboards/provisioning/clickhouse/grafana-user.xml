<!-- For /etc/clickhouse-server/users.d. grafana-user.sql makes the same user, and gives the reasons. -->
<clickhouse>
    <profiles>
        <fleetlens_grafana>
            <readonly>2</readonly>
            <max_execution_time>60</max_execution_time>
            <do_not_merge_across_partitions_select_final>1</do_not_merge_across_partitions_select_final>
            <constraints>
                <max_execution_time>
                    <min>1</min>
                    <max>120</max>
                </max_execution_time>
            </constraints>
        </fleetlens_grafana>
    </profiles>
    <users>
        <fleetlens_grafana>
            <password from_env="GRAFANA_CLICKHOUSE_PASSWORD"/>
            <profile>fleetlens_grafana</profile>
            <networks>
                <ip>::/0</ip>
            </networks>
            <grants>
                <query>GRANT SELECT ON fleetlens.fleet_runs</query>
                <query>GRANT SELECT ON fleetlens.fleet_findings</query>
                <query>GRANT SELECT ON fleetlens.fleet_incidents</query>
                <query>GRANT SELECT ON fleetlens.otel_traces</query>
                <query>GRANT SELECT ON fleetlens.summaries*</query>
                <query>GRANT SELECT ON fleetlens.findings*</query>
                <query>GRANT SELECT ON fleetlens.incidents*</query>
                <query>GRANT SELECT ON fleetlens.hot_spans*</query>
                <query>GRANT SELECT ON fleetlens.spans*</query>
            </grants>
        </fleetlens_grafana>
    </users>
</clickhouse>
