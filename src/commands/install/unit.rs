//! The hub's service and socket.

use std::{collections::BTreeSet, fs, os::unix::ffi::OsStrExt, path::Path};

use super::{
    Action, Checks, Component, Direction, Survey,
    action::systemctl,
    files::{PACKAGED_BINARY, binary, check_writable},
    yurthub,
};
use crate::config::Config;

/// Where an administrator's units and drop-ins go.
pub const UNITS: &str = "/etc/systemd/system";
const PACKAGED_UNITS: [&str; 2] = ["/lib/systemd/system", "/usr/lib/systemd/system"];
/// The first line of each unit and drop-in that an install writes.
pub const MARK: &str = "# Written by `poolhub install`, and removed by `poolhub uninstall`.\n";
const SHIPPED: [(&str, &str); 2] = [
    ("poolhub.service", include_str!("../../../systemd/poolhub.service")),
    ("poolhub.socket", include_str!("../../../systemd/poolhub.socket")),
];

/// Whether a package has installed the unit.
pub fn is_packaged() -> bool {
    PACKAGED_UNITS.iter().any(|directory| Path::new(directory).join("poolhub.service").exists())
}

fn drop_in(unit: &str) -> String {
    format!("{UNITS}/{unit}.d/10-install.conf")
}

/// One optional path in a unit's list. `None` if it cannot be written there.
fn quoted(path: &Path) -> Option<String> {
    let path = path.to_str().filter(|path| !path.contains(|c: char| c.is_control() || "\"\\'".contains(c)))?;
    Some(format!("\"-{}\"", path.replace('%', "%%")))
}

/// The unit that would mount a directory, escaped as systemd.unit(5) says.
fn mount_unit(path: &Path) -> String {
    let escaped = |(index, &byte): (usize, &u8)| match byte {
        b'/' => "-".into(),
        _ if byte.is_ascii_alphanumeric() || b":_".contains(&byte) || (byte == b'.' && index > 0) => {
            char::from(byte).into()
        }
        _ => format!("\\x{byte:02x}"),
    };
    let relative = path.strip_prefix("/").unwrap_or(path).as_os_str().as_bytes();
    relative.iter().enumerate().map(escaped).collect::<String>() + ".mount"
}

fn written_paths(config: &Config) -> impl Iterator<Item = &Path> {
    // Not the store's own directory, which a hub may have to make again.
    let cache = config.store.as_ref().and_then(|store| store.directory.ancestors().nth(2));
    [&*config.root, &config.static_pods].into_iter().chain(cache)
}

/// The component for systemd's units.
pub struct Unit;

impl Component for Unit {
    fn name(&self) -> &'static str {
        "unit"
    }

    fn check(&self, node: &Survey, checks: &mut Checks) {
        check_writable(Path::new(UNITS), checks);
        let Some(config) = node.config.as_ref().filter(|_| node.direction == Direction::Install) else { return };
        config.node_listeners().into_iter().for_each(|address| checks.reserve(node, address));
        for (unit, _) in SHIPPED {
            if fs::read_to_string(Path::new(UNITS).join(unit)).is_ok_and(|text| !text.starts_with(MARK)) {
                checks.problems.push(format!("{UNITS}/{unit} was not written by this command; move it away"));
            }
        }
        let unfit = written_paths(config).filter(|path| quoted(path).is_none());
        checks.problems.extend(unfit.map(|path| format!("{path:?} has a quote, a backslash or a control character")));
    }

    fn reconcile(&self, node: &Survey, earlier: &[&Action]) -> Vec<Action> {
        let Some(config) = &node.config else { return Vec::new() };
        let paths = Vec::from_iter(written_paths(config).filter_map(quoted)).join(" ");
        // The hub reads its store only at its start. It does not require these: a dead disk must not keep it down.
        let directories = written_paths(config).flat_map(Path::ancestors).filter(|path| path.parent().is_some());
        let mounts =
            Vec::from_iter(BTreeSet::from_iter(directories.map(mount_unit).filter(|name| name.len() < 256))).join(" ");
        let sockets =
            String::from_iter(config.node_listeners().iter().map(|address| format!("ListenStream={address}\n")));
        let sockets =
            Action::write(drop_in("poolhub.socket"), format!("{MARK}[Socket]\nListenStream=\n{sockets}"), 0o644);
        let (moves, is_listening) = (sockets.is_some(), node.is_socket_active);
        let whole = |(unit, text): (&str, &str)| match Path::new(UNITS).join(unit) {
            path if is_packaged() && binary() == PACKAGED_BINARY => Action::remove(path),
            path => Action::write(path, MARK.to_owned() + &text.replace(PACKAGED_BINARY, binary()), 0o644),
        };
        let service = Action::write(
            drop_in("poolhub.service"),
            format!("{MARK}[Unit]\nAfter={mounts}\n\n[Service]\nReadWritePaths={paths}\n"),
            0o644,
        );
        let changes = Vec::from_iter(SHIPPED.map(whole).into_iter().chain([service, sockets]).flatten());
        if changes.is_empty()
            && earlier.is_empty()
            && node.is_hub_active
            && node.is_hub_enabled
            && is_listening
            && !runs_an_old_binary()
        {
            return Vec::new();
        }
        let (undo, run) = (|line: &str| Action::OnRollback(line.into()), |line: &str| Action::Systemctl(line.into()));
        let mut actions = yurthub::hold_back(node);
        actions.extend((node.was_running() && moves).then(|| undo("restart poolhub.socket poolhub.service")));
        actions.push(undo("daemon-reload"));
        actions.extend(changes);
        actions.extend([Action::reload(), Action::FreePorts]);
        if !node.is_hub_enabled {
            actions
                .extend([undo("disable poolhub.service poolhub.socket"), run("enable poolhub.service poolhub.socket")]);
        }
        actions.extend((!node.was_running()).then(|| undo("stop poolhub.socket poolhub.service")));
        // Otherwise the socket stays open, and no connection is refused.
        let must_stop = if is_listening { moves } else { node.is_hub_active };
        actions.extend(must_stop.then(|| run("stop poolhub.socket poolhub.service")));
        actions.extend([run("restart poolhub.service"), Action::AwaitHub]);
        actions
    }

    fn remove(&self, node: &Survey) -> Vec<Action> {
        let own = |unit: &str| {
            Some(Path::new(UNITS).join(unit))
                .filter(|path| fs::read_to_string(path).is_ok_and(|text| text.starts_with(MARK)))
        };
        let files = SHIPPED.iter().flat_map(|(unit, _)| {
            own(unit).map(Action::Remove).into_iter().chain(Action::remove_with_directory(Path::new(&drop_in(unit))))
        });
        let files = Vec::from_iter(files);
        if files.is_empty() && !node.is_hub_active && !node.is_hub_enabled {
            return files;
        }
        let units = SHIPPED.iter().map(|(unit, _)| *unit).filter(|unit| systemctl(&format!("cat {unit}")).is_ok());
        let units = Some(Vec::from_iter(units).join(" ")).filter(|units| !units.is_empty());
        let mut actions = Vec::new();
        if let Some(units) = units {
            let was_running = if node.is_hub_active { &units } else { "poolhub.socket" };
            actions.extend(node.was_running().then(|| Action::OnRollback(format!("start {was_running}"))));
            actions.extend(node.is_hub_enabled.then(|| Action::OnRollback(format!("enable {units}"))));
            actions.push(Action::Systemctl(format!("disable --now {units}")));
        }
        actions.push(Action::OnRollback("daemon-reload".into()));
        actions.extend(files);
        actions.push(Action::reload());
        let link = node.own_paths().and_then(|own| own.link.clone());
        actions.extend(link.filter(|_| !yurthub::is_replaced()).map(Action::RemoveLink));
        actions
    }
}

/// As when an earlier install was killed after it had copied the binary.
fn runs_an_old_binary() -> bool {
    let pid = systemctl("show --value --property=MainPID poolhub.service").unwrap_or_default();
    fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|running| running != Path::new(binary()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_stays_one_path() {
        assert_eq!(mount_unit(Path::new("/.my disk/a-1.b%")), r"\x2emy\x20disk-a\x2d1.b\x25.mount");
        assert_eq!(quoted(Path::new("/my disk/100%h")).unwrap(), "\"-/my disk/100%%h\"");
        assert_eq!(
            ["/a\nExecStart=/bin/sh", "/a\" \"/", "/a\\"].map(|path| quoted(Path::new(path))),
            [None, None, None]
        );
    }
}
