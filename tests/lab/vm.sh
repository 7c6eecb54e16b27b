#!/usr/bin/env bash
# A node in a virtual machine: Debian with its own kernel, systemd and cgroup v2, under qemu's software emulation.
# Needs root. All but `image` must run in the lab's network namespace, after `node.sh network`.
#
#   vm.sh image DIR       builds the kernel and the disk that every machine starts from
#   vm.sh boot DIR N      runs node N until it is killed; DIR holds its disk
#   vm.sh clean DIR N     removes what a killed node leaves behind
#   vm.sh run N LINE      runs a shell command in it, as root
#
# DIR/settings gives IMAGE, and may give CLOCK. The machine sees DIR/../tools, as of its first boot, at /opt/lab.
set -euo pipefail

guest=$(dirname "$(readlink -f "$0")")/guest

image() {
  local root=$1/root mirror
  local packages=systemd-sysv,udev,dbus,kmod,linux-image-cloud-amd64,containerd,runc,containernetworking-plugins
  packages+=,iptables,nftables,conntrack,iproute2,ethtool,curl,procps,tini,systemd-container,systemd-timesyncd
  if [ "$(cat "$1/packages" 2>/dev/null)" != $packages ]; then
    # shellcheck disable=SC2016 # $(REPO_URI) is apt's syntax
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m1 '/debian/$')
    rm -rf "$root" "$1/guest"
    unshare --mount --pid --fork debootstrap --variant=minbase --include=$packages bookworm "$root" "$mirror"
    rm -f "$root"/var/cache/apt/archives/*.deb "$root/etc/hostname"
    : >"$root/etc/resolv.conf"
    printf '[Time]\nFallbackNTP=\n' >"$root/etc/systemd/timesyncd.conf"
    echo $packages >"$1/packages"
  fi
  ! diff -r "$guest" "$1/guest" >/dev/null 2>&1 || return 0
  install -D -t "$root/etc/systemd/system" -m 644 "$guest"/*.{service,socket}
  install -D -m 644 "$guest/10-kubeadm.conf" "$root/etc/systemd/system/kubelet.service.d/10-kubeadm.conf"
  install -D -m 644 "$guest/containerd.toml" "$root/etc/containerd/config.toml"
  install -D -m 755 "$guest/lab.sh" "$root/usr/local/sbin/lab"
  systemctl --root="$root" enable lab.service lab-shell.socket kubelet.service
  mkdir -p "$root"/{opt/lab,var/log/journal}
  rm -rf "$1/base.img" "$1/guest"
  mkfs.ext4 -q -d "$root" "$1/base.img" 6G
  cp -r "$guest" "$1/guest"
}

boot() {
  cd "$1"
  # shellcheck source=/dev/null
  . ./settings
  [ -e disk.qcow2 ] || qemu-img create -q -f qcow2 -F raw -b "$IMAGE/base.img" disk.qcow2
  [ -e tools.img ] || mkfs.ext4 -q -O ^has_journal -d ../tools tools.img 2G
  ip tuntap add "n$2" mode tap
  ip link set "n$2" master site up
  exec qemu-system-x86_64 -accel tcg -nodefaults -display none -m 2048 -serial stdio -rtc "base=${CLOCK:-utc}" \
    -kernel "$IMAGE/root/vmlinuz" -initrd "$IMAGE/root/initrd.img" \
    -append "root=/dev/vda rw console=ttyS0 net.ifnames=0 mitigations=off systemd.hostname=n$2" \
    -drive file=disk.qcow2,if=virtio -drive file=tools.img,if=virtio,format=raw,readonly=on -device virtio-rng-pci \
    -netdev "tap,id=lan,ifname=n$2,script=no,downscript=no" -device "virtio-net-pci,netdev=lan,mac=02:00:00:00:00:1$2,romfile="
}

clean() {
  ip link delete "n$2" 2>/dev/null || true
}

# The machine's second address is never cut. The answer is a line of the status, the output and the errors.
run() {
  local status output errors
  exec 3<>"/dev/tcp/10.77.0.2$1/2222"
  base64 -w0 <<<"$2" >&3
  echo >&3
  IFS=: read -r -t 900 status output errors <&3
  base64 -d <<<"$output"
  base64 -d <<<"$errors" >&2
  return "$status"
}

case ${1:-} in
  image | boot | clean | run) "$@" ;;
  *) echo "usage: see the top of $0" >&2; exit 2 ;;
esac
