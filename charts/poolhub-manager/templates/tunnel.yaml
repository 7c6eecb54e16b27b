{{- with .Values.tunnel }}
{{- if or .enabled $.Values.deltas.enabled }}
apiVersion: v1
kind: Service
metadata:
  name: poolhub-manager
  annotations: {{ toJson .service.annotations }}
spec:
  type: {{ .service.type | quote }}
  selector: {app.kubernetes.io/name: poolhub-manager}
  ports:
    - name: tunnel
      port: {{ .port }}
      targetPort: tunnel
      {{- if eq .service.type "NodePort" }}
      nodePort: {{ .port }}
      {{- end }}
{{- if not .existingSecret }}
{{- /* The API servers have a copy of the CA, so an upgrade keeps it for as long as the host is the same. */}}
{{- $present := lookup "v1" "Secret" $.Release.Namespace "poolhub-manager-tls" }}
{{- $data := $present.data }}
{{- if ne (dig "metadata" "annotations" "poolhub.io/host" "" $present) .host }}
{{- $ca := genCA "poolhub-manager-ca" 3650 }}
{{- $isIP := regexMatch "^[0-9.]+$|:" .host }}
{{- $own := genSignedCert "poolhub-manager" (ternary (list .host) list $isIP) (ternary list (list .host) $isIP) 3650 $ca }}
{{- $data = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $own.Cert) "tls.key" (b64enc $own.Key) }}
{{- end }}
---
apiVersion: v1
kind: Secret
metadata:
  name: poolhub-manager-tls
  annotations: {poolhub.io/host: {{ quote .host }}}
type: kubernetes.io/tls
data: {{ toJson $data }}
{{- end }}
{{- end }}
{{- end }}
