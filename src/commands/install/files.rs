//! The binary, the settings and the cache's directory.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use super::{Action, Checks, Component, Direction, Survey, action::require_unused, config_file, unit, yurthub};
use crate::config::installed::{CONFIG_FILE, VARIABLES_FILE};

/// Where the package puts the binary.
pub const PACKAGED_BINARY: &str = "/usr/bin/poolhub";
const COPIED_BINARY: &str = "/usr/local/bin/poolhub";
const HEADER: &str = "# Keys are flag names; `poolhub --help-all` lists them all.\n";

/// Where the unit finds it.
pub fn binary() -> &'static str {
    if std::env::current_exe().is_ok_and(|own| own == Path::new(PACKAGED_BINARY)) {
        PACKAGED_BINARY
    } else {
        COPIED_BINARY
    }
}

fn settings_text(node: &Survey) -> Option<String> {
    config_file::with_settings(&fs::read_to_string(CONFIG_FILE).unwrap_or_else(|_| HEADER.into()), &node.setup.settings)
}

/// Notes if a file or directory could not be made or replaced.
pub fn check_writable(path: &Path, checks: &mut Checks) {
    let directory = path.ancestors().find(|ancestor| ancestor.is_dir()).unwrap_or(path);
    if let Err(error) = rustix::fs::access(directory, rustix::fs::Access::WRITE_OK) {
        checks.problems.push(format!("cannot write {}: {error}", directory.display()));
    }
}

/// The component for the hub's own files.
pub struct Files;

impl Files {
    fn changes(node: &Survey) -> Vec<Action> {
        let own = fs::read("/proc/self/exe").ok();
        let has_token = node.setup.settings.iter().any(|(name, _)| *name == "join-token");
        let mode = fs::metadata(CONFIG_FILE).map_or(0o644, |file| file.permissions().mode())
            & if has_token { 0o600 } else { 0o777 };
        let variables = node.proxy_variables.iter().map(|(name, value)| format!("{name}='{value}'\n"));
        let variables = Some(String::from_iter(variables)).filter(|text| !text.is_empty());
        let store = node.config.as_ref().and_then(|config| config.store.as_ref());
        Vec::from_iter(
            [
                own.and_then(|own| Action::write(binary(), own, 0o755)),
                // It would hide the package's, and never be upgraded.
                Action::remove(COPIED_BINARY).filter(|_| binary() == PACKAGED_BINARY),
                settings_text(node).and_then(|text| Action::write(CONFIG_FILE, text, mode)),
                variables.and_then(|text| Action::write(VARIABLES_FILE, text, 0o600)),
                store.and_then(|store| Action::make_directory(&store.directory)),
            ]
            .into_iter()
            .flatten(),
        )
    }
}

impl Component for Files {
    fn name(&self) -> &'static str {
        "files"
    }

    fn check(&self, node: &Survey, checks: &mut Checks) {
        if node.direction == Direction::Uninstall {
            let unknown = node.own_paths.as_ref().and_then(|own| own.as_ref().err()).filter(|_| node.setup.purge);
            let advice = "the settings do not say what to purge; uninstall without --purge, and remove the cache and --root-dir yourself";
            checks
                .problems
                .extend(unknown.into_iter().flat_map(|problems| problems.0.iter().cloned().chain([advice.into()])));
            let idle = node.purged().filter(|_| !node.was_running());
            checks
                .problems
                .extend(idle.and_then(|own| require_unused(&own.store).err()).map(|error| error.to_string()));
            return;
        }
        if unit::is_packaged() && binary() != PACKAGED_BINARY {
            checks.problems.push(format!("the package is installed; run {PACKAGED_BINARY} install"));
        }
        if settings_text(node).is_none() {
            checks
                .problems
                .push(format!("{CONFIG_FILE} does not have one key on a line; put the settings there yourself"));
        }
        for action in Self::changes(node) {
            if let Action::Write { path, .. } | Action::MakeDirectory { path, .. } = action {
                check_writable(&path, checks);
            }
        }
        checks.notes.extend(node.config.iter().flat_map(|config| config.notices.clone()));
    }

    fn reconcile(&self, node: &Survey, _: &[&Action]) -> Vec<Action> {
        let changes = Self::changes(node);
        // Last of all, an earlier hub comes back on its own binary and settings.
        let revive =
            (node.was_running() && !changes.is_empty()).then(|| Action::OnRollback("restart poolhub.service".into()));
        revive.into_iter().chain(changes).collect()
    }

    fn remove(&self, node: &Survey) -> Vec<Action> {
        if !node.setup.purge {
            return Vec::new();
        }
        let mut actions = Vec::new();
        if let Some(own) = node.purged() {
            // YurtHub keeps files of its own in the directory above.
            actions.push(Action::PurgeDirectory {
                path: own.store.directory.clone(),
                with_parent: !yurthub::is_replaced(),
            });
        }
        actions.extend(Action::remove_with_directory(Path::new(CONFIG_FILE)));
        actions.extend([VARIABLES_FILE, COPIED_BINARY].into_iter().filter_map(Action::remove));
        actions
    }
}
