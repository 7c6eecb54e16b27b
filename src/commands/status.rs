//! `poolhub status`: the hub's state on one screen.

use std::{
    io::{IsTerminal, Write},
    net::SocketAddr,
    time::Duration,
};

use jiff::Timestamp;
use serde_json::Value;

use super::{
    Outcome,
    client::{Unanswered, status_of},
    text::{self, count, size, span, table},
};
use crate::{
    admin::{Mode, StatusReport, Usage},
    enrol::CredentialState,
    pods::IssuedBy,
    pool::{MemberReport, Presence, Role},
    sys::logs::printable,
    upstream::Via,
};

const REFRESH: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
/// Of refusals, retries, resources and callers. `-o json` has them all.
const MOST_ROWS: usize = 5;

/// Prints the status once, or with `watch` until standard output closes.
pub async fn run(hub: SocketAddr, json: bool, watch: bool) -> Outcome {
    let page = async || -> Result<String, Unanswered> {
        Ok(match json {
            true if watch => format!("{}\n", status_of::<Value>(hub).await?),
            true => format!("{:#}\n", status_of::<Value>(hub).await?),
            false => {
                screen(&status_of(hub).await?, Timestamp::now()).iter().map(|line| printable(line) + "\n").collect()
            }
        })
    };
    if !watch {
        text::print(&page().await?);
        return Ok(());
    }
    let before = match json {
        true => "",
        false if std::io::stdout().is_terminal() => CLEAR_SCREEN,
        false => "\n",
    };
    loop {
        let page = match page().await {
            Ok(page) => page,
            Err(cause) if json => format!("{}\n", serde_json::json!({"error": cause.to_string()})),
            Err(cause) => format!("{cause}\n"),
        };
        if write!(std::io::stdout(), "{before}{page}").is_err() {
            return Ok(());
        }
        tokio::time::sleep(REFRESH).await;
    }
}

fn screen(status: &StatusReport, now: Timestamp) -> Vec<String> {
    let sections = [
        ("Hub", hub(status)),
        ("Source", source(status)),
        ("Cloud", cloud(status)),
        ("Pool", pool(status)),
        ("Members", members(status)),
        ("Site Leases", site_leases(status)),
        ("Clients", clients(status)),
        ("Certificates", certificates(status, now)),
        ("Cache", cache(status)),
        ("Refused", misses(status)),
        ("Retrying", retrying(status)),
        ("WAN", wan(status)),
    ];
    let titled = |(title, lines): (&'static str, Vec<String>)| {
        lines
            .into_iter()
            .enumerate()
            .map(move |(index, line)| format!("{:14}{line}", if index == 0 { title } else { "" }))
    };
    sections.into_iter().flat_map(titled).collect()
}

fn hub(status: &StatusReport) -> Vec<String> {
    let StatusReport { node, version, pending, settings, .. } = status;
    let state =
        if pending.is_empty() { "ready".into() } else { format!("NOT READY, waiting for {}", pending.join(", ")) };
    let mut lines = vec![format!("{node}: {state}; poolhub {version}, up {}", span(status.uptime_seconds))];
    lines.extend(settings.problems.iter().map(|problem| format!("RELOAD FAILED: {problem}")));
    if !settings.need_restart.is_empty() {
        lines.push(format!("changed, and waiting for a restart: {}", settings.need_restart.join(", ")));
    }
    lines
}

fn source(status: &StatusReport) -> Vec<String> {
    let others = match status.cloud.via {
        Via::Direct => "cloud",
        Via::Peer => "peer",
        Via::None => "cache",
    };
    let source = match &status.pool_scoped_source {
        shared if shared == others => shared.into(),
        shared => format!("{shared} for Services and endpoints, {others} for the rest"),
    };
    let since = status.source_since.as_deref().unwrap_or_default();
    vec![source, format!("since {since} ({})", span(status.source_seconds))]
}

fn cloud(status: &StatusReport) -> Vec<String> {
    let rows = status.cloud.servers.iter().map(|server| {
        let state = match server.healthy {
            true => format!("up, {} ms", server.round_trip_ms),
            false => format!("DOWN: {}", server.problem.as_deref().unwrap_or("not judged yet")),
        };
        [server.address.clone(), state]
    });
    let mut lines = table(&Vec::from_iter(rows));
    if let Some((peer, class)) = status.relay.as_ref().and_then(|relay| relay.peer.as_ref().zip(relay.class)) {
        lines.push(format!("reached through {peer}, which carries {}", class.name()));
    }
    if let Some(tunnel) = &status.tunnel {
        let state = if tunnel.open { format!("open, {}", count(tunnel.streams, "stream")) } else { "CLOSED".into() };
        lines.push(format!("tunnel to {}: {state}", tunnel.address));
    }
    if let Some(deltas) = &status.deltas {
        let resources = if deltas.resources.is_empty() { "none now".into() } else { deltas.resources.join(", ") };
        lines.push(format!("deltas from {}: {resources}", deltas.address));
    }
    lines
}

fn pool(status: &StatusReport) -> Vec<String> {
    if status.relay.is_none() && status.role == Role::Init {
        return vec!["no coordinator in use".into()];
    }
    let leader = if status.leader.is_empty() { "nobody" } else { &status.leader };
    let members = count(status.members.len(), "member");
    let conditions = &status.coordinator_conditions;
    let [healthy, synced, uploaded] =
        [conditions.healthy, conditions.synced, conditions.uploaded].map(|is_met| if is_met { "yes" } else { "NO" });
    let ready = if status.coordinator.ready { "ready" } else { "NOT READY" };
    let pool = if status.pool.is_empty() { "no named pool" } else { &status.pool };
    let on = status.coordinator.node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
    let mut lines = vec![
        format!("{:?} in {pool} ({members}); {leader} leads", status.role),
        format!("coordinator {ready}{on}: healthy {healthy}, synced {synced}, uploaded {uploaded}"),
    ];
    lines.extend(status.pool_problems.iter().map(|problem| format!("PROBLEM: {problem}")));
    lines
}

fn members(status: &StatusReport) -> Vec<String> {
    let row = |member: &MemberReport| {
        let has_lost_kubelet =
            status.peers.iter().any(|peer| peer.node == member.node && peer.advertisement.kubelet_silent);
        let since = member.seconds.map(|seconds| format!(" for {}", span(seconds))).unwrap_or_default();
        let state = match member.state {
            Presence::Alive if has_lost_kubelet => "KUBELET SILENT".into(),
            Presence::Alive => format!("alive{since}"),
            Presence::HubSilent => format!("HUB SILENT{since}"),
            Presence::Dead => format!("DEAD{since}"),
            Presence::Unknown => "NOT HEARD FROM".into(),
        };
        let either =
            |known: Option<bool>, yes: &str, no: &str| known.map(|is_so| if is_so { yes } else { no }.to_owned());
        let cells = [
            Some(member.node.clone()),
            member.address.map(|ip| ip.to_string()),
            Some(state),
            either(member.uplink, "online", "NO UPLINK"),
            member.role.map(|role| format!("{role:?}")),
            member.version.clone(),
            either(member.doctor, "doctor: yes", "DOCTOR: NO"),
        ];
        cells.map(|cell| cell.unwrap_or_else(|| "-".into()))
    };
    table(&Vec::from_iter(status.site.iter().map(row)))
}

fn site_leases(status: &StatusReport) -> Vec<String> {
    let Some(leases) = &status.site_leases else { return Vec::new() };
    let patterns = Vec::from_iter(leases.patterns.iter().map(ToString::to_string)).join(", ");
    let state = match (&leases.problem, &leases.authority) {
        (None, Some(authority)) => format!("served by {authority}"),
        (problem, _) => format!("NOT SERVED: {}", problem.as_deref().unwrap_or_default()),
    };
    vec![patterns, state]
}

fn clients(status: &StatusReport) -> Vec<String> {
    let mut lines = vec![match status.kubelet.seconds_since_heartbeat {
        Some(seconds) => format!("kubelet: last heartbeat {} ago", span(seconds)),
        None => "kubelet: NO HEARTBEAT through this hub".into(),
    }];
    lines.extend(status.pods.as_ref().map(|pods| match &pods.problem {
        Some(problem) => format!("pods: CANNOT USE THE HUB: {problem}"),
        None if pods.pointed_at_hub => format!("pods: pointed at {}", pods.address),
        None => "pods: not pointed at the hub".into(),
    }));
    lines
}

fn certificates(status: &StatusReport, now: Timestamp) -> Vec<String> {
    let expiry = |expires: Option<Timestamp>| {
        let Some(expires) = expires else { return String::new() };
        let date = expires.strftime("%F");
        match expires.as_second() - now.as_second() {
            left @ ..0 => format!(", EXPIRED {date} ({} ago)", span(left.unsigned_abs())),
            left => format!(", expires {date} (in {})", span(left.unsigned_abs())),
        }
    };
    let node = &status.credential;
    let state = match node.state {
        CredentialState::Valid => "valid",
        CredentialState::Missing => "MISSING",
        CredentialState::Refused => "REFUSED",
        CredentialState::Expired => "EXPIRED",
    };
    let mut lines = vec![format!("node: {state}{}", expiry(node.expires))];
    lines.extend(node.enrolment.iter().chain(&node.advice).cloned());
    lines.extend(status.pods.as_ref().map(|pods| match pods.certificate {
        IssuedBy::Cluster => format!("for pods: from the cluster{}", expiry(pods.expires)),
        IssuedBy::Local => "for pods: from the hub's own CA".into(),
        IssuedBy::None => "for pods: none yet".into(),
    }));
    lines
}

fn cache(status: &StatusReport) -> Vec<String> {
    let cache = &status.cache;
    let age = match cache.age_seconds {
        0 => "current".into(),
        age => format!("up to {} old", span(age)),
    };
    let disk = match (&cache.store_problem, cache.unsaved) {
        _ if status.mode == Mode::Cloud => "in memory only".into(),
        (Some(problem), _) => format!("DISK FAILING: {problem}"),
        (None, 0) => "all on disk".into(),
        (None, unsaved) => format!("{unsaved} still to be written"),
    };
    let held = count(cache.collections, "collection");
    let mut lines = vec![format!("{held}, {}; {age}; {disk}", size(cache.bytes as u64))];
    if cache.spooled_events > 0 {
        lines.push(format!("{} waiting for the cloud", count(cache.spooled_events, "event")));
    }
    if cache.pending_amendments > 0 {
        lines.push(format!("{} by add-ons waiting for the cloud", count(cache.pending_amendments, "change")));
    }
    lines
}

fn first_rows(mut lines: Vec<String>) -> Vec<String> {
    let more = lines.split_off(lines.len().min(MOST_ROWS)).len();
    lines.into_iter().chain((more > 0).then(|| format!("and {more} more"))).collect()
}

fn misses(status: &StatusReport) -> Vec<String> {
    let lines = status.misses.iter().map(|miss| {
        let times = count(miss.count as usize, "time");
        format!("{}: {} ({times}, {} ago)", miss.caller, miss.request, span(miss.seconds_ago))
    });
    first_rows(lines.collect())
}

fn retrying(status: &StatusReport) -> Vec<String> {
    let lines = status
        .retrying
        .iter()
        .map(|retry| format!("CANNOT {} (for {}): {}", retry.what, span(retry.seconds), retry.cause));
    first_rows(lines.collect())
}

fn wan(status: &StatusReport) -> Vec<String> {
    let (periods, sharer) = (&status.wan.periods, format!("multiplexer-proxy-{}", status.node));
    let mut columns = vec![("since the hub started".to_owned(), &status.wan.since_the_start)];
    if let Some(date) = periods.date {
        columns.insert(0, (format!("today ({date})"), &periods.today));
        columns.insert(0, ("this month".into(), &periods.this_month));
    }
    let row = |name: &str, bytes: &dyn Fn(&Usage) -> u64| {
        let cells = columns.iter().map(|(title, usage)| format!("{:>1$}  ", size(bytes(usage)), title.len()));
        String::from_iter(cells) + name
    };
    let mut lines = vec![Vec::from_iter(columns.iter().map(|(title, _)| &**title)).join("  ")];
    lines.push(row("in all", &|usage| usage.bytes));
    lines.push(row("headers, TLS and pings", &|usage| usage.bytes.saturating_sub(usage.by_caller.values().sum())));
    for (kind, by_name) in
        [("resource", (|usage| &usage.by_resource) as fn(&Usage) -> &_), ("caller", |usage| &usage.by_caller)]
    {
        let mut names = Vec::from_iter(by_name(columns[0].1).iter().filter(|(_, bytes)| **bytes > 0));
        names.sort_by_key(|(_, bytes)| std::cmp::Reverse(**bytes));
        for (name, _) in names.into_iter().take(MOST_ROWS) {
            let shown = if *name == sharer { "Services and endpoints, shared" } else { name };
            lines.push(row(&format!("{kind}: {shown}"), &|usage| by_name(usage).get(name).copied().unwrap_or(0)));
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_status_of_release_0_1_0_is_read_and_keeps_every_key() {
        let released: Value = serde_json::from_str(include_str!("../../tests/stores/status-0.1.0.json")).unwrap();
        let report: StatusReport = serde_json::from_value(released.clone()).unwrap();
        assert_keeps(&released, &serde_json::json!(report), "");
        let screen = screen(&report, Timestamp::UNIX_EPOCH).join("\n");
        assert!(screen.contains("coordinator ready: healthy yes, synced yes, uploaded yes"), "{screen}");
    }

    fn assert_keeps(released: &Value, now: &Value, path: &str) {
        if let Some((released, now)) = released.as_array().zip(now.as_array()) {
            assert_eq!(released.len(), now.len(), "{path}");
            return released.iter().zip(now).for_each(|(released, now)| assert_keeps(released, now, path));
        }
        let Some(keys) = released.as_object() else { return assert_eq!(released, now, "{path}") };
        for (key, value) in keys {
            assert_keeps(
                value,
                now.get(key).unwrap_or_else(|| panic!("{path}.{key} is gone")),
                &format!("{path}.{key}"),
            );
        }
    }
}
