# docs/guides/helm.md explains these values. Resource requests and limits are starting points, not measurements.

image:
  # No image is published. Build one from the Dockerfile, and name it here.
  repository: fleetlens
  # If empty, the chart's appVersion is used.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Fleetlens's own settings file (docs/reference/settings.md), shared by every role. It is stored in a ConfigMap, so
# write secrets as {env: NAME} or {file: PATH}, and supply them with extraEnv, or extraVolumes and extraVolumeMounts.
# Every pod gets those, because any analytics replica may have to send alerts and call judges.
settings: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

auth:
  # If false, anyone who can reach the Services can read, write and erase data.
  enabled: true
  # More tokens, besides ingest, score, read and admin. Each is the key NAME-token of the Secret. For example:
  #   - {name: search-agents, scopes: [ingest, verdict], where: {tenant: [acme]}, bytesPerSecond: 5MiB}
  tokens: []
  # For single sign-on: your Secret with the OpenID client's secret. The rest goes under settings.sign_on.
  clientSecret: {name: "", key: client-secret}

# The name of your own Secret, to use instead of the generated one. It needs the keys ingest-token, score-token,
# read-token and admin-token, and one for each of auth.tokens. With the bundled ClickHouse it also needs
# clickhouse-password and grafana-password. With single sign-on it also needs session-secret.
existingSecret: ""

# If empty, pods use the namespace's default service account. The account's token is never mounted.
serviceAccountName: ""

# For the collector, analytics and API pods. On OpenShift, set runAsUser, runAsGroup and fsGroup to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

collector:
  replicas: 2
  # How long a stopping collector keeps loading its spool into ClickHouse. The pod's grace period is set to fit.
  drainSeconds: 60
  # The spool is a collector's queue on disk. It holds spans until ClickHouse has stored them.
  spool:
    # Keep this above settings.spool.max_bytes (4 GiB by default). It cannot be changed after installation.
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
  # Change this here, never with kubectl scale. Each replica must know the total number of replicas.
  # With two or more, the others take over the work of one that stops. Leave each the CPU and memory for that.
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
  # Set url to use your own ClickHouse. The bundled server is then not installed.
  external:
    url: ""
    user: default
    # If name is empty, no password is used.
    passwordSecret: {name: "", key: password}
    database: fleetlens
    # The cluster's name. Leave it empty for a single server or ClickHouse Cloud.
    cluster: ""
  # The server that the chart installs if external.url is empty. It has no replica.
  bundled:
    image: clickhouse/clickhouse-server:25.8
    storage:
      # This cannot be changed after installation.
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
  # Also route /v1/traces and /v1/logs to the collectors, and raise nginx's body limit to match the collectors'.
  # If you use settings.access.tls, read "TLS on the collectors" in docs/guides/helm.md first.
  otlp: false
  annotations: {}

# Lets a node drain evict at most one pod of each role at a time.
disruptionBudgets:
  enabled: false

# Who may connect, as lists of NetworkPolicy peers. The defaults allow this namespace. [] allows nobody.
networkPolicy:
  enabled: false
  agents: [{podSelector: {}}]
  readers: [{podSelector: {}}]
  prometheus: [{podSelector: {}}]
  grafana: [{podSelector: {}}]
  # May connect only to the Ingress's backends. The default is ingress-nginx in its usual namespace.
  ingressController:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: ingress-nginx}}
      podSelector: {matchLabels: {app.kubernetes.io/name: ingress-nginx}}

# A CronJob that backs up the database to S3 without downtime. It never deletes old backups.
backup:
  enabled: false
  # In UTC.
  schedule: "0 3 * * *"
  # For example https://bucket.s3.eu-west-1.amazonaws.com/fleetlens. Each backup is a dated folder under this URL.
  url: ""
  # A Secret with the keys access-key-id and secret-access-key. If empty, ClickHouse uses its own credentials.
  credentialsSecret: ""
  resources:
    requests: {cpu: 50m, memory: 256Mi}
    limits: {memory: 512Mi}
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# serviceMonitor and prometheusRule need the Prometheus Operator's custom resource definitions.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
