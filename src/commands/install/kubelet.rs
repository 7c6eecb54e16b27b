//! Points kubelet at the hub with one drop-in. None of kubelet's own files is touched.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
};

use super::{
    Action, Checks, Component, Direction, InstallError, Survey,
    action::systemctl,
    unit::{MARK, UNITS},
};
use crate::{
    config::installed::Variables,
    identity::ClusterAccess,
    node::kubelet::{processes, values_of, words_of},
};

const KUBECONFIG: &str = "/etc/poolhub/kubelet.kubeconfig";
const DROP_IN: &str = "99-poolhub.conf";

/// A running kubelet.
pub struct Kubelet {
    pub pid: u32,
    arguments: Vec<String>,
    /// The unit's own `ExecStart`, as it is written.
    command: String,
}

/// Each process that was started with the hub's kubeconfig, and its program.
fn users_of_the_hub() -> impl Iterator<Item = (u32, String)> {
    let names_it = |word: &String| word.trim_start_matches("--kubeconfig=") == KUBECONFIG;
    processes().filter_map(move |pid| {
        Some((pid, Some(words_of(pid, "cmdline")).filter(|words| words.iter().any(names_it))?.swap_remove(0)))
    })
}

/// From `systemctl cat`: the last `ExecStart` that is not the drop-in's.
fn exec_start(unit_files: &str) -> Option<String> {
    let (mut is_ours, mut joined, mut found) = (false, String::new(), None);
    for line in unit_files.lines().map(str::trim) {
        if line.starts_with("# /") && [".conf", ".service"].iter().any(|ending| line.ends_with(ending)) {
            is_ours = line.ends_with(DROP_IN);
        }
        if line.starts_with(['#', ';']) || is_ours {
            continue;
        }
        match line.strip_suffix('\\') {
            Some(continued) => joined += &format!("{} ", continued.trim_end()),
            None => {
                let whole = std::mem::take(&mut joined) + line;
                let value = whole.split_once('=').filter(|(key, _)| key.trim() == "ExecStart");
                found = value.map(|(_, value)| value.trim().to_owned()).or(found);
            }
        }
    }
    found.filter(|command| !command.is_empty())
}

impl Kubelet {
    fn main_pid(unit: &str) -> Option<u32> {
        systemctl(&format!("show --value --property=MainPID {unit}")).ok()?.parse().ok().filter(|&pid| pid > 0)
    }

    /// The kubelet that this unit runs now.
    pub fn find(unit: &str) -> Result<Self, InstallError> {
        let pid = Self::main_pid(unit).ok_or_else(|| InstallError::UnitNotRunning(unit.into()))?;
        let command =
            exec_start(&systemctl(&format!("cat {unit}"))?).ok_or_else(|| InstallError::NoExecStart(unit.into()))?;
        Ok(Self { pid, arguments: words_of(pid, "cmdline"), command })
    }

    /// The unit that an install has given the drop-in.
    pub fn redirected_unit() -> Option<String> {
        let mut directories = fs::read_dir(UNITS).ok()?.flatten().filter(|entry| entry.path().join(DROP_IN).exists());
        directories.find_map(|entry| Some(entry.file_name().to_str()?.strip_suffix(".d")?.into()))
    }

    /// Last first, as they count.
    fn kubeconfigs(&self) -> impl Iterator<Item = &str> {
        values_of(&self.arguments, "--kubeconfig")
    }

    /// Whether it runs with the kubeconfig that leads to the hub.
    pub fn uses_the_hub(&self) -> bool {
        self.kubeconfigs().next() == Some(KUBECONFIG)
    }

    /// `None` also if that leads to another hub.
    pub fn own_kubeconfig(&self) -> Option<String> {
        let file = self.kubeconfigs().find(|&file| file != KUBECONFIG)?;
        let file = fs::read_link(format!("/proc/{}/cwd", self.pid)).unwrap_or_default().join(file);
        let is_plain = ClusterAccess::server_of(&file).is_some_and(|server| server.starts_with("http://"));
        file.to_str().filter(|_| !is_plain).map(String::from)
    }

    /// Its `HTTPS_PROXY` and `NO_PROXY`, apart from values that a file of variables cannot hold.
    pub fn proxy_variables(&self) -> Variables {
        let pair = |variable: String| variable.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned()));
        let is_wanted = |(name, value): &(String, String)| {
            ["HTTPS_PROXY", "NO_PROXY"].contains(&&*name.to_uppercase()) && !value.contains(['\'', '\n'])
        };
        words_of(self.pid, "environ").into_iter().filter_map(pair).filter(is_wanted).collect()
    }

    /// Flags added to a wrapper's line might not reach kubelet.
    fn is_started_directly(&self) -> bool {
        let program =
            self.command.split_whitespace().next().unwrap_or_default().trim_matches(['"', '\'', '-', '+', '!', ':']);
        self.arguments.first().is_some_and(|running| Path::new(running).file_name() == Path::new(program).file_name())
            && self.kubeconfigs().next().is_some()
    }
}

fn drop_in(node: &Survey) -> PathBuf {
    format!("{UNITS}/{}.d/{DROP_IN}", node.setup.kubelet_unit).into()
}

/// Around changes to kubelet's unit. A rollback restarts it as it was.
fn restarting(node: &Survey, changes: impl IntoIterator<Item = Action>) -> Vec<Action> {
    let restart =
        format!("{} {}", if node.must_stay_ready() { "restart" } else { "try-restart" }, node.setup.kubelet_unit);
    let undo = [restart.clone(), "daemon-reload".into()].map(Action::OnRollback);
    let stays_ready = node.must_stay_ready().then_some(Action::AwaitNode);
    undo.into_iter().chain(changes).chain([Action::reload(), Action::Systemctl(restart)]).chain(stays_ready).collect()
}

/// The component for kubelet.
pub struct Redirect;

impl Component for Redirect {
    fn name(&self) -> &'static str {
        "kubelet"
    }

    fn check(&self, node: &Survey, checks: &mut Checks) {
        if node.direction == Direction::Uninstall && !node.setup.force {
            let restored = node.kubelet.as_ref().and_then(|kubelet| Some(kubelet.as_ref().ok()?.pid));
            checks
                .problems
                .extend(users_of_the_hub().filter(|(pid, _)| Some(*pid) != restored).map(|(pid, program)| {
                format!(
                    "{program} (process {pid}) still uses {KUBECONFIG}. Point it elsewhere; --force goes on regardless"
                )
            }));
        }
        checks.notes.extend(node.is_reset.then(|| "the node has been reset, so kubelet is not started".into()));
        let Some(kubelet) = node.kubelet.as_ref().filter(|_| node.must_stay_ready()) else { return };
        let advice = if node.direction == Direction::Uninstall { "; --force goes on regardless" } else { "" };
        let is_loopback = |address: SocketAddr| address.ip().is_loopback() || address.ip().is_unspecified();
        let problem = match (kubelet, &node.is_ready) {
            (Err(cause), _) => cause.to_string(),
            (_, Err(cause)) => cause.to_string(),
            (Ok(kubelet), Ok(is_ready)) if node.direction == Direction::Install => match () {
                () if !kubelet.is_started_directly() => format!(
                    "{} does not start kubelet itself with --kubeconfig. Give --kubelet-unit= and point kubelet at the hub yourself",
                    node.setup.kubelet_unit
                ),
                () if !node.config.as_ref().and_then(|config| config.proxy_address).is_some_and(is_loopback) => {
                    "kubelet is the node only on loopback; change --bind-proxy-address".into()
                }
                () if !is_ready && !kubelet.uses_the_hub() => {
                    "the Node is not Ready now, so the hub's effect could not be judged".into()
                }
                () => return,
            },
            _ => return,
        };
        checks.problems.push(problem + advice);
    }

    fn reconcile(&self, node: &Survey, earlier: &[&Action]) -> Vec<Action> {
        let Some(mut proxy) = node.config.as_ref().and_then(|config| config.proxy_address) else { return Vec::new() };
        if proxy.ip().is_unspecified() {
            proxy.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let kubeconfig =
            include_str!("../../../configs/kubelet.kubeconfig").replace("127.0.0.1:10261", &proxy.to_string());
        let kubeconfig = Action::write(KUBECONFIG, kubeconfig, 0o644);
        let Some(Ok(kubelet)) = &node.kubelet else { return kubeconfig.into_iter().collect() };
        let unit = format!(
            "{MARK}# It repeats kubelet's own ExecStart, so run the install again after changing that.\n\
             [Unit]\nWants=poolhub.service\nAfter=poolhub.service\n\n\
             [Service]\nExecStart=\nExecStart={} --kubeconfig={KUBECONFIG} --bootstrap-kubeconfig=\n",
            kubelet.command
        );
        let changes = Vec::from_iter(kubeconfig.into_iter().chain(Action::write(drop_in(node), unit, 0o644)));
        let has_restarted = earlier.iter().any(|action| matches!(action, Action::AwaitHub));
        // Only a restart makes kubelet fetch its pods' tokens for a new store.
        let is_store_new = node.config.iter().flat_map(|config| &config.store).any(|store| !store.directory.exists());
        if changes.is_empty() && kubelet.uses_the_hub() && !is_store_new {
            return has_restarted.then_some(Action::AwaitNode).into_iter().collect();
        }
        (!has_restarted).then_some(Action::AwaitHub).into_iter().chain(restarting(node, changes)).collect()
    }

    fn remove(&self, node: &Survey) -> Vec<Action> {
        let restore = node.kubelet.iter().flat_map(|_| restarting(node, Action::remove_with_directory(&drop_in(node))));
        restore.chain(Action::remove_with_directory(Path::new(KUBECONFIG))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_units_own_command_is_found_under_drop_ins_and_continuations() {
        let unit = "# /lib/systemd/system/kubelet.service\n[Service]\nExecStart=/usr/bin/kubelet\n\n\
            # /etc/systemd/system/kubelet.service.d/10-kubeadm.conf\nExecStartPre=/bin/true\nExecStart=\n\
            ExecStart = /usr/bin/kubelet \\\n  # why\n  $ARGS --a=%H \\\r\n  --b\n#ExecStart=/old\n\n\
            # /etc/systemd/system/kubelet.service.d/99-poolhub.conf\nExecStart=\nExecStart=/ours\n";
        assert_eq!(exec_start(unit).unwrap(), "/usr/bin/kubelet $ARGS --a=%H --b");
        assert_eq!(exec_start("ExecStart=/a\nExecStart=\n"), None);
    }
}
