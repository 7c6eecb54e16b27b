# Build it with `docker build --target manager`, and push it to a registry of your own.
image: localhost/poolhub-manager:0.1.0
imagePullSecrets: []
replicas: 2

# Where the hubs read the ConfigMap yurt-hub-cfg: their --namespace.
hubNamespace: kube-system
# The rights of configs/rbac.yaml. They stay after an uninstall, since pools work without the manager.
poolRights: true

evictions:
  enabled: true
  # Also evict from a node that has been unreachable for this long, such as 72h. Empty means never.
  longestOutage: ""

fleetView:
  enabled: true

# A hub's serving certificate can pass for the API server's.
certificates:
  enabled: false
  # The hubs' --dummy-if-ip.
  hubIPs: [169.254.2.1, "fd00::2:1"]

# Hubs get Services and EndpointSlices from the manager, as compressed changes. It needs tunnel.host, but not tunnel.enabled.
deltas:
  enabled: false
  # Further pool-scoped resources, each as GROUP/VERSION/RESOURCE.
  resources: []
  # Send a pool no change of another site's endpoints in a Service with pool topology.
  filterTopology: false

tunnel:
  enabled: false
  # The name or IP address, and the port, at which hubs and API servers reach the Service below.
  host: ""
  port: 10281
  service:
    # With NodePort, the port above is the nodes' port too.
    type: LoadBalancer
    annotations: {}
  # A Secret with tls.crt, tls.key and ca.crt for that host. Without one, the chart makes a CA and a certificate for ten years.
  existingSecret: ""
  # The common names of the client certificates in the API servers' egress configuration.
  apiServerNames: [kube-apiserver-kubelet-client]

resources:
  requests: {cpu: 50m, memory: 64Mi}
  limits: {memory: 512Mi}
priorityClassName: system-cluster-critical
# The manager never runs on a node of a pool.
nodeSelector: {}
tolerations:
  - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
extraArgs: []
