//! Which connections without a credential are the node's: those on loopback from a trusted user's
//! process that is not in a pod.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    path::Path,
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::{OnceCell, Semaphore};

use super::socket_owner::socket_owner;
use crate::listener::Peer;

/// How many processes are tried first, having held earlier connections.
const RECENT_LIMIT: usize = 8;
const RUNTIMES: [&str; 4] = ["containerd", "crio", "cri-dockerd", "socat"];
const CAP_SYS_PTRACE: u64 = 1 << 19;
const INITIAL_PID_NAMESPACE: &str = "pid:[4026531836]";

/// A connection, judged at its first request without a credential.
pub struct Origin {
    pub address: IpAddr,
    /// The client's end and the hub's, if both are on loopback without TLS.
    ends: Option<(SocketAddr, SocketAddr)>,
    is_node: OnceCell<bool>,
}

impl Origin {
    /// Where a new connection comes from. Its owner is looked up only when that matters.
    pub fn of(peer: &Peer) -> Self {
        let on_loopback = [peer.local, peer.remote].iter().all(|address| address.ip().to_canonical().is_loopback());
        Self {
            address: peer.remote.ip(),
            ends: (on_loopback && !peer.secure).then_some((peer.remote, peer.local)),
            is_node: OnceCell::new(),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
struct Holder {
    pid: u32,
    descriptor: u32,
}

/// Whose sockets count as the node's.
pub struct LocalCallers {
    uids: Vec<u32>,
    trusts_pods: bool,
    recent: Mutex<Vec<Holder>>,
    /// One search of every process at a time.
    searching: Semaphore,
}

impl LocalCallers {
    pub fn new(uids: Vec<u32>, trusts_pods: bool) -> Self {
        Self { uids, trusts_pods, recent: Mutex::default(), searching: Semaphore::new(1) }
    }

    /// How pods on the host's network are told from the node, and why not better.
    pub fn pod_check(&self) -> (&'static str, Option<&'static str>) {
        match blindness() {
            _ if self.trusts_pods => ("off", Some("--trust-host-network-pods is set")),
            Some(reason) => ("uid", Some(reason)),
            None => ("cgroup", None),
        }
    }

    /// It is decided once for each connection. If the owner cannot be found, it is not the node.
    pub async fn is_node(self: &Arc<Self>, origin: &Origin) -> bool {
        *origin.is_node.get_or_init(async || self.judge(origin).await.unwrap_or(false)).await
    }

    async fn judge(self: &Arc<Self>, origin: &Origin) -> Option<bool> {
        let (client, server) = origin.ends?;
        let (_, inode) = socket_owner(client, server).filter(|(uid, _)| self.uids.contains(uid))?;
        if self.trusts_pods {
            return Some(true);
        }
        let socket = format!("socket:[{inode}]");
        if let Some(verdict) = self.ask_recent(&socket, false) {
            return Some(verdict);
        }
        let (_turn, this) = (self.searching.acquire().await.ok()?, Arc::clone(self));
        tokio::task::spawn_blocking(move || this.search(&socket)).await.ok()
    }

    /// A client's next socket mostly has the descriptor of its last, or one of the next few.
    fn ask_recent(&self, socket: &str, thoroughly: bool) -> Option<bool> {
        let recent = self.recent.lock().clone();
        let find = |last: &Holder| match thoroughly {
            true => held_by(last.pid, socket),
            false => {
                (0..4).map(|step| Holder { descriptor: last.descriptor + step, ..*last }).find(|next| next.has(socket))
            }
        };
        self.trusts(recent.iter().find_map(find)?)
    }

    /// A pod can hide a socket, in a message to itself. So one that no process is seen to hold is
    /// the node's only where the hub cannot see every process.
    fn search(&self, socket: &str) -> bool {
        let anywhere = || self.trusts(numbered("/proc").into_iter().rev().find_map(|pid| held_by(pid, socket))?);
        self.ask_recent(socket, true).or_else(anywhere).unwrap_or_else(|| blindness().is_some())
    }

    fn trusts(&self, holder: Holder) -> Option<bool> {
        let mut recent = self.recent.lock();
        recent.retain(|known| known.pid != holder.pid);
        recent.insert(0, holder);
        recent.truncate(RECENT_LIMIT);
        drop(recent);
        let theirs = fs::read_to_string(format!("/proc/{}/cgroup", holder.pid)).ok()?;
        // A runtime dials for `kubectl port-forward`, and for a pod on the host's network it dials here.
        let name = fs::read_to_string(format!("/proc/{}/comm", holder.pid)).ok()?;
        Some(
            !RUNTIMES.contains(&name.trim_end())
                && !is_in_another_pod(&theirs, &fs::read_to_string("/proc/self/cgroup").ok()?),
        )
    }
}

impl Holder {
    fn has(self, socket: &str) -> bool {
        fs::read_link(format!("/proc/{}/fd/{}", self.pid, self.descriptor)).is_ok_and(|link| link == Path::new(socket))
    }
}

fn numbered(directory: &str) -> Vec<u32> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

fn held_by(pid: u32, socket: &str) -> Option<Holder> {
    let descriptors = numbered(&format!("/proc/{pid}/fd")).into_iter().rev();
    descriptors.map(|descriptor| Holder { pid, descriptor }).find(|holder| holder.has(socket))
}

/// Why some of the node's processes are hidden from the hub, if any are.
fn blindness() -> Option<&'static str> {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let capabilities =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    if capabilities.unwrap_or(0) & CAP_SYS_PTRACE == 0
        || fs::read_link("/proc/1/fd/0").is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied)
    {
        return Some("the hub may not look at other users' processes: that needs root with CAP_SYS_PTRACE");
    }
    // Pods' namespaces lie within kubelet's.
    let is_kubelet = |pid: u32| fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"kubelet\n");
    let sees_all = fs::read_link("/proc/self/ns/pid").is_ok_and(|link| link == Path::new(INITIAL_PID_NAMESPACE))
        || numbered("/proc").into_iter().any(is_kubelet);
    (!sees_all).then_some("the hub has a PID namespace of its own, without kubelet: as a pod it needs hostPID")
}

/// Takes two `/proc/<pid>/cgroup` files. What both paths begin with is left out, since the hub may
/// be a pod itself, or the whole node may run in one.
fn is_in_another_pod(theirs: &str, ours: &str) -> bool {
    // `pod<uid>` with the cgroupfs driver, `kubepods-<class>-pod<uid>.slice` with systemd's.
    let names_a_pod = |step: &str| {
        let uid = step.trim_end_matches(".slice").rsplit_once("pod").map_or("", |(_, uid)| uid);
        step.contains("kubepods") || (uid.len() >= 32 && uid.chars().all(|c| c.is_ascii_hexdigit() || "-_".contains(c)))
    };
    theirs.lines().zip(ours.lines()).any(|(theirs, ours)| {
        let mut ours = ours.split('/');
        theirs.split('/').skip_while(|step| ours.next() == Some(step)).any(names_a_pod)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pods_are_recognised_under_either_driver_and_from_any_vantage() {
        let (a, b) = ("0a1b2c3d-0000-4000-8000-00000000000a", "0a1b2c3d_0000_4000_8000_00000000000b");
        let service = "0::/system.slice/poolhub.service";
        let hub_pod = format!("0::/kubepods/burstable/pod{a}/hub");
        for (theirs, ours, expected) in [
            ("0::/system.slice/kubelet.service".to_owned(), service, false),
            ("0::/podruntime.slice/kubelet.service".into(), service, false),
            (
                format!("0::/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod{b}.slice/c.scope"),
                service,
                true,
            ),
            (format!("2:cpu:/kubepods/pod{a}/c\n0::/system.slice/containerd.service"), "2:cpu:/\n0::/", true),
            (format!("0::/kubepods/burstable/pod{b}/c"), &hub_pod, true),
            (format!("0::/kubepods/burstable/pod{a}/sidecar"), &hub_pod, false),
            (format!("0::/../../pod{b}/c"), "0::/", true),
            ("0::/../../../../system.slice/kubelet.service".into(), "0::/", false),
        ] {
            assert_eq!(is_in_another_pod(&theirs, ours), expected, "{theirs} from {ours}");
        }
    }
}
