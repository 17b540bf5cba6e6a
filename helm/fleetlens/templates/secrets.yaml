{{- /* Both Secrets are in one file, so that the data source gets the same generated password as the main Secret. */ -}}
{{- $name := include "fleetlens.name" . }}
{{- $grafanaPassword := "$GRAFANA_CLICKHOUSE_PASSWORD" }}
{{- if not .Values.existingSecret }}
{{- $data := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- $keys := list "clickhouse-password" "grafana-password" "session-secret" }}
{{- range include "fleetlens.tokenNames" . | fromJsonArray }}
{{- $keys = append $keys (printf "%s-token" .) }}
{{- end }}
{{- range $keys }}
{{- $_ := set $data . (get $data . | default (randAlphaNum 40 | b64enc)) }}
{{- end }}
{{- $grafanaPassword = get $data "grafana-password" | b64dec | replace "$" "$$" }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  {{- include "fleetlens.metadata" (list . "secrets") | nindent 2 }}
  annotations:
    # Like the volumes, this Secret survives an uninstall, so agents' tokens still work after a reinstall.
    helm.sh/resource-policy: keep
data: {{- toYaml $data | nindent 2 }}
{{- end }}
{{- if .Values.grafana.enabled }}
{{- $clickhouse := include "fleetlens.clickhouse" . | fromYaml }}
{{- $url := urlParse $clickhouse.url }}
{{- $secure := eq $url.scheme "https" }}
{{- $port := regexFind ":[0-9]+$" $url.host | trimPrefix ":" | default (ternary 8443 8123 $secure) | int }}
{{- $file := .Files.Get "files/provisioning/datasources/fleetlens.yaml" | fromYaml }}
{{- $source := first $file.datasources }}
{{- $where := dict "host" $url.hostname "port" $port "protocol" "http" "secure" $secure "path" (trimAll "/" $url.path) }}
{{- $database := dict "defaultDatabase" $clickhouse.database }}
{{- $_ := mergeOverwrite $source.jsonData $where $database (dict "traces" $database) }}
{{- $_ := set $source.secureJsonData "password" $grafanaPassword }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-datasource
  {{- include "fleetlens.metadata" (list . "grafana") | nindent 2 }}
    {{- with .Values.grafana.datasourceLabels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
data:
  {{ $name }}.yaml: {{ toYaml $file | b64enc }}
{{- end }}
