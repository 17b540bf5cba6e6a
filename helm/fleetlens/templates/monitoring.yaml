{{- $name := include "fleetlens.name" . }}
{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  {{- include "fleetlens.metadata" (list . "monitoring") | nindent 2 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels: {{- include "fleetlens.release" . | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ .Values.serviceMonitor.interval }}
      {{- if .Values.auth.enabled }}
      authorization:
        credentials: {name: {{ include "fleetlens.secret" . | quote }}, key: read-token}
      {{- end }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
{{- $scope := printf `namespace="%s", job=~"%s-(collector-pods|analytics|api)"` .Release.Namespace $name }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  {{- include "fleetlens.metadata" (list . "monitoring") | nindent 2 }}
    {{- with .Values.prometheusRule.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- .Files.Get "files/alert-rules.yaml" | replace "SCOPE" $scope | replace "REPLICAS" (toString .Values.analytics.replicas) | nindent 2 }}
{{- end }}
