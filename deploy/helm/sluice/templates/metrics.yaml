{{- if .Values.metrics.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}-agent
  labels: {{- include "sluice.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "sluice.labels" . | nindent 6 }}
      app.kubernetes.io/component: agent
  podMetricsEndpoints:
    # So that `pod` and `namespace` stay each client's, and don't become the agent's.
    - {port: metrics, honorLabels: true}
{{- end }}
{{- if .Values.metrics.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  labels: {{- include "sluice.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  sluice.json: {{ .Files.Get "dashboards/sluice.json" | quote }}
{{- end }}
