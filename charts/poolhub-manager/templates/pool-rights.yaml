{{- if .Values.poolRights }}
{{- /* The rules of configs/rbac.yaml under another name, so that both may be applied. */}}
{{- $metadata := dict "name" "poolhub-nodes" "annotations" (dict "helm.sh/resource-policy" "keep") }}
{{- $namespaced := merge (dict "namespace" .Values.hubNamespace) $metadata }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{ toJson $metadata }}
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [apps.openyurt.io], resources: [nodepools, nodebuckets], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [endpoints], verbs: [get, list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [get, list, watch]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{ toJson $namespaced }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [yurt-hub-cfg], verbs: [get, list, watch]}
{{- range $kind, $of := dict "ClusterRole" $metadata "Role" $namespaced }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toJson $of }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: poolhub-nodes}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}]
{{- end }}
{{- end }}
