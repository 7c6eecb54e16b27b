//! A YurtHub that runs as a unit, and has the ports. It is held back with a drop-in, and otherwise left as it is.

use std::path::Path;

use super::{Action, Survey, action::systemctl, unit::MARK};

const DROP_IN: &str = "/etc/systemd/system/yurthub.service.d/replaced-by-poolhub.conf";
/// The ports that YurtHub listens on.
pub const PORTS: [u16; 4] = [10261, 10267, 10268, 10269];

/// Whether an install is holding a YurtHub back.
pub fn is_replaced() -> bool {
    Path::new(DROP_IN).exists()
}

/// Stops a running YurtHub, and keeps it from starting. A rollback starts it again.
pub fn hold_back(node: &Survey) -> Vec<Action> {
    let never = Action::write(DROP_IN, format!("{MARK}[Unit]\nConditionPathExists=!/\n"), 0o644);
    let undo = ["start yurthub.service", "daemon-reload"].map(|line| Action::OnRollback(line.into()));
    let stop = [Action::reload(), Action::Systemctl("stop yurthub.service".into())];
    undo.into_iter().chain(never).chain(stop).filter(|_| node.runs_yurthub).collect()
}

/// The last step of an uninstall. That unit may run poolhub under YurtHub's name, on the very files that a purge takes.
pub fn release(node: &Survey) -> Vec<Action> {
    if !is_replaced() {
        return Vec::new();
    }
    let mut actions = vec![Action::OnRollback("daemon-reload".into())];
    actions.extend(Action::remove_with_directory(Path::new(DROP_IN)));
    actions.push(Action::reload());
    let exists = systemctl("show --value --property=LoadState yurthub.service").is_ok_and(|state| state == "loaded");
    // A rollback needs the ports and the store back.
    actions.extend(exists.then(|| Action::OnRollback("stop yurthub.service".into())));
    if exists || node.must_stay_ready() {
        actions.push(Action::Systemctl("start yurthub.service".into()));
    }
    actions
}
