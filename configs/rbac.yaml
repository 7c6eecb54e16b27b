# What nodes need beyond the Node authorizer. A lone hub that serves only kubelet needs none of it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: poolhub
rules:
  # One copy for the node, and one WAN watch for the pool. Add any --pool-scope-resources here.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [get, list, watch]
  # The pool's members. Not needed with --pool-members.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [apps.openyurt.io]
    resources: [nodepools, nodebuckets]
    verbs: [get, list, watch]
  # kube-proxy as a host service, which acts as the node.
  - apiGroups: [""]
    resources: [endpoints]
    verbs: [get, list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [get, list, watch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: poolhub
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: poolhub
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:nodes
---
# Live settings. Without this a hub uses its flags and its config file alone.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: poolhub
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [yurt-hub-cfg]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: poolhub
  namespace: kube-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: poolhub
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:nodes
