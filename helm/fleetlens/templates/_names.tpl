{{/* The base name has at most 40 characters, to leave room for a component's name and a StatefulSet's suffixes. */}}
{{- define "fleetlens.name" -}}
{{- $name := contains "fleetlens" .Release.Name | ternary .Release.Name (printf "%s-fleetlens" .Release.Name) | replace "." "-" -}}
{{- if gt (len $name) 40 -}}
{{ trunc 33 $name | trimSuffix "-" }}-{{ sha256sum $name | trunc 6 }}
{{- else -}}
{{ $name }}
{{- end -}}
{{- end -}}

{{- define "fleetlens.secret" -}}
{{ .Values.existingSecret | default (include "fleetlens.name" .) }}
{{- end -}}

{{- define "fleetlens.release" -}}
app.kubernetes.io/name: fleetlens
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* Takes (list $ component). */}}
{{- define "fleetlens.selector" -}}
{{ include "fleetlens.release" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{/* Takes (list $ component). The output ends with the labels, so the caller can add more labels. */}}
{{- define "fleetlens.metadata" -}}
{{- $ := first . -}}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "fleetlens.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
  helm.sh/chart: {{ printf "%s-%s" $.Chart.Name $.Chart.Version | replace "+" "_" }}
{{- end -}}
