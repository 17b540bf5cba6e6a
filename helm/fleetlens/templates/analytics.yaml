{{- $name := printf "%s-analytics" (include "fleetlens.name" .) }}
{{- $role := list . "analytics" }}
# This is a StatefulSet only so that the pods are numbered. Their state is in ClickHouse.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  {{- include "fleetlens.metadata" $role | nindent 2 }}
spec:
  replicas: {{ .Values.analytics.replicas }}
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "fleetlens.selector" $role | nindent 6 }}
  template: {{- include "fleetlens.pod" $role | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  {{- include "fleetlens.metadata" $role | nindent 2 }}
spec:
  clusterIP: None
  # This Service is only for scraping. It includes unready pods, because their metrics show what is wrong.
  publishNotReadyAddresses: true
  selector: {{- include "fleetlens.selector" $role | nindent 4 }}
  ports:
    - {name: http, port: 8420, targetPort: http}
