<!-- The chart and compose.yaml mount this file in /etc/clickhouse-server/users.d. -->
<clickhouse>
    <profiles>
        <fleetlens>
            <!-- Log only slow queries. Fleetlens polls every second or two, which would fill query_log. -->
            <log_queries_min_query_duration_ms>1000</log_queries_min_query_duration_ms>
        </fleetlens>
    </profiles>
    <users>
        <!-- Remove the default user, because it has no password. -->
        <default remove="remove"/>
        <fleetlens>
            <!-- clickhouse-start.sh sets this variable. -->
            <password_sha256_hex from_env="FLEETLENS_CLICKHOUSE_PASSWORD_SHA256"/>
            <profile>fleetlens</profile>
            <networks>
                <ip>::/0</ip>
            </networks>
        </fleetlens>
    </users>
</clickhouse>
