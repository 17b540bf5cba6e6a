{{/* The `clickhouse` section of the settings file. */}}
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

{{/* The names of all the tokens, as a JSON list. Each is the key NAME-token of the Secret. */}}
{{- define "fleetlens.tokenNames" -}}
{{- $names := list "ingest" "score" "read" "admin" -}}
{{- range .Values.auth.tokens -}}
{{- if has .name $names -}}
{{- fail (printf "auth.tokens: the name %q is already taken." .name) -}}
{{- end -}}
{{- $names = append $names .name -}}
{{- end -}}
{{- toJson $names -}}
{{- end -}}

{{/* The settings file: the chart's defaults, overridden by the user's settings. */}}
{{- define "fleetlens.settings" -}}
{{- $own := dict "host" "0.0.0.0" "data_dir" "/var/lib/fleetlens" "clickhouse" (include "fleetlens.clickhouse" . | fromYaml) "access" dict -}}
{{- if .Values.ingress.enabled -}}
{{- $_ := set $own "public_url" (printf "%s://%s" (empty .Values.ingress.tlsSecret | ternary "http" "https") .Values.ingress.host) -}}
{{- end -}}
{{- $settings := mergeOverwrite $own (deepCopy .Values.settings) -}}
{{- if .Values.auth.enabled -}}
{{- $tokens := $settings.access.tokens | default list -}}
{{- range list "ingest" "score" "read" "admin" -}}
{{- $tokens = append $tokens (dict "scopes" (list .) "file" (printf "/etc/fleetlens-tokens/%s" .)) -}}
{{- end -}}
{{- range .Values.auth.tokens -}}
{{- $token := set (pick . "name" "scopes" "where") "file" (printf "/etc/fleetlens-tokens/%s" .name) -}}
{{- with .bytesPerSecond -}}
{{- $_ := set $token "bytes_per_second" . -}}
{{- end -}}
{{- $tokens = append $tokens $token -}}
{{- end -}}
{{- $_ := set $settings.access "tokens" $tokens -}}
{{- with $settings.sign_on -}}
{{- $_ := required "settings.sign_on needs ingress.enabled or settings.public_url." $settings.public_url -}}
{{- $_ := set . "client_secret" (dict "file" "/etc/fleetlens-sign-on/client-secret") -}}
{{- $_ := set . "session_secret" (dict "file" "/etc/fleetlens-sign-on/session-secret") -}}
{{- end -}}
{{- else if or .Values.auth.tokens $settings.sign_on -}}
{{- fail "auth.tokens and settings.sign_on need auth.enabled. Without it, anyone can read and erase data." -}}
{{- else -}}
{{- $_ := set $settings.access "allow_anonymous" true -}}
{{- with $settings.access.allowed_hosts -}}
{{- /* Setting allowed_hosts turns on the Host check, so add the chart's own host names to the list. */ -}}
{{- $hosts := . -}}
{{- range list "collector" "api" -}}
{{- $hosts = append $hosts (printf "%s-%s.%s" (include "fleetlens.name" $) . $.Release.Namespace) -}}
{{- end -}}
{{- if $.Values.ingress.enabled -}}
{{- $hosts = append $hosts $.Values.ingress.host -}}
{{- end -}}
{{- $_ := set $settings.access "allowed_hosts" (uniq $hosts) -}}
{{- end -}}
{{- end -}}
{{- toYaml $settings -}}
{{- end -}}

{{/* settings.limits.request_bytes in whole MiB, rounded up. MB is read as MiB, so the result is never too small. */}}
{{- define "fleetlens.requestMebibytes" -}}
{{- $given := (.Values.settings.limits).request_bytes | default "64MiB" -}}
{{- $text := kindIs "string" $given | ternary (toString $given) (toString (int64 $given)) | lower -}}
{{- $unit := get (dict "k" 1024 "m" 1048576 "g" 1073741824) (regexFind "[kmg]" $text) | default 1 -}}
{{- divf (mulf (regexFind "[0-9.]+" $text) $unit) 1048576 | ceil | int -}}
{{- end -}}

{{/* A change in this checksum restarts the pods. It omits the sampling keys that analytics reloads by itself. */}}
{{- define "fleetlens.settingsChecksum" -}}
{{- $settings := include "fleetlens.settings" . | fromYaml -}}
{{- $fixed := omit ($settings.sampling | default dict) "rules" "baseline_rate" "by_session" "cap_per_minute" "first_runs" -}}
{{- set $settings "sampling" $fixed | toJson | sha256sum -}}
{{- end -}}
