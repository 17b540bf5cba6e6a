{{- $name := printf "%s-api" (include "fleetlens.name" .) }}
{{- $role := list . "api" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  {{- include "fleetlens.metadata" $role | nindent 2 }}
spec:
  {{- if not .Values.api.autoscaling.enabled }}
  replicas: {{ .Values.api.replicas }}
  {{- end }}
  selector:
    matchLabels: {{- include "fleetlens.selector" $role | nindent 6 }}
  template: {{- include "fleetlens.pod" $role | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  {{- include "fleetlens.metadata" $role | nindent 2 }}
  {{- with .Values.api.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.api.service.type }}
  selector: {{- include "fleetlens.selector" $role | nindent 4 }}
  ports:
    - {name: http, port: 8420, targetPort: http}
