# Fleetlens, ClickHouse and Grafana on one machine: docker compose up --build
# There are no tokens and the passwords have defaults, so every port is published on 127.0.0.1 only.
name: fleetlens

services:
  fleetlens:
    build: .
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    environment:
      FLEETLENS_CLICKHOUSE__URL: http://clickhouse:8123
      FLEETLENS_CLICKHOUSE__USER: fleetlens
      FLEETLENS_CLICKHOUSE__PASSWORD: ${CLICKHOUSE_PASSWORD:-fleetlens}
      # Other Host names are refused, so a website cannot reach these ports by DNS rebinding.
      FLEETLENS_ACCESS__ALLOWED_HOSTS: '["localhost", "fleetlens", "host.docker.internal"]'
      FLEETLENS_PUBLIC_URL: http://localhost:8420
    command: [serve, --host, 0.0.0.0, --allow-anonymous]
    ports: ["127.0.0.1:8420:8420", "127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]
    volumes: [spool:/var/lib/fleetlens]
    stop_grace_period: 35s # longer than spool.drain_timeout
    restart: unless-stopped
    depends_on:
      clickhouse: {condition: service_healthy}

  clickhouse:
    image: clickhouse/clickhouse-server:25.8
    entrypoint: [sh, /etc/fleetlens/start.sh, /entrypoint.sh]
    environment:
      CLICKHOUSE_SKIP_USER_SETUP: "1" # the files mounted below define the users
      FLEETLENS_CLICKHOUSE__PASSWORD: ${CLICKHOUSE_PASSWORD:-fleetlens}
      GRAFANA_CLICKHOUSE_PASSWORD: ${GRAFANA_CLICKHOUSE_PASSWORD:-grafana}
    volumes:
      - clickhouse:/var/lib/clickhouse
      - ./helm/fleetlens/files/clickhouse-start.sh:/etc/fleetlens/start.sh:ro
      - ./helm/fleetlens/files/clickhouse-server.xml:/etc/clickhouse-server/config.d/fleetlens.xml:ro
      - ./helm/fleetlens/files/clickhouse-users.xml:/etc/clickhouse-server/users.d/fleetlens.xml:ro
      - ./dashboards/provisioning/clickhouse/grafana-user.xml:/etc/clickhouse-server/users.d/grafana.xml:ro
      - ./helm/fleetlens/files/clickhouse-grafana-password.xml:/etc/clickhouse-server/users.d/grafana_password.xml:ro
    ulimits:
      nofile: 262144
    healthcheck:
      test: [CMD, wget, --quiet, --spider, "http://127.0.0.1:8123/ping"]
      interval: 3s
      retries: 60
    restart: unless-stopped

  grafana:
    image: grafana/grafana:11.6.0
    environment:
      CLICKHOUSE_HOST: clickhouse
      GRAFANA_CLICKHOUSE_PASSWORD: ${GRAFANA_CLICKHOUSE_PASSWORD:-grafana}
      GF_INSTALL_PLUGINS: grafana-clickhouse-datasource 4.20.0 # a newer plugin may need a newer Grafana
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - grafana:/var/lib/grafana
      - ./dashboards/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./dashboards/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./dashboards/json:/etc/grafana/dashboards/fleetlens:ro
    restart: unless-stopped
    depends_on: [clickhouse]

volumes:
  spool:
  clickhouse:
  grafana:
