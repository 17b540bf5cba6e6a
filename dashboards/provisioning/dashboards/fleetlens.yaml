apiVersion: 1
providers:
  - name: fleetlens
    type: file
    folder: Fleetlens
    allowUiUpdates: false
    options:
      path: /etc/grafana/dashboards/fleetlens # where dashboards/json is mounted
