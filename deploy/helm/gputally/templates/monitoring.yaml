{{- $name := include "gputally.name" . }}
{{- $labels := merge (include "gputally.labels" . | fromYaml) .Values.monitoring.labels }}
{{- if and .Values.monitoring.serviceMonitor .Values.serve.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "gputally.selector" . | nindent 6 }}
  endpoints:
    - port: http
      interval: 1m
      scrapeTimeout: 50s
      honorLabels: true
      authorization:
        credentials: {name: {{ include "gputally.secret" . | quote }}, key: metrics-token}
{{- end }}
{{- with .Values.monitoring.dcgmExporter }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}-dcgm-exporter
  labels: {{ toJson $labels }}
spec:
  namespaceSelector:
    matchNames: [{{ .namespace | quote }}]
  selector:
    matchLabels: {app: {{ .app | quote }}}
  endpoints:
    - port: {{ .port | quote }}
      interval: 30s
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        - {action: replace, replacement: {{ $.Values.clusterName | default "in-cluster" | quote }}, targetLabel: cluster}
{{- end }}
{{- end }}
{{- if .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "files/rules.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboards }}
{{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-{{ base $path | trimSuffix ".json" }}
  labels: {{ merge (dict "grafana_dashboard" "1") $labels | toJson }}
data:
  gputally-{{ base $path }}: | {{- $.Files.Get $path | nindent 4 }}
{{- end }}
{{- end }}
