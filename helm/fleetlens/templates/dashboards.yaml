{{- if .Values.grafana.enabled }}
{{- /* files/dashboards is a link, which a checkout without links turns into a text file. */ -}}
{{- $dashboards := .Files.Glob "files/dashboards/*.json" }}
{{- if not $dashboards }}
{{- fail "files/dashboards holds no dashboards. Use a whole checkout with its symbolic links, or set grafana.enabled=false." }}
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
