{{- if (.Values.backup).enabled }}
{{- $backup := .Values.backup }}
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ include "fleetlens.name" . }}-backup
  {{- include "fleetlens.metadata" (list . "backup") | nindent 2 }}
spec:
  schedule: {{ required "backup.schedule is required when backup.enabled is true." $backup.schedule | quote }}
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      # Each attempt writes to a new folder.
      backoffLimit: 2
      template:
        {{- include "fleetlens.podBasics" (dict "root" . "component" "backup" "values" $backup "checksum" (include "fleetlens.settingsChecksum" .) "security" .Values.podSecurityContext) | nindent 8 }}
          restartPolicy: Never
          containers:
            - name: backup
              args: [backup, --config, /etc/fleetlens/fleetlens.yaml, {{ required "backup.url is required when backup.enabled is true." $backup.url | quote }}]
              {{- include "fleetlens.container" (list . "backup") | nindent 14 }}
          {{- include "fleetlens.volumes" (list . "backup") | nindent 10 }}
{{- end }}
