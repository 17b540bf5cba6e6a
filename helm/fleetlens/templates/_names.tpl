{{/* At most 40 characters, which leaves room for a component and for the suffixes of a StatefulSet. */}}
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

{{/* Takes (list $ component), and ends inside the labels, so that more may follow. */}}
{{- define "fleetlens.metadata" -}}
{{- $ := first . -}}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "fleetlens.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
  helm.sh/chart: {{ printf "%s-%s" $.Chart.Name $.Chart.Version | replace "+" "_" }}
{{- end -}}
