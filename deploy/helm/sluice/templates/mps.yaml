{{- if .Values.mps }}
# The daemon ends with its pod, and its clients with it. So it has a pod of its own, which an upgrade
# leaves alone.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-mps
  labels: {{- include "sluice.labels" . | nindent 4 }}
spec:
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: {{- include "sluice.labels" . | nindent 6 }}
      app.kubernetes.io/component: mps
  template:
    metadata:
      labels: {{- include "sluice.labels" . | nindent 8 }}
        app.kubernetes.io/component: mps
    spec:
      {{- include "sluice.placement" . | nindent 6 }}
      # MPS knows its clients by their process ids, and talks to them through /dev/shm.
      hostPID: true
      hostIPC: true
      containers:
        - name: mps
          {{- include "sluice.container" . | nindent 10 }}
          args: [agent, --mps, --listen=none]
          volumeMounts:
            - {name: run, mountPath: {{ quote .Values.runDir }}}
      volumes:
        - {name: run, hostPath: {path: {{ quote .Values.runDir }}, type: DirectoryOrCreate}}
{{- end }}
