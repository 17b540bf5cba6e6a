{{- if .Values.disruptionBudgets.enabled }}
{{- range list "collector" "analytics" "api" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "fleetlens.name" $ }}-{{ . }}
  {{- include "fleetlens.metadata" (list $ .) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "fleetlens.selector" (list $ .) | nindent 6 }}
{{- end }}
{{- end }}
