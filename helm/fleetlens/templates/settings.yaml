apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "fleetlens.name" . }}
  {{- include "fleetlens.metadata" (list . "settings") | nindent 2 }}
data:
  fleetlens.yaml: |
    {{- include "fleetlens.settings" . | nindent 4 }}
