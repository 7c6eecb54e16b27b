# /etc/poolhub/poolhub.yaml. Keys are flag names; `poolhub --help-all` lists them all.

# The API server, its CA and the node's certificate. The node's name comes from that certificate.
kubeconfig: /etc/kubernetes/kubelet.conf

# Several API servers, in place of the kubeconfig's one.
#server-addr: [https://10.0.0.1:6443, https://10.0.0.2:6443]
#lb-mode: priority

# To join a pool, apply rbac.yaml, label each of the site's Nodes
# node-restriction.kubernetes.io/pool=site-a, and set this on every one of them.
#pool: auto

# Leases that live on site, and what people there may do with this node's pods.
#site-leases: [shop/checkout-*]
#site-access: logs
