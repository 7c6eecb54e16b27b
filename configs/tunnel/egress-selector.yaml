# Sends the API server's connections to nodes, pods and Services through poolhub-manager.
# Put it in /etc/kubernetes/poolhub on each control-plane node, beside the manager's ca.crt.
apiVersion: apiserver.k8s.io/v1beta1
kind: EgressSelectorConfiguration
egressSelections:
  - name: cluster
    connection:
      proxyProtocol: HTTPConnect
      transport:
        tcp:
          # The chart's tunnel.host and tunnel.port.
          url: https://tunnel.example.com:10281
          tlsConfig:
            caBundle: /etc/kubernetes/poolhub/ca.crt
            clientCert: /etc/kubernetes/pki/apiserver-kubelet-client.crt
            clientKey: /etc/kubernetes/pki/apiserver-kubelet-client.key
