{{- if not .Values.clickhouse.external.url }}
{{- $name := printf "%s-clickhouse" (include "fleetlens.name" .) }}
{{- $component := list . "clickhouse" }}
{{- $bundled := .Values.clickhouse.bundled }}
{{- $files := dict "server.xml" (.Files.Get "files/clickhouse-server.xml") "users.xml" (.Files.Get "files/clickhouse-users.xml") "start.sh" (.Files.Get "files/clickhouse-start.sh") }}
{{- if .Values.grafana.enabled }}
{{- $_ := set $files "grafana.xml" (.Files.Get "files/provisioning/clickhouse/grafana-user.xml") }}
{{- $_ := set $files "grafana_password.xml" (.Files.Get "files/clickhouse-grafana-password.xml") }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  {{- include "fleetlens.metadata" $component | nindent 2 }}
data: {{- toYaml $files | nindent 2 }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  {{- include "fleetlens.metadata" $component | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "fleetlens.selector" $component | nindent 6 }}
  template:
    {{- include "fleetlens.podBasics" (dict "root" . "component" "clickhouse" "values" $bundled "checksum" (toJson $files | sha256sum) "security" $bundled.podSecurityContext) | nindent 4 }}
      terminationGracePeriodSeconds: 120
      containers:
        - name: clickhouse
          image: {{ quote $bundled.image }}
          # Skip the image's entry point, because it writes to /etc/clickhouse-server, which is read-only here.
          command: [sh, /etc/fleetlens/start.sh, clickhouse-server, --config-file=/etc/clickhouse-server/config.xml]
          workingDir: /var/lib/clickhouse
          env:
            - {name: CLICKHOUSE_WATCHDOG_ENABLE, value: "0"}
            - name: FLEETLENS_CLICKHOUSE__PASSWORD
              valueFrom: {secretKeyRef: {name: {{ include "fleetlens.secret" . | quote }}, key: clickhouse-password}}
            {{- if .Values.grafana.enabled }}
            - name: GRAFANA_CLICKHOUSE_PASSWORD
              valueFrom: {secretKeyRef: {name: {{ include "fleetlens.secret" . | quote }}, key: grafana-password}}
            {{- end }}
          {{- include "fleetlens.containerSecurity" . | nindent 10 }}
          resources: {{- toYaml $bundled.resources | nindent 12 }}
          ports:
            - {name: http-sql, containerPort: 8123}
          startupProbe:
            httpGet: {path: /ping, port: http-sql}
            periodSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /ping, port: http-sql}
            timeoutSeconds: 10
            failureThreshold: 12
          readinessProbe:
            httpGet: {path: /ping, port: http-sql}
            timeoutSeconds: 5
          volumeMounts:
            - {name: data, mountPath: /var/lib/clickhouse}
            - {name: server, mountPath: /etc/clickhouse-server/config.d, readOnly: true}
            - {name: users, mountPath: /etc/clickhouse-server/users.d, readOnly: true}
            - {name: start, mountPath: /etc/fleetlens, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: server
          configMap:
            name: {{ $name }}
            items:
              - {key: server.xml, path: server.xml}
        - name: users
          configMap:
            name: {{ $name }}
            items:
              - {key: users.xml, path: users.xml}
              {{- if .Values.grafana.enabled }}
              - {key: grafana.xml, path: grafana.xml}
              - {key: grafana_password.xml, path: grafana_password.xml}
              {{- end }}
        - name: start
          configMap:
            name: {{ $name }}
            items:
              - {key: start.sh, path: start.sh}
        - {name: tmp, emptyDir: {sizeLimit: 1Gi}}
  {{- include "fleetlens.claim" (list "data" $bundled.storage) | nindent 2 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  {{- include "fleetlens.metadata" $component | nindent 2 }}
spec:
  selector: {{- include "fleetlens.selector" $component | nindent 4 }}
  ports:
    - {name: http-sql, port: 8123, targetPort: http-sql}
{{- end }}
