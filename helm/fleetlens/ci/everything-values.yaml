image:
  pullSecrets: [{name: registry}]
settings:
  sampling: {baseline_rate: 0.1}
  analytics: {routine_steps_per_second: 2000000}
  alerts:
    destinations:
      - {type: webhook, url: "https://example.com/hook", secret: {env: HOOK_SECRET}}
  health: {heartbeat_url: {env: HEARTBEAT_URL}}
  sign_on:
    issuer: https://login.example.com
    client_id: fleetlens
    groups:
      - {name: search, scopes: [read, respond], where: {tenant: [acme]}}
auth:
  tokens:
    - {name: search-agents, scopes: [ingest, verdict], where: {tenant: [acme]}, bytesPerSecond: 5MiB}
  clientSecret: {name: openid}
extraEnv:
  - {name: HEARTBEAT_URL, valueFrom: {secretKeyRef: {name: heartbeat, key: url}}}
  - {name: HOOK_SECRET, valueFrom: {secretKeyRef: {name: hook, key: secret}}}
extraVolumes:
  - {name: certificates, configMap: {name: certificates}}
extraVolumeMounts:
  - {name: certificates, mountPath: /etc/certificates, readOnly: true}
collector:
  autoscaling: {enabled: true}
  spool: {storageClass: fast}
  podAnnotations: {example.com/team: agents}
  podLabels: {team: agents}
  nodeSelector: {pool: observability}
  tolerations: [{key: observability, operator: Exists}]
analytics: {replicas: 2}
api:
  autoscaling: {enabled: true}
ingress: {enabled: true, className: nginx, host: fleetlens.example.com, tlsSecret: fleetlens-tls, otlp: true}
disruptionBudgets: {enabled: true}
networkPolicy:
  enabled: true
  agents: [{namespaceSelector: {matchLabels: {team: agents}}}]
backup: {enabled: true, url: "https://bucket.s3.example.com/fleetlens", credentialsSecret: bucket}
serviceMonitor: {enabled: true}
prometheusRule: {enabled: true}
