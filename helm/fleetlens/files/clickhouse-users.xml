<!-- For /etc/clickhouse-server/users.d, in the chart and in compose.yaml. -->
<clickhouse>
    <profiles>
        <fleetlens>
            <!-- The jobs poll every second or two, which would fill query_log. -->
            <log_queries_min_query_duration_ms>1000</log_queries_min_query_duration_ms>
        </fleetlens>
    </profiles>
    <users>
        <!-- It has no password. -->
        <default remove="remove"/>
        <fleetlens>
            <!-- clickhouse-start.sh sets it. -->
            <password_sha256_hex from_env="FLEETLENS_CLICKHOUSE_PASSWORD_SHA256"/>
            <profile>fleetlens</profile>
            <networks>
                <ip>::/0</ip>
            </networks>
        </fleetlens>
    </users>
</clickhouse>
