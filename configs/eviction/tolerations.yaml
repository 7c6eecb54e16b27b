# Keeps a workload's pods bound to a node that the cloud cannot reach. Without these, Kubernetes adds
# the same tolerations with a limit of 300 s.
#
#   kubectl patch deployment NAME --patch-file tolerations.yaml
#
# The patch replaces the workload's tolerations, so add any that it has. DaemonSets need none.
spec:
  template:
    spec:
      tolerations:
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute}
