# On OpenYurt, yurt-manager copies this into the tolerations of every pod of the node. It is a Go
# duration, and 0 means for ever.
#
#   kubectl patch node NAME --patch-file openyurt-node.yaml
metadata:
  labels:
    openyurt.io/is-edge-worker: "true"
  annotations:
    node.openyurt.io/autonomy-duration: "0"
