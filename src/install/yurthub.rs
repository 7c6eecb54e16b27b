//! A YurtHub that runs as a unit, and has the ports. It is held back with a drop-in, and otherwise left as it is.

use std::path::Path;

use super::{Action, Survey, unit::MARK};

const DROP_IN: &str = "/etc/systemd/system/yurthub.service.d/replaced-by-poolhub.conf";
pub const PORTS: [u16; 4] = [10261, 10267, 10268, 10269];

pub fn is_replaced() -> bool {
    Path::new(DROP_IN).exists()
}

pub fn hold_back(node: &Survey) -> Vec<Action> {
    let never = Action::write(DROP_IN, format!("{MARK}[Unit]\nConditionPathExists=!/\n"), 0o644);
    let undo = ["start yurthub.service", "daemon-reload"].map(|line| Action::OnRollback(line.into()));
    let stop = [Action::reload(), Action::Systemctl("stop yurthub.service".into())];
    undo.into_iter().chain(never).chain(stop).filter(|_| node.runs_yurthub).collect()
}

pub fn release() -> Vec<Action> {
    let start = [Action::reload(), Action::Systemctl("start yurthub.service".into())];
    Action::remove_with_directory(Path::new(DROP_IN)).chain(start).filter(|_| is_replaced()).collect()
}
