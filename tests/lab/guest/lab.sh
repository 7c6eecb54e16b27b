#!/usr/bin/env bash
# The lab's program inside a virtual machine.
#
#   lab start    sets the clock, the network and the kernel up, at each boot
#   lab shell    answers one `vm.sh run`
set -euo pipefail

start() {
  local index=${HOSTNAME#n}
  # systemd moves a clock that is before its own build date. Not every init does.
  date --set="@$(cat /sys/class/rtc/rtc0/since_epoch)"
  modprobe --all overlay br_netfilter virtio_net
  sysctl net.ipv4.ip_forward=1
  mount -o ro /dev/vdb /opt/lab
  ip link set eth0 up
  ip address add "10.77.0.1$index/24" dev eth0
  ip address add "10.77.0.2$index/24" dev eth0
  ip route add default via 10.77.0.1
  mkdir -p /etc/cni/net.d
  cat >/etc/cni/net.d/10-lab.conflist <<CONFIG
{"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "bridge", "bridge": "cni0", "isGateway": true,
 "ipam": {"type": "host-local", "dataDir": "/run/ipam", "ranges": [[{"subnet": "10.244.$index.0/24"}]]}}]}
CONFIG
}

shell() {
  local line status=0 errors
  errors=$(mktemp -p /run)
  read -r line
  line=$(bash -c "$(base64 -d <<<"$line")" </dev/null 2>"$errors" | base64 -w0) || status=$?
  echo "$status:$line:$(base64 -w0 "$errors")"
  rm "$errors"
}

"$@"
