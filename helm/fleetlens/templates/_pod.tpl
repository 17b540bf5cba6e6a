{{- define "fleetlens.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end -}}

{{/* The start of every pod template. Takes (dict "root" "component" "values" "checksum" "security"). */}}
{{- define "fleetlens.podBasics" -}}
metadata:
  labels:
    {{- merge (include "fleetlens.selector" (list .root .component) | fromYaml) (.values.podLabels | default dict) | toYaml | nindent 4 }}
  annotations:
    {{- merge (dict "checksum/settings" .checksum) (.values.podAnnotations | default dict) | toYaml | nindent 4 }}
spec:
  # A Service called fleetlens-api would add FLEETLENS_API_PORT, which is no setting and so an error.
  enableServiceLinks: false
  automountServiceAccountToken: false
  {{- with .root.Values.serviceAccountName }}
  serviceAccountName: {{ quote . }}
  {{- end }}
  {{- with .root.Values.image.pullSecrets }}
  imagePullSecrets: {{- toYaml . | nindent 4 }}
  {{- end }}
  securityContext: {{- toYaml .security | nindent 4 }}
  {{- range $key, $value := pick .values "nodeSelector" "tolerations" "affinity" }}
  {{- if $value }}
  {{ $key }}: {{- toYaml $value | nindent 4 }}
  {{- end }}
  {{- end }}
{{- end -}}

{{/* What the containers of the roles, the migration and the backup share. Takes (list $ role). */}}
{{- define "fleetlens.container" -}}
{{- $ := first . -}}
{{- $role := last . -}}
{{- $external := $.Values.clickhouse.external -}}
image: {{ printf "%s:%s" $.Values.image.repository ($.Values.image.tag | default $.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
{{ include "fleetlens.containerSecurity" $ }}
resources: {{- toYaml (get $.Values $role).resources | nindent 2 }}
volumeMounts:
  # The whole directory, because a file mounted by subPath never sees a change.
  - {name: settings, mountPath: /etc/fleetlens, readOnly: true}
  - {name: tmp, mountPath: /tmp}
  {{- if and $.Values.auth.enabled (ne $role "backup") }}
  - {name: fleetlens-tokens, mountPath: /etc/fleetlens-tokens, readOnly: true}
  {{- end }}
  {{- if eq $role "collector" }}
  - {name: spool, mountPath: /var/lib/fleetlens}
  {{- end }}
  {{- with $.Values.extraVolumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
env:
  {{- if not $external.url }}
  - name: FLEETLENS_CLICKHOUSE__PASSWORD
    valueFrom: {secretKeyRef: {name: {{ include "fleetlens.secret" $ | quote }}, key: clickhouse-password}}
  {{- else if $external.passwordSecret.name }}
  - name: FLEETLENS_CLICKHOUSE__PASSWORD
    valueFrom: {secretKeyRef: {{ toJson $external.passwordSecret }}}
  {{- end }}
  {{- if eq $role "collector" }}
  - {name: FLEETLENS_SPOOL__DRAIN_TIMEOUT, value: {{ int $.Values.collector.drainSeconds }}s}
  {{- else if eq $role "analytics" }}
  - {name: FLEETLENS_ANALYTICS__REPLICAS, value: {{ int $.Values.analytics.replicas | quote }}}
  - name: FLEETLENS_ANALYTICS__REPLICA
    valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
  {{- else if and (eq $role "backup") $.Values.backup.credentialsSecret }}
  - name: BACKUP_ACCESS_KEY_ID
    valueFrom: {secretKeyRef: {name: {{ quote $.Values.backup.credentialsSecret }}, key: access-key-id}}
  - name: BACKUP_SECRET_ACCESS_KEY
    valueFrom: {secretKeyRef: {name: {{ quote $.Values.backup.credentialsSecret }}, key: secret-access-key}}
  {{- end }}
  {{- with $.Values.extraEnv }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end -}}

{{/* A role's pod template. Takes (list $ role). */}}
{{- define "fleetlens.pod" -}}
{{- $ := first . -}}
{{- $role := last . -}}
{{- $collects := eq $role "collector" -}}
{{- $pause := 5 -}}
{{- $checksum := include "fleetlens.settingsChecksum" $ -}}
{{ include "fleetlens.podBasics" (dict "root" $ "component" $role "values" (get $.Values $role) "checksum" $checksum "security" $.Values.podSecurityContext) }}
  # The pause, the drain, and time for a last insert and the exit.
  terminationGracePeriodSeconds: {{ add $pause (ternary $.Values.collector.drainSeconds 20 $collects | int) 15 }}
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "fleetlens.selector" . | nindent 10 }}
  {{- if not $collects }}
  # Not a hook, which on a first install would run before the bundled ClickHouse exists. Collectors have
  # none, because they must start while ClickHouse is down.
  initContainers:
    - name: migrate
      args: [migrate, --config, /etc/fleetlens/fleetlens.yaml, --wait, "600"]
      {{- include "fleetlens.container" . | nindent 6 }}
  {{- end }}
  containers:
    - name: {{ $role }}
      args: [serve, --config, /etc/fleetlens/fleetlens.yaml, --role, {{ $role }}]
      {{- include "fleetlens.container" . | nindent 6 }}
      ports:
        - {name: http, containerPort: 8420}
        {{- if $collects }}
        - {name: otlp-grpc, containerPort: 4317}
        - {name: otlp-http, containerPort: 4318}
        {{- end }}
      startupProbe:
        httpGet: {path: /healthz, port: http}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: 90
      # It fails when a job has died or hung, which a restart mends. It passes while ClickHouse is down.
      livenessProbe:
        httpGet: {path: /healthz, port: http}
        timeoutSeconds: 10
        failureThreshold: 6
      readinessProbe:
        httpGet: {path: /readyz, port: http}
        periodSeconds: 5
        timeoutSeconds: 5
      lifecycle:
        # Requests go on arriving until every node has dropped the pod from its Service.
        preStop: {sleep: {seconds: {{ $pause }}}}
  {{- include "fleetlens.volumes" . | nindent 2 }}
{{- end -}}

{{/* Takes (list $ role). */}}
{{- define "fleetlens.volumes" -}}
{{- $ := first . -}}
volumes:
  - {name: settings, configMap: {name: {{ include "fleetlens.name" $ }}}}
  - {name: tmp, emptyDir: {sizeLimit: 1Gi}}
  {{- if and $.Values.auth.enabled (ne (last .) "backup") }}
  # Files, because a process never sees a change to its variables.
  - name: fleetlens-tokens
    secret:
      secretName: {{ include "fleetlens.secret" $ | quote }}
      items:
        {{- range list "ingest" "score" "read" "admin" }}
        - {key: {{ . }}-token, path: {{ . }}}
        {{- end }}
  {{- end }}
  {{- with $.Values.extraVolumes }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end -}}

{{/* Takes (list name storage). It has no labels: a StatefulSet's claims can never be changed. */}}
{{- define "fleetlens.claim" -}}
{{- $storage := last . -}}
persistentVolumeClaimRetentionPolicy: {whenScaled: Retain, whenDeleted: Retain}
volumeClaimTemplates:
  - apiVersion: v1
    kind: PersistentVolumeClaim
    metadata: {name: {{ first . }}}
    spec:
      accessModes: [ReadWriteOnce]
      {{- if kindIs "string" $storage.storageClass }}
      storageClassName: {{ quote $storage.storageClass }}
      {{- end }}
      resources: {requests: {storage: {{ quote $storage.size }}}}
{{- end -}}
