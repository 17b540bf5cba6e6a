{{/* Where ClickHouse is, as the `clickhouse` section of the settings. */}}
{{- define "fleetlens.clickhouse" -}}
{{- $external := .Values.clickhouse.external -}}
{{- if $external.url -}}
url: {{ $external.url | quote }}
user: {{ $external.user | quote }}
database: {{ $external.database | quote }}
{{- with $external.cluster }}
cluster: {{ quote . }}
{{- end }}
{{- else -}}
url: http://{{ include "fleetlens.name" . }}-clickhouse.{{ .Release.Namespace }}.svc:8123
user: fleetlens
database: fleetlens
{{- end -}}
{{- end -}}

{{/* The settings file: the user's settings over the chart's. */}}
{{- define "fleetlens.settings" -}}
{{- $own := dict "host" "0.0.0.0" "data_dir" "/var/lib/fleetlens" "clickhouse" (include "fleetlens.clickhouse" . | fromYaml) "access" dict -}}
{{- if .Values.ingress.enabled -}}
{{- $_ := set $own "public_url" (printf "%s://%s" (empty .Values.ingress.tlsSecret | ternary "http" "https") .Values.ingress.host) -}}
{{- end -}}
{{- $settings := mergeOverwrite $own (deepCopy .Values.settings) -}}
{{- if .Values.auth.enabled -}}
{{- $tokens := $settings.access.tokens | default list -}}
{{- range list "ingest" "score" "read" "admin" -}}
{{- $tokens = append $tokens (dict "scopes" (list .) "env" (printf "FLEETLENS_TOKEN_%s" (upper .))) -}}
{{- end -}}
{{- $_ := set $settings.access "tokens" $tokens -}}
{{- else -}}
{{- $_ := set $settings.access "allow_anonymous" true -}}
{{- end -}}
{{- toYaml $settings -}}
{{- end -}}

{{/* Changes when the pods must restart. Analytics reloads the sampling keys left out here. */}}
{{- define "fleetlens.settingsChecksum" -}}
{{- $settings := include "fleetlens.settings" . | fromYaml -}}
{{- $fixed := omit ($settings.sampling | default dict) "rules" "baseline_rate" "by_session" "cap_per_minute" "first_runs" -}}
{{- set $settings "sampling" $fixed | toJson | sha256sum -}}
{{- end -}}
