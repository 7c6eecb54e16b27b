{{- /*
Nothing else would evict the pods that the manager holds. So a Job gives them their tolerations back, after an uninstall and
after an upgrade or a rollback that turns evictions off. It has rights of its own, since the manager's are gone by then.
*/}}
{{- $hooks := dict "uninstall" "post-delete" }}
{{- if not .Values.evictions.enabled }}
{{- $_ := set $hooks "release-pods" "post-upgrade,post-rollback" }}
{{- end }}
{{- range $command, $hook := $hooks }}
{{- $annotations := dict "helm.sh/hook" $hook "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $own := dict "name" (print "poolhub-manager-" $command) "of" $.Release.Namespace "annotations" $annotations }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{ pick $own "name" "annotations" | toJson }}
{{- include "grant" $own }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, patch]}
  {{- if eq $command "uninstall" }}
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], resourceNames: [sites.poolhub.io], verbs: [delete]}
{{- include "grant" (merge (dict "namespace" $.Values.hubNamespace) $own) }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [yurt-hub-cfg], verbs: [patch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [poolhub-manager], verbs: [get, update, delete]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  {{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $own.name }}
  annotations: {{ merge (dict "helm.sh/hook-weight" "1") $annotations | toJson }}
spec:
  template:
    spec:
      serviceAccountName: {{ $own.name }}
      restartPolicy: Never
      {{- include "pod" $ | nindent 6 }}
      containers:
        - {{ include "container" $ | nindent 10 | trim }}
          args: [{{ $command }}, {{ print "--namespace=" $.Values.hubNamespace | quote }}]
{{- end }}
