# docs/guides/helm.md explains these. The resources are starting points, not measurements.

image:
  # No image is published. Build one from the Dockerfile, and name it here.
  repository: fleetlens
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Fleetlens's own settings file (docs/reference/settings.md), given to every role. It goes into a ConfigMap, so
# write secrets as {env: NAME} or {file: PATH} and supply them with the three values below.
settings: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

auth:
  # False: anyone who can reach the Services may read, write and erase.
  enabled: true

# A Secret of your own in place of the generated one. Its keys: ingest-token, score-token, read-token and
# admin-token, and for the bundled ClickHouse, clickhouse-password and grafana-password.
existingSecret: ""

# Empty: pods use the namespace's default. No token is mounted either way.
serviceAccountName: ""

# For the three roles. On OpenShift, set the three ids to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

collector:
  replicas: 2
  # How long a stopping collector goes on loading its spool. The grace period follows from it.
  drainSeconds: 60
  spool:
    # Keep it above settings.spool.max_bytes, which is 4 GiB by default. Fixed once installed.
    size: 8Gi
    storageClass: null
  service: {type: ClusterIP, annotations: {}}
  autoscaling: {enabled: false, minReplicas: 2, maxReplicas: 10, cpuPercent: 70}
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 2Gi}
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

analytics:
  # Change it here, never with kubectl scale: each replica must be told how many there are.
  replicas: 1
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {memory: 4Gi}
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

api:
  replicas: 1
  service: {type: ClusterIP, annotations: {}}
  autoscaling: {enabled: false, minReplicas: 2, maxReplicas: 4, cpuPercent: 70}
  resources:
    requests: {cpu: 100m, memory: 384Mi}
    limits: {memory: 1Gi}
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

clickhouse:
  # With a url, nothing is bundled.
  external:
    url: ""
    user: default
    # Empty name: no password.
    passwordSecret: {name: "", key: password}
    database: fleetlens
    # Empty: a single server, or ClickHouse Cloud.
    cluster: ""
  # One server, with no replica.
  bundled:
    image: clickhouse/clickhouse-server:25.8
    storage:
      # Fixed once installed.
      size: 50Gi
      storageClass: null
    podSecurityContext:
      runAsNonRoot: true
      runAsUser: 101
      runAsGroup: 101
      fsGroup: 101
      fsGroupChangePolicy: OnRootMismatch
      seccompProfile: {type: RuntimeDefault}
    resources:
      requests: {cpu: "1", memory: 4Gi}
      limits: {memory: 8Gi}
    podAnnotations: {}
    podLabels: {}
    nodeSelector: {}
    tolerations: []
    affinity: {}

# The dashboards and the data source, labelled for Grafana's sidecar. Grafana itself is not installed.
grafana:
  enabled: true
  dashboardLabels: {grafana_dashboard: "1"}
  dashboardAnnotations: {}
  datasourceLabels: {grafana_datasource: "1"}

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  # Also send /v1/traces and /v1/logs on that host to the collectors, and raise nginx's limit on bodies to
  # theirs. With settings.access.tls, read "TLS on the collectors" in docs/guides/helm.md first.
  otlp: false
  annotations: {}

# Lets a node drain take one collector and one API pod at a time.
disruptionBudgets:
  enabled: false

# Who may connect, as lists of NetworkPolicy peers. The defaults mean this namespace, and [] nobody.
networkPolicy:
  enabled: false
  agents: [{podSelector: {}}]
  readers: [{podSelector: {}}]
  prometheus: [{podSelector: {}}]
  grafana: [{podSelector: {}}]
  # Admitted only to what the Ingress leads to. The default is ingress-nginx in its usual namespace.
  ingressController:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: ingress-nginx}}
      podSelector: {matchLabels: {app.kubernetes.io/name: ingress-nginx}}

# A CronJob that has ClickHouse copy the database to S3 while everything runs. It deletes no backup.
backup:
  enabled: false
  # In UTC.
  schedule: "0 3 * * *"
  # Such as https://bucket.s3.eu-west-1.amazonaws.com/fleetlens. Each backup is a dated folder under it.
  url: ""
  # A Secret with the keys access-key-id and secret-access-key. Empty: the server's own credentials.
  credentialsSecret: ""
  resources:
    requests: {cpu: 50m, memory: 256Mi}
    limits: {memory: 512Mi}
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# These two need the Prometheus Operator's resource definitions.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
