{{- $own := dict "name" "poolhub-manager" "of" .Release.Namespace -}}
apiVersion: v1
kind: ServiceAccount
metadata: {name: poolhub-manager}
{{- include "grant" $own }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  {{- if or .Values.evictions.enabled .Values.fleetView.enabled .Values.certificates.enabled }}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- end }}
  {{- if .Values.evictions.enabled }}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch, delete]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [nodes, persistentvolumeclaims], verbs: [get]}
  {{- end }}
  {{- if .Values.fleetView.enabled }}
  - {apiGroups: [poolhub.io], resources: [sites], verbs: [list, watch, create, patch, delete]}
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [sites.poolhub.io]
    verbs: [create, patch]
  {{- end }}
  {{- if .Values.certificates.enabled }}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [get, list, watch]}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests/approval], verbs: [update]}
  - {apiGroups: [certificates.k8s.io], resources: [signers], resourceNames: [kubernetes.io/kubelet-serving], verbs: [approve]}
  {{- end }}
  {{- if .Values.deltas.enabled }}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  {{- range concat (list "/v1/services" "discovery.k8s.io/v1/endpointslices") .Values.deltas.resources }}
  - {apiGroups: [{{ splitList "/" . | first | quote }}], resources: [{{ splitList "/" . | last | quote }}], verbs: [list, watch]}
  {{- end }}
  {{- end }}
{{- $settings := merge (dict "namespace" .Values.hubNamespace) $own }}
{{- include "grant" $settings }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [yurt-hub-cfg], verbs: [list, watch, create, patch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [poolhub-manager], verbs: [get, update]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
{{- if .Values.evictions.enabled }}
{{- include "grant" (merge (dict "namespace" "kube-node-lease") $own) }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get]}
{{- end }}
{{- if .Values.certificates.enabled }}
{{- include "grant" (merge (dict "namespace" "default") $own) }}
rules:
  - {apiGroups: [""], resources: [services], resourceNames: [kubernetes], verbs: [get]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [get]}
{{- end }}
