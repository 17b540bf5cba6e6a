<!-- Replaces the password in grafana-user.xml with its hash. The chart and compose.yaml use this file.
     Mount it only together with grafana-user.xml, under a name that sorts later. -->
<clickhouse>
    <users>
        <fleetlens_grafana>
            <password remove="remove"/>
            <!-- clickhouse-start.sh sets this variable. -->
            <password_sha256_hex from_env="GRAFANA_CLICKHOUSE_PASSWORD_SHA256"/>
        </fleetlens_grafana>
    </users>
</clickhouse>
