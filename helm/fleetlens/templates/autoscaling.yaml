{{- range $role, $kind := dict "collector" "StatefulSet" "api" "Deployment" }}
{{- $autoscaling := (get $.Values $role).autoscaling }}
{{- if $autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "fleetlens.name" $ }}-{{ $role }}
  {{- include "fleetlens.metadata" (list $ $role) | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: {{ $kind }}, name: {{ include "fleetlens.name" $ }}-{{ $role }}}
  minReplicas: {{ $autoscaling.minReplicas }}
  maxReplicas: {{ $autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: {{ $autoscaling.cpuPercent }}}}
  {{- if eq $role "collector" }}
  # Scale down slowly. While ClickHouse is down, collectors use little CPU but cannot empty their spools.
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 1800
      policies: [{type: Pods, value: 1, periodSeconds: 600}]
  {{- end }}
{{- end }}
{{- end }}
