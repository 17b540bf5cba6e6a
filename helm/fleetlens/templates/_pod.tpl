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
  # Service links would add variables such as FLEETLENS_API_PORT, which Fleetlens rejects as unknown settings.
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

{{/* Fields shared by the role, migration and backup containers. Takes (list $ role). */}}
{{- define "fleetlens.container" -}}
{{- $ := first . -}}
{{- $role := last . -}}
{{- $external := $.Values.clickhouse.external -}}
image: {{ printf "%s:%s" $.Values.image.repository ($.Values.image.tag | default $.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
{{ include "fleetlens.containerSecurity" $ }}
resources: {{- toYaml (get $.Values $role).resources | nindent 2 }}
volumeMounts:
  # Mount the whole directory, because a file mounted with subPath is never updated.
  - {name: settings, mountPath: /etc/fleetlens, readOnly: true}
  - {name: tmp, mountPath: /tmp}
  {{- if and $.Values.auth.enabled (ne $role "backup") }}
  - {name: fleetlens-tokens, mountPath: /etc/fleetlens-tokens, readOnly: true}
  {{- end }}
  {{- if and $.Values.settings.sign_on (eq $role "api") }}
  - {name: fleetlens-sign-on, mountPath: /etc/fleetlens-sign-on, readOnly: true}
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
  # The preStop sleep, plus the time to drain, plus 15 s for a last insert and the exit.
  terminationGracePeriodSeconds: {{ add $pause (ternary $.Values.collector.drainSeconds 20 $collects | int) 15 }}
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "fleetlens.selector" . | nindent 10 }}
  {{- if not $collects }}
  # This is not a Helm hook, because on a first install a hook would run before the bundled ClickHouse exists.
  # Collectors do not migrate, because they must be able to start while ClickHouse is down.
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
      # This probe fails when a job has died or hung, which a restart fixes. It passes while ClickHouse is down.
      livenessProbe:
        httpGet: {path: /healthz, port: http}
        timeoutSeconds: 10
        failureThreshold: 6
      readinessProbe:
        httpGet: {path: /readyz, port: http}
        periodSeconds: 5
        timeoutSeconds: 5
      lifecycle:
        # Keep serving briefly: requests still arrive until every node has removed the pod from its Service.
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
  # Tokens are files, because a running process never sees a change to its environment variables.
  - name: fleetlens-tokens
    secret:
      secretName: {{ include "fleetlens.secret" $ | quote }}
      items:
        {{- range include "fleetlens.tokenNames" $ | fromJsonArray }}
        - {key: {{ . }}-token, path: {{ quote . }}}
        {{- end }}
  {{- end }}
  {{- if and $.Values.settings.sign_on (eq (last .) "api") }}
  {{- $client := $.Values.auth.clientSecret | default dict }}
  - name: fleetlens-sign-on
    projected:
      sources:
        - secret:
            name: {{ required "settings.sign_on needs auth.clientSecret.name." $client.name | quote }}
            items: [{key: {{ $client.key | default "client-secret" | quote }}, path: client-secret}]
        - secret:
            name: {{ include "fleetlens.secret" $ | quote }}
            items: [{key: session-secret, path: session-secret}]
  {{- end }}
  {{- with $.Values.extraVolumes }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end -}}

{{/* Takes (list name storage). The claim has no labels, because a StatefulSet's claims cannot be changed. */}}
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
