{{- if .Values.networkPolicy.enabled }}
{{- $from := .Values.networkPolicy }}
{{- $metrics := dict "from" $from.prometheus "ports" (list 8420) }}
{{- $policies := dict "analytics" (list $metrics) }}
{{- $controller := ternary $from.ingressController list .Values.ingress.enabled }}
{{- $otlp := dict "from" (ternary $controller list .Values.ingress.otlp) "ports" (list 4318) }}
{{- $_ := set $policies "collector" (list $metrics (dict "from" $from.agents "ports" (list 4317 4318)) $otlp) }}
{{- $_ := set $policies "api" (list $metrics (dict "from" $from.readers "ports" (list 8420)) (dict "from" $controller "ports" (list 8420))) }}
{{- if not .Values.clickhouse.external.url }}
{{- $own := dict "podSelector" (dict "matchLabels" (include "fleetlens.release" . | fromYaml)) }}
{{- $peers := prepend (ternary $from.grafana list .Values.grafana.enabled) $own }}
{{- $_ := set $policies "clickhouse" (list (dict "from" $peers "ports" (list 8123))) }}
{{- end }}
{{- range $component, $rules := $policies }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "fleetlens.name" $ }}-{{ $component }}
  {{- include "fleetlens.metadata" (list $ $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "fleetlens.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- range $rules }}
    {{- /* Skip a rule with no peers, because Kubernetes would read it as allowing everyone. */}}
    {{- if .from }}
    - from: {{- toYaml .from | nindent 8 }}
      ports:
        {{- range .ports }}
        - port: {{ . }}
        {{- end }}
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}
