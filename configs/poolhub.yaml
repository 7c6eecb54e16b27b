# /etc/poolhub/poolhub.yaml. Keys are flag names; `poolhub --help-all` lists them all.

# The API server, its CA and the node's certificate. The node's name comes from that certificate.
kubeconfig: /etc/kubernetes/kubelet.conf

# Several API servers, in place of the kubeconfig's one.
#server-addr: [https://10.0.0.1:6443, https://10.0.0.2:6443]
#lb-mode: priority

# To join a pool, apply rbac.yaml, label each of the site's Nodes
# node-restriction.kubernetes.io/pool=site-a, and set these on every one of them.
#nodepool-name: site-a
#enable-coordinator: true
#coordinator-server-addr: https://192.168.1.10:10270

# And these on the node that has that address.
#serve-coordinator: true
#node-ip: 192.168.1.10
