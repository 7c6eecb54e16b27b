{{- $tunnel := .Values.tunnel -}}
{{- $listens := or $tunnel.enabled .Values.deltas.enabled -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: poolhub-manager
  labels: {app.kubernetes.io/name: poolhub-manager}
spec:
  replicas: {{ .Values.replicas }}
  selector: {matchLabels: {app.kubernetes.io/name: poolhub-manager}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: poolhub-manager}
    spec:
      serviceAccountName: poolhub-manager
      {{- include "pod" . | nindent 6 }}
      containers:
        - {{ include "container" . | nindent 10 | trim }}
          args:
            - {{ print "--namespace=" .Values.hubNamespace | quote }}
            - --health-bind-address=0.0.0.0:10280
            - --evictions={{ .Values.evictions.enabled }}
            {{- with .Values.evictions.longestOutage }}
            - {{ print "--longest-outage=" . | quote }}
            {{- end }}
            - --fleet-view={{ .Values.fleetView.enabled }}
            - --approve-certificates={{ .Values.certificates.enabled }}
            - {{ print "--hub-ips=" (join "," .Values.certificates.hubIPs) | quote }}
            {{- if $listens }}
            {{- $host := required "tunnel.host is required with tunnel.enabled or deltas.enabled" $tunnel.host }}
            - {{ printf (ternary "--tunnel-addr=https://[%s]:%v" "--tunnel-addr=https://%s:%v" (contains ":" $host)) $host $tunnel.port | quote }}
            - --tunnel={{ $tunnel.enabled }}
            - --tunnel-tls-dir=/etc/poolhub-manager
            - --tunnel-replicas=poolhub-manager-replicas.{{ .Release.Namespace }}.svc:10281
            - {{ print "--api-server-names=" (join "," $tunnel.apiServerNames) | quote }}
            {{- end }}
            {{- if .Values.deltas.enabled }}
            - --deltas
            - --filter-topology={{ .Values.deltas.filterTopology }}
            {{- range .Values.deltas.resources }}
            - {{ print "--delta-resources=" . | quote }}
            {{- end }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 10280}
            - {name: tunnel, containerPort: 10281}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, timeoutSeconds: 5, periodSeconds: 3}
          {{- if $listens }}
          volumeMounts: [{name: tls, mountPath: /etc/poolhub-manager, readOnly: true}]
      volumes: [{name: tls, secret: {secretName: {{ $tunnel.existingSecret | default "poolhub-manager-tls" | quote }}}}]
          {{- end }}
---
# Prometheus scrapes each replica, and each asks the others for a hub's tunnel.
apiVersion: v1
kind: Service
metadata:
  name: poolhub-manager-replicas
  labels: {app.kubernetes.io/name: poolhub-manager}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: poolhub-manager}
  ports: [{name: metrics, port: 10280}]
