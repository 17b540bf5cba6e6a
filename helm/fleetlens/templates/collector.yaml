{{- $name := printf "%s-collector" (include "fleetlens.name" .) }}
{{- $role := list . "collector" }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  {{- include "fleetlens.metadata" $role | nindent 2 }}
spec:
  {{- if not .Values.collector.autoscaling.enabled }}
  replicas: {{ .Values.collector.replicas }}
  {{- end }}
  serviceName: {{ $name }}-pods
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "fleetlens.selector" $role | nindent 6 }}
  template: {{- include "fleetlens.pod" $role | nindent 4 }}
  {{- include "fleetlens.claim" (list "spool" .Values.collector.spool) | nindent 2 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  {{- include "fleetlens.metadata" $role | nindent 2 }}
  {{- with .Values.collector.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.collector.service.type }}
  selector: {{- include "fleetlens.selector" $role | nindent 4 }}
  ports:
    - {name: otlp-grpc, port: 4317, targetPort: otlp-grpc, appProtocol: grpc}
    - {name: otlp-http, port: 4318, targetPort: otlp-http}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-pods
  {{- include "fleetlens.metadata" $role | nindent 2 }}
spec:
  clusterIP: None
  # This Service is only for scraping. It includes unready pods, because their metrics show what is wrong.
  publishNotReadyAddresses: true
  selector: {{- include "fleetlens.selector" $role | nindent 4 }}
  ports:
    - {name: http, port: 8420, targetPort: http}
