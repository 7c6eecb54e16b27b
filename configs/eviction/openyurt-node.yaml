# On OpenYurt, yurt-manager copies this into the tolerations of the node's pods, other than
# DaemonSets' and static ones. It is a Go duration, and 0 means for ever. Do not combine it with
# tolerations.yaml: yurt-manager 1.7 expects each of those tolerations to have a limit.
#
#   kubectl patch node NAME --patch-file openyurt-node.yaml
metadata:
  labels:
    openyurt.io/is-edge-worker: "true"
  annotations:
    node.openyurt.io/autonomy-duration: "0"
