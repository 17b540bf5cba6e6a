existingSecret: fleetlens-tokens
clickhouse:
  external:
    url: https://clickhouse.example.com:8443
    user: fleetlens
    passwordSecret: {name: clickhouse, key: password}
    database: agents
    cluster: main
