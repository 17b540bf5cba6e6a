<!-- Replaces the password in grafana-user.xml with its hash, in the chart and in compose.yaml.
     Mount it only beside that file, and under a name that sorts after it. -->
<clickhouse>
    <users>
        <fleetlens_grafana>
            <password remove="remove"/>
            <!-- clickhouse-start.sh sets it. -->
            <password_sha256_hex from_env="GRAFANA_CLICKHOUSE_PASSWORD_SHA256"/>
        </fleetlens_grafana>
    </users>
</clickhouse>
