# What the tunnel adds to kubeadm's ClusterConfiguration. Merge it into the cluster's own.
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
apiServer:
  extraArgs:
    - {name: egress-selector-config-file, value: /etc/kubernetes/poolhub/egress-selector.yaml}
    # Sites share LAN addresses, so the manager finds a node by its name.
    - {name: kubelet-preferred-address-types, value: Hostname}
  extraVolumes:
    - {name: poolhub, hostPath: /etc/kubernetes/poolhub, mountPath: /etc/kubernetes/poolhub, readOnly: true, pathType: Directory}
