{{- if .Values.ingress.enabled }}
{{- $name := include "fleetlens.name" . }}
{{- $host := required "ingress.host is required when ingress.enabled is true." .Values.ingress.host }}
{{- $annotations := deepCopy (.Values.ingress.annotations | default dict) }}
{{- if .Values.ingress.otlp }}
{{- /* Both nginx controllers answer 413 above 1 MiB by default, and an SDK then drops the spans. */}}
{{- $limit := printf "%sm" (include "fleetlens.requestMebibytes" .) }}
{{- $annotations = merge $annotations (dict "nginx.ingress.kubernetes.io/proxy-body-size" $limit "nginx.org/client-max-body-size" $limit) }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $name }}
  {{- include "fleetlens.metadata" (list . "api") | nindent 2 }}
  {{- with $annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecret }}
  tls:
    - {hosts: [{{ quote $host }}], secretName: {{ quote . }}}
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          {{- range ternary (list "traces" "logs") list .Values.ingress.otlp }}
          - path: /v1/{{ . }}
            pathType: Exact
            backend: {service: {name: {{ $name }}-collector, port: {name: otlp-http}}}
          {{- end }}
          - path: /
            pathType: Prefix
            backend: {service: {name: {{ $name }}-api, port: {name: http}}}
{{- end }}
