#!/usr/bin/env bash
# The part of node.sh for a node that boots systemd, with containerd and kubelet as units laid out as
# kubeadm's are. Its root is a copy-on-write view of this machine's /usr and /etc, with nothing enabled.

# kubelet's own files, and the units.
furnish() {
  local units=root/etc/systemd/system
  find root/usr/lib/systemd/{system,system-generators} -mindepth 1 -maxdepth 1 \( -name '*.wants' -o -name '*-generator' \) -exec rm -r {} +
  rm -rf $units root/etc/{fstab,machine-id,kubernetes,poolhub,default/poolhub} root/usr/{,local/}bin/poolhub root/usr/lib/systemd/system/{poolhub,kubelet}.*
  mkdir -p $units/{kubelet.service.d,multi-user.target.wants} root/etc/kubernetes/{manifests,pki} /var/lib/kubelet/pki
  hostname >root/etc/hostname
  systemd-id128 new >root/etc/machine-id
  cp "$CA" root/etc/kubernetes/pki/ca.crt
  cp "../$(hostname).pem" /var/lib/kubelet/pki/kubelet-client-current.pem
  cat >root/etc/kubernetes/kubelet.conf <<CONFIG
apiVersion: v1
kind: Config
current-context: default
contexts: [{name: default, context: {cluster: default, user: default}}]
clusters: [{name: default, cluster: {server: "https://10.77.0.1:6443", certificate-authority-data: $(base64 -w0 "$CA")}}]
users:
  - name: default
    user:
      client-certificate: /var/lib/kubelet/pki/kubelet-client-current.pem
      client-key: /var/lib/kubelet/pki/kubelet-client-current.pem
CONFIG
  cat >$units/containerd.service <<UNIT
[Service]
Type=notify
ExecStart=$(command -v containerd) --config $PWD/containerd.toml
ExecStartPost=$(command -v ctr) -n k8s.io images import $PWD/../images.tar
KillMode=process
Delegate=yes
UNIT
  printf '[Unit]\nAfter=containerd.service\nStartLimitIntervalSec=0\n[Service]\nExecStart=/usr/bin/kubelet\nRestart=always\nRestartSec=1\n' >$units/kubelet.service
  cat >$units/kubelet.service.d/10-kubeadm.conf <<UNIT
[Service]
Environment="KUBELET_KUBECONFIG_ARGS=--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf --kubeconfig=/etc/kubernetes/kubelet.conf"
Environment="KUBELET_CONFIG_ARGS=--config=$PWD/kubelet.yaml"
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
ExecStart=
ExecStart=$BIN/kubelet \$KUBELET_KUBECONFIG_ARGS \$KUBELET_CONFIG_ARGS \$KUBELET_KUBEADM_ARGS
UNIT
  echo "KUBELET_KUBEADM_ARGS=\"--node-ip=10.77.0.1$1\"" >/var/lib/kubelet/kubeadm-flags.env
  ln -s ../{containerd,kubelet}.service /usr/lib/systemd/system/systemd-journald.service $units/multi-user.target.wants
  [ -z "${HUB:-}" ] || { furnish_hub && furnish_logind; }
  touch furnished
}

# The hub starts before kubelet and kube-proxy, and so stops after them. It is restarted as the package's is.
furnish_hub() {
  local units=root/etc/systemd/system
  cp "$HUB" root/usr/local/bin/poolhub
  cp "$KUBECONFIG_FILE" root/etc/kubernetes/hub.conf
  cat >$units/poolhub.service <<UNIT
[Service]
Type=notify
ExecStart=/usr/local/bin/poolhub --kubeconfig /etc/kubernetes/kubelet.conf ${HUB_FLAGS:-}
Restart=always
RestartSec=1
StandardOutput=append:$(dirname "$PWD")/$(hostname).hub.log
UNIT
  cat >$units/kubelet.service.d/20-hub.conf <<UNIT
[Unit]
After=poolhub.service systemd-logind.service
[Service]
Environment="KUBELET_KUBECONFIG_ARGS=--kubeconfig=/etc/kubernetes/hub.conf --rotate-certificates=false --v=2"
StandardOutput=append:$PWD/kubelet.log
UNIT
  cat >$units/kube-proxy.service <<UNIT
[Unit]
After=poolhub.service
[Service]
ExecStart=$BIN/kube-proxy --kubeconfig=/etc/kubernetes/hub.conf --proxy-mode=iptables --cluster-cidr=10.244.0.0/16 \
  --conntrack-max-per-core=0 --oom-score-adj=0
StandardOutput=append:$PWD/kube-proxy.log
UNIT
  ln -s ../{poolhub,kube-proxy}.service $units/multi-user.target.wants
}

# The node's own logind, on a bus in the node's own /run. It tells kubelet of a shutdown.
furnish_logind() {
  local units=root/etc/systemd/system
  mkdir -p root/etc/systemd/logind.conf.d root/var
  ln -s ../run root/var/run
  printf '[Login]\nInhibitDelayMaxSec=600\n' >root/etc/systemd/logind.conf.d/lab.conf
  # logind wants a kernel module, and the kernel is the machine's.
  ln -s /dev/null $units/modprobe@.service
  ln -s /usr/lib/systemd/system/{dbus,systemd-logind}.service $units/multi-user.target.wants
}

boot_systemd() {
  local part
  for part in usr etc; do
    mkdir -p {root,changes,work}/$part
    mount -t overlay -o "lowerdir=/$part,upperdir=changes/$part,workdir=work/$part" overlay root/$part
  done
  for part in bin sbin lib lib64; do ln -sfn usr/$part root/$part; done
  printf 'rotateCertificates: true\nstaticPodPath: /etc/kubernetes/manifests\n' >>kubelet.yaml
  [ -z "${HUB:-}" ] || printf 'shutdownGracePeriod: 60s\nshutdownGracePeriodCriticalPods: 20s\n' >>kubelet.yaml
  [ -e furnished ] || furnish "$1"
  cp "$(dirname "${BASH_SOURCE[0]}")"/{node,systemd}.sh .
  local unified=0
  # nspawn gives the controllers of its own cgroup to the container, so no other process may be in it.
  ! is_unified || { unified=1 && move_to /sys/fs/cgroup/machine; }
  # runc needs calls that nspawn would filter. The machine's own settings stay read-only.
  SYSTEMD_SECCOMP=0 SYSTEMD_NSPAWN_UNIFIED_HIERARCHY=$unified SYSTEMD_NSPAWN_LOCK=0 exec systemd-nspawn --directory=root --machine="$(hostname)" \
    --register=no --keep-unit --link-journal=no --resolv-conf=off --timezone=off --console=pipe --capability=all \
    --bind=/var/lib --bind=/var/log --bind="$(dirname "$PWD")":"$(dirname "$PWD")":norbind \
    --bind-ro="$BIN" --bind-ro="$(dirname "$(readlink -f "$BIN/kubelet")")" "$PWD/node.sh" init
}

# Process 1 of the container, which then becomes systemd.
init() {
  umount -R /sys/fs/cgroup
  mount_cgroups
  pin_sysctls
  mkdir /run/proc
  mount -t proc proc /run/proc
  mount --bind /run/proc/sys/net /proc/sys/net
  umount /run/proc
  mknod /dev/kmsg c 1 3
  mount --make-rshared /
  touch /run/lab-node-booted
  exec /usr/lib/systemd/systemd --unit=multi-user.target
}
