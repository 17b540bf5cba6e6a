# Grafana fills in the two variables from its own environment.
apiVersion: 1
datasources:
  - name: Fleetlens
    uid: fleetlens-clickhouse
    type: grafana-clickhouse-datasource
    editable: false
    jsonData:
      host: $CLICKHOUSE_HOST
      port: 9000
      protocol: native
      username: fleetlens_grafana
      defaultDatabase: fleetlens
      queryTimeout: "60"
      traces:
        defaultDatabase: fleetlens
        defaultTable: otel_traces
        otelEnabled: true
        otelVersion: latest
        durationUnit: nanoseconds
    secureJsonData:
      password: $GRAFANA_CLICKHOUSE_PASSWORD
