#!/usr/bin/env bash
# A real node (containerd, poolhub, kubelet, kube-proxy) in namespaces of its own. Needs root, and must
# run in the lab's network namespace, which scripts/test makes.
#
#   node.sh delegate COMMAND    runs a command in which nodes can boot; with cgroup v2 that needs systemd
#   node.sh network             the bridge that nodes and the control plane share
#   node.sh images FILE         an archive with the busybox and pause images
#   node.sh images FILE PROGRAM NAME    one with the image NAME, which also has that program and its libraries
#   node.sh boot DIR N          runs node N until it is killed; DIR is its disk
#   node.sh clean DIR N         removes what a killed node leaves behind
#   node.sh cut N | heal N      black-holes or restores its link to the control plane
#   node.sh bytes N             what that link has carried, both ways and with IP headers
#
# DIR/hub.sh, if there is one, starts the hub. DIR/settings gives BIN, CA, KUBECONFIG_FILE and GATES,
# and may give KUBELET_FLAG, HOST_KUBE_PROXY=no, CNI=none and INIT=systemd. What DIR/etc holds is added to /etc.
# NODE_IP gives kubelet an address that only this node can reach, as behind a NAT.
# With CNI=none, an add-on puts its plugin in /var/lib/cni/bin and its settings in /var/lib/cni/net.d.
# With systemd, HUB and HUB_FLAGS make a node that has a hub and kube-proxy, and can shut down cleanly.
set -euo pipefail

self=$(readlink -f "$0")
# shellcheck source=tests/lab/systemd.sh
. "$(dirname "$self")/systemd.sh"
controllers=(cpu cpuacct cpuset memory devices freezer blkio pids systemd)

wait_for() {
  local deadline=$((SECONDS + 60))
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || { echo "gave up waiting for: $*" >&2; return 1; }
    sleep 0.02
  done
}

network() {
  if ip route show default | grep -q .; then
    echo "refusing to change a network namespace that has a default route: run scripts/test" >&2
    exit 1
  fi
  ip link set lo up
  ip link show site >/dev/null 2>&1 || {
    ip link add site type bridge
    ip link set site address 02:00:00:00:00:01 up
    ip address add 10.77.0.1/24 dev site
  }
  nft -f - <<'RULES'
flush ruleset
table inet lab {
  set cut { type ipv4_addr; }
  chain from_node { type filter hook input priority -300; ip saddr @cut drop; }
  chain to_node { type filter hook output priority -300; ip daddr @cut drop; }
}
RULES
  local node
  for node in 1 2 3 4; do
    nft -f - <<RULES
add counter inet lab n$node
add rule inet lab from_node ip saddr 10.77.0.1$node counter name n$node
add rule inet lab to_node ip daddr 10.77.0.1$node counter name n$node
RULES
  done
}

images() {
  local work applet digest
  work=$(mktemp -d)
  mkdir -p "$work/root/"{bin,etc,tmp}
  cp "$(command -v busybox)" "$work/root/bin/busybox"
  for applet in $(busybox --list); do [ "$applet" = busybox ] || ln -s busybox "$work/root/bin/$applet"; done
  if [ $# -gt 1 ]; then
    strip -o "$work/root/bin/$(basename "$2")" "$2"
    ldd "$2" | grep -o '/[^ ]*' | xargs cp -L --parents -t "$work/root"
  fi
  tar -C "$work/root" -cf "$work/layer.tar" .
  digest=$(sha256sum "$work/layer.tar" | cut -d' ' -f1)
  cat >"$work/config.json" <<CONFIG
{"architecture": "$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')", "os": "linux",
 "config": {"Cmd": ["sleep", "2147483647"], "Env": ["PATH=/bin"]}, "rootfs": {"type": "layers", "diff_ids": ["sha256:$digest"]}}
CONFIG
  printf '[{"Config": "config.json", "RepoTags": ["%s"], "Layers": ["layer.tar"]}]' "${3:-localhost/busybox:lab}" >"$work/manifest.json"
  tar -C "$work" -cf "$1" layer.tar config.json manifest.json
  rm -r "$work"
}

is_unified() {
  ! grep -q '^[1-9][0-9]*:.*memory' /proc/self/cgroup
}

own_cgroup() {
  echo "/sys/fs/cgroup$(sed -n 's/^0:://p' /proc/self/cgroup)"
}

move_to() {
  mkdir -p "$1"
  echo $$ >"$1/cgroup.procs"
}

# With cgroup v2, only a cgroup without processes can give controllers to its children.
move_below() {
  move_to "$1/$2"
  sed 's/[^ ]\+/+&/g' "$1/cgroup.controllers" >"$1/cgroup.subtree_control"
}

delegate() {
  is_unified || exec "$@"
  exec systemd-run --quiet --scope --property=Delegate=yes "$self" delegated "$@"
}

delegated() {
  move_below "$(own_cgroup)" lab
  exec "$@"
}

# The node's cgroups are children of the caller's, whose limits therefore still apply.
enter_cgroups() {
  local controller parent group
  for controller in "${controllers[@]}"; do
    parent=/sys/fs/cgroup/$controller$(awk -F: -v name="$controller" '$2 ~ "(^|,|=)" name "(,|$)" {print $3}' /proc/self/cgroup)
    group=${parent%/}/$2
    [[ $parent != */$2 ]] || continue # mounted together with an earlier controller
    mkdir -p "$group"
    echo "$group" >>"$1/cgroups"
    if [ "$controller" = cpuset ]; then cp "$parent/cpuset.cpus" "$parent/cpuset.mems" "$group"; fi
    echo $$ >"$group/cgroup.procs"
  done
  # A node's systemd keeps its units in the second hierarchy too. Two that shared it would end each other's units.
  if [ -d /sys/fs/cgroup/unified ]; then
    group=/sys/fs/cgroup/unified$(sed -n 's/^0:://p' /proc/self/cgroup)/$2
    echo "$group" >>"$1/cgroups"
    move_to "$group"
  fi
}

boot() {
  mkdir -p "$1"/{var-lib,var-log,cni}
  local name group=
  name=$(basename "$(dirname "$1")")-n$2
  if is_unified; then
    group=$(dirname "$(own_cgroup)")/$name
    echo "$group" >>"$1/cgroups"
    move_to "$group"
  else
    enter_cgroups "$1" "$name"
  fi
  exec unshare --cgroup "$self" separate "$1" "$2" "$group"
}

# The node's cgroup namespace has its root at the third argument, with cgroup v2.
separate() {
  [ -z "$3" ] || move_below "$3" init
  exec 9</proc/self/ns/net
  exec unshare --net --mount --pid --uts --ipc --fork --kill-child --mount-proc --propagation private \
    tini -- "$self" inside "$1" "$2"
}

clean() {
  local group
  if [ -f "$1/cgroups" ]; then
    while read -r group; do
      [ ! -d "$group" ] || wait_for find "$group" -depth -type d -delete
    done <"$1/cgroups"
    rm "$1/cgroups"
  fi
  ip link delete "n$2" 2>/dev/null || true
}

isolate() {
  hostname "n$2"
  [ "${INIT:-}" != systemd ] || [ -d var-lib/dpkg ] || cp -a /var/lib/dpkg var-lib
  mount -t tmpfs tmpfs /run
  mount --bind "$1/var-lib" /var/lib
  mount --bind "$1/var-log" /var/log
  [ ! -d "$1/etc" ] || mount -t overlay -o "lowerdir=$1/etc:/etc" overlay /etc
  umount -R /sys
  mount -t sysfs sysfs /sys
  mount_cgroups
  pin_sysctls
  mount --make-rshared /
}

mount_cgroups() {
  local controller
  if is_unified; then
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    return
  fi
  mount -t tmpfs tmpfs /sys/fs/cgroup
  for controller in "${controllers[@]}"; do
    mkdir "/sys/fs/cgroup/$controller"
    mount -t cgroup -o "$(awk -F: -v name="$controller" '$2 ~ "(^|,|=)" name "(,|$)" {print $2}' /proc/self/cgroup |
      sed 's/^name=/none,&/')" cgroup "/sys/fs/cgroup/$controller"
  done
}

# kubelet would write these machine-wide settings. It sees plain files with the values it wants.
pin_sysctls() {
  local setting file
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run)
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
  done
}

# Descriptor 9 is the lab's network namespace.
connect() {
  local other
  ip link add eth0 address "02:00:00:00:00:1$1" type veth peer name "n$1" netns /proc/self/fd/9
  nsenter --net=/proc/self/fd/9 ip link set "n$1" master site up
  exec 9<&-
  ip link set lo up
  ip link set eth0 up
  ip address add "10.77.0.1$1/24" dev eth0
  [ -z "${NODE_IP:-}" ] || ip address add "$NODE_IP/32" dev lo
  ip route add default via 10.77.0.1
  for other in 1 2 3; do
    [ "$other" = "$1" ] || [ "${CNI:-}" = none ] || ip route add "10.244.$other.0/24" via "10.77.0.1$other"
  done
  echo 1 >/proc/sys/net/ipv4/ip_forward
}

configure() {
  local plugins=/usr/lib/cni networks=$PWD/cni
  [ -x $plugins/bridge ] || plugins=/opt/cni/bin
  if [ "${CNI:-}" = none ]; then
    mkdir -p /var/lib/cni/{bin,net.d}
    ln -sf $plugins/* /var/lib/cni/bin
    plugins=/var/lib/cni/bin networks=/var/lib/cni/net.d
  fi
  cat >containerd.toml <<CONFIG
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/busybox:lab"
  restrict_oom_score_adj = true
  cni = { bin_dir = "$plugins", conf_dir = "$networks" }
CONFIG
  # Addresses are leased in /run, so pods come back from a reboot with new ones, as with a stock CNI.
  cat >cni/10-lab.conflist <<CONFIG
{"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "bridge", "bridge": "cni0", "isGateway": true, "hairpinMode": true,
 "ipam": {"type": "host-local", "dataDir": "/run/ipam", "routes": [{"dst": "0.0.0.0/0"}],
  "ranges": [[{"subnet": "10.244.$1.0/24", "rangeStart": "10.244.$1.$((10 + 20 * $(wc -l <boots)))"}]]}}]}
CONFIG
  cat >kubelet.yaml <<CONFIG
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: ${NODE_IP:-10.77.0.1$1}
authentication: {x509: {clientCAFile: $CA}}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
failSwapOn: false
protectKernelDefaults: true
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
evictionHard: {memory.available: 0%, nodefs.available: 0%, nodefs.inodesFree: 0%, imagefs.available: 0%}
imageGCHighThresholdPercent: 100
resolvConf: ""
clusterDNS: [10.96.0.10]
volumePluginDir: /var/lib/kubelet/plugins-volume
${STATIC_PODS:+staticPodPath: $STATIC_PODS}
CONFIG
}

inside() {
  cd "$1"
  # shellcheck source=/dev/null
  . ./settings
  date >>boots
  isolate "$1" "$2"
  connect "$2"
  configure "$2"
  [ "${INIT:-}" != systemd ] || boot_systemd "$2"
  touch /run/lab-node-booted
  containerd --config containerd.toml >>containerd.log 2>&1 &
  if [ -f hub.sh ]; then
    sh hub.sh >>"../n$2.hub.log" 2>&1 &
    # As systemd orders them.
    wait_for bash -c ': </dev/tcp/127.0.0.1/10261'
  fi
  wait_for test -S /run/containerd/containerd.sock
  [ -e imported ] || { ctr -n k8s.io images import ../images.tar && touch imported; }
  # Before 1.30, client-go has streaming lists only behind a variable.
  if [[ $("$BIN/kubelet" --version) = *v1.2?.* ]]; then
    [ "$GATES" != WatchListClient=true ] || export ENABLE_CLIENT_GO_WATCH_LIST_ALPHA=1
    GATES=
  fi
  "$BIN/kubelet" --config=kubelet.yaml --kubeconfig="$KUBECONFIG_FILE" --node-ip="${NODE_IP:-10.77.0.1$2}" \
    --feature-gates="$GATES" "${KUBELET_FLAG:---v=2}" >>kubelet.log 2>&1 &
  [ "${HOST_KUBE_PROXY:-}" = no ] || "$BIN/kube-proxy" --kubeconfig="$KUBECONFIG_FILE" --proxy-mode=iptables --cluster-cidr=10.244.0.0/16 \
    --conntrack-max-per-core=0 --oom-score-adj=0 --feature-gates="$GATES" >>kube-proxy.log 2>&1 &
  wait
}

case ${1:-} in
  delegate | delegated | network | images | boot | separate | clean | inside | init) "$@" ;;
  cut) nft add element inet lab cut "{ 10.77.0.1$2 }" ;;
  heal) nft delete element inet lab cut "{ 10.77.0.1$2 }" ;;
  bytes) nft list counter inet lab "n$2" | sed -n 's/.* bytes //p' ;;
  *) echo "usage: see the top of $0" >&2; exit 2 ;;
esac
