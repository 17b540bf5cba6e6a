{{- if .Values.grafana.enabled }}
{{- /* files/dashboards is a symbolic link. A checkout without link support turns it into a text file. */ -}}
{{- $dashboards := .Files.Glob "files/dashboards/*.json" }}
{{- if not $dashboards }}
{{- fail "files/dashboards contains no dashboards. Use a full checkout that keeps symbolic links, or set grafana.enabled=false." }}
{{- end }}
{{- range $path, $_ := $dashboards }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "fleetlens.name" $ }}-dashboard-{{ base $path | trimSuffix ".json" | replace "_" "-" }}
  {{- include "fleetlens.metadata" (list $ "grafana") | nindent 2 }}
    {{- with $.Values.grafana.dashboardLabels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- with $.Values.grafana.dashboardAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  fleetlens-{{ base $path }}: {{ $.Files.Get $path | toJson }}
{{- end }}
{{- end }}
