apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-agent
  labels: {{- include "sluice.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "sluice.labels" . | nindent 6 }}
      app.kubernetes.io/component: agent
  template:
    metadata:
      labels: {{- include "sluice.labels" . | nindent 8 }}
        app.kubernetes.io/component: agent
    spec:
      {{- include "sluice.placement" . | nindent 6 }}
      containers:
        - name: agent
          {{- include "sluice.container" . | nindent 10 }}
          args:
            - agent
            - --kubernetes
            - --listen=:{{ .Values.metrics.port }}
            - --jobs-per-gpu={{ .Values.jobsPerGpu }}
            - {{ printf "--kubelet-dir=%s" .Values.kubeletDir | quote }}
            - {{ printf "--install-dir=%s" .Values.installDir | quote }}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          {{- $folders := dict "run" .Values.runDir "install" .Values.installDir }}
          {{- range list "device-plugins" "pod-resources" }}
          {{- $_ := set $folders . (printf "%s/%s" $.Values.kubeletDir .) }}
          {{- end }}
          # At the host's own paths, since the agent names them to the kubelet.
          volumeMounts:
            {{- range $name, $path := $folders }}
            - {name: {{ $name }}, mountPath: {{ quote $path }}}
            {{- end }}
      volumes:
        {{- range $name, $path := $folders }}
        - {name: {{ $name }}, hostPath: {path: {{ quote $path }}, type: DirectoryOrCreate}}
        {{- end }}
