//! Whether this machine would boot with its clock set back, in which case kubelet ends each pod that it starts.

use std::{fs, time::UNIX_EPOCH};

const HARDWARE_CLOCK: &str = "/sys/class/rtc/rtc0/since_epoch";
const CLOCK_SOURCES: &str = "/sys/devices/system/clocksource/clocksource0/available_clocksource";
/// A hardware clock that keeps local time is off by less.
const DAY: u64 = 24 * 3600;

/// By the hardware clock, or by its absence.
pub fn boots_in_the_past() -> bool {
    let hardware = fs::read_to_string(HARDWARE_CLOCK).ok().and_then(|text| text.trim().parse().ok());
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    is_behind(hardware, now, &fs::read_to_string(CLOCK_SOURCES).unwrap_or_default())
}

/// A virtual machine with no hardware clock is told the time by its hypervisor.
fn is_behind(hardware: Option<u64>, now: u64, sources: &str) -> bool {
    match hardware {
        Some(hardware) => now.saturating_sub(hardware) > DAY,
        None => !["kvm-clock", "xen", "hyperv"].iter().any(|source| sources.contains(source)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_that_is_missing_or_days_behind_is_set_back() {
        let now = 1000 * DAY;
        for (hardware, sources, expected) in [
            (Some(now - 3600), "tsc", false),
            (Some(now + 2 * DAY), "tsc", false),
            (Some(DAY), "tsc kvm-clock", true),
            (None, "arch_sys_counter", true),
            (None, "tsc kvm-clock", false),
        ] {
            assert_eq!(is_behind(hardware, now, sources), expected, "{hardware:?} {sources}");
        }
    }
}
