# The hub as a static pod, for a node without systemd. Put it in kubelet's manifest directory, and
# once /v1/readyz answers OK, start kubelet with --kubeconfig=configs/kubelet.kubeconfig.
apiVersion: v1
kind: Pod
metadata:
  name: poolhub
  namespace: kube-system
spec:
  hostNetwork: true
  # With SYS_PTRACE and DAC_READ_SEARCH, this lets it tell kubelet from a pod on the host's network.
  hostPID: true
  priorityClassName: system-node-critical
  priority: 2000001000
  containers:
    - name: poolhub
      image: localhost/poolhub:0.1.0
      # It must start without a registry.
      imagePullPolicy: IfNotPresent
      command: [poolhub, --kubeconfig=/etc/kubernetes/kubelet.conf]
      securityContext:
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        # The runtime's AppArmor profile hides other processes' descriptors. Before 1.30 this is an annotation.
        appArmorProfile: {type: Unconfined}
        capabilities:
          drop: [ALL]
          add: [NET_ADMIN, SYS_PTRACE, DAC_READ_SEARCH]
      resources:
        requests: {cpu: 20m, memory: 32Mi}
      livenessProbe:
        httpGet: {host: 127.0.0.1, port: 10267, path: /v1/healthz}
        timeoutSeconds: 5
        failureThreshold: 6
      readinessProbe:
        httpGet: {host: 127.0.0.1, port: 10267, path: /v1/readyz}
      volumeMounts:
        - {name: kubernetes, mountPath: /etc/kubernetes}
        - {name: root, mountPath: /var/lib/yurthub}
        - {name: kubelet-pki, mountPath: /var/lib/kubelet/pki, readOnly: true}
  volumes:
    - {name: kubernetes, hostPath: {path: /etc/kubernetes, type: Directory}}
    - {name: root, hostPath: {path: /var/lib/yurthub, type: DirectoryOrCreate}}
    - {name: kubelet-pki, hostPath: {path: /var/lib/kubelet/pki, type: DirectoryOrCreate}}
