//! `poolhub status`: the hub's state on one screen.

use std::{
    io::{IsTerminal, Write},
    net::SocketAddr,
    time::Duration,
};

use jiff::Timestamp;
use serde_json::Value;

use super::{
    Outcome, status_of,
    text::{self, count, size, span, table},
};
use crate::{api::elements, sys::logs::printable};

const REFRESH: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
/// Of peers and of callers. `-o json` has them all.
const MOST_ROWS: usize = 5;

pub async fn run(hub: SocketAddr, json: bool, watch: bool) -> Outcome {
    let shown = |status: Value| match json {
        true if watch => format!("{status}\n"),
        true => format!("{status:#}\n"),
        false => screen(&status, Timestamp::now()).iter().map(|line| printable(line) + "\n").collect(),
    };
    if !watch {
        return status_of(hub).await.map(|status| text::print(&shown(status))).map_err(|cause| vec![cause]);
    }
    let before = match json {
        true => "",
        false if std::io::stdout().is_terminal() => CLEAR_SCREEN,
        false => "\n",
    };
    loop {
        let failed = |cause| if json { serde_json::json!({"error": cause}).to_string() + "\n" } else { cause + "\n" };
        let page = status_of(hub).await.map_or_else(failed, shown);
        if write!(std::io::stdout(), "{before}{page}").is_err() {
            return Ok(());
        }
        tokio::time::sleep(REFRESH).await;
    }
}

fn word(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_default()
}

fn list(values: &Value) -> String {
    Vec::from_iter(elements(values).map(word)).join(", ")
}

fn screen(status: &Value, now: Timestamp) -> Vec<String> {
    let sections = [
        ("Hub", hub(status)),
        ("Source", source(status)),
        ("Cloud", cloud(status)),
        ("Pool", pool(status)),
        ("Peers", peers(status)),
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

fn hub(status: &Value) -> Vec<String> {
    let state = match &*list(&status["pending"]) {
        "" => "ready".into(),
        pending => format!("NOT READY, waiting for {pending}"),
    };
    let (node, version, uptime) =
        (word(&status["node"]), word(&status["version"]), span(number(&status["uptimeSeconds"])));
    let mut lines = vec![format!("{node}: {state}; poolhub {version}, up {uptime}")];
    lines.extend(elements(&status["settings"]["problems"]).map(|problem| format!("RELOAD FAILED: {}", word(problem))));
    let waiting = Some(list(&status["settings"]["needRestart"])).filter(|names| !names.is_empty());
    lines.extend(waiting.map(|names| format!("changed, and waiting for a restart: {names}")));
    lines
}

fn source(status: &Value) -> Vec<String> {
    let others = match word(&status["cloud"]["via"]) {
        "direct" => "cloud",
        "peer" => "peer",
        _ => "cache",
    };
    let source = match word(&status["poolScopedSource"]) {
        shared if shared == others => shared.into(),
        shared => format!("{shared} for Services and endpoints, {others} for the rest"),
    };
    vec![source, format!("since {} ({})", word(&status["sourceSince"]), span(number(&status["sourceSeconds"])))]
}

fn cloud(status: &Value) -> Vec<String> {
    let row = |server: &Value| {
        let state = match server["healthy"] == true {
            true => format!("up, {} ms", server["roundTripMs"]),
            false => format!("DOWN: {}", server["problem"].as_str().unwrap_or("not judged yet")),
        };
        [word(&server["address"]).into(), state]
    };
    let mut lines = table(&Vec::from_iter(elements(&status["cloud"]["servers"]).map(row)));
    let relay = &status["relay"];
    lines.extend(
        relay["peer"].as_str().map(|peer| format!("reached through {peer}, which carries {}", word(&relay["class"]))),
    );
    lines
}

fn pool(status: &Value) -> Vec<String> {
    if status["relay"].is_null() && status["role"] == "Init" {
        return vec!["no coordinator in use".into()];
    }
    let leader = Some(word(&status["leader"])).filter(|leader| !leader.is_empty()).unwrap_or("nobody");
    let members = count(elements(&status["members"]).count(), "member");
    let met = |condition: &str| if status["coordinatorConditions"][condition] == true { "yes" } else { "NO" };
    let ready = if status["coordinator"]["ready"] == true { "ready" } else { "NOT READY" };
    vec![
        format!("{} in {} ({members}); {leader} leads", word(&status["role"]), word(&status["pool"])),
        format!(
            "coordinator {ready}: healthy {}, synced {}, uploaded {}",
            met("healthy"),
            met("synced"),
            met("uploaded")
        ),
    ]
}

fn peers(status: &Value) -> Vec<String> {
    let row = |peer: &Value| {
        let state = match peer["uplink"] == true {
            _ if peer["leased"] != true => "NOT HEARD FROM",
            _ if peer["kubeletSilent"] == true => "KUBELET SILENT",
            true => "online",
            false => "NO UPLINK",
        };
        [word(&peer["node"]), word(&peer["address"]), state].map(String::from)
    };
    let mut rows = Vec::from_iter(elements(&status["peers"]).map(row));
    rows.sort_by_key(|[.., state]| state == "online");
    first_rows(table(&rows))
}

fn clients(status: &Value) -> Vec<String> {
    let pods = &status["pods"];
    let mut lines = vec![match status["kubelet"]["secondsSinceHeartbeat"].as_u64() {
        Some(seconds) => format!("kubelet: last heartbeat {} ago", span(seconds)),
        None => "kubelet: NO HEARTBEAT through this hub".into(),
    }];
    lines.extend(pods.is_object().then(|| match pods["problem"].as_str() {
        Some(problem) => format!("pods: CANNOT USE THE HUB: {problem}"),
        None if pods["pointedAtHub"] == true => format!("pods: pointed at {}", word(&pods["address"])),
        None => "pods: not pointed at the hub".into(),
    }));
    lines
}

fn certificates(status: &Value, now: Timestamp) -> Vec<String> {
    let expiry = |expires: &Value| {
        let left = word(expires).parse::<Timestamp>().ok()?.as_second() - now.as_second();
        let (date, distance) = (word(expires).split('T').next()?, span(left.unsigned_abs()));
        Some(if left < 0 {
            format!("EXPIRED {date} ({distance} ago)")
        } else {
            format!("expires {date} (in {distance})")
        })
    };
    let (node, pods) = (&status["credential"], &status["pods"]);
    let state = if node["state"] == "valid" { "valid".into() } else { word(&node["state"]).to_uppercase() };
    let mut lines =
        vec![format!("node: {state}{}", expiry(&node["expires"]).map_or_else(String::new, |when| format!(", {when}")))];
    lines.extend([&node["enrolment"], &node["advice"]].into_iter().filter_map(Value::as_str).map(String::from));
    lines.extend(pods["certificate"].as_str().map(|issuer| match (issuer, expiry(&pods["expires"])) {
        (_, Some(when)) => format!("for pods: from the cluster, {when}"),
        ("local", _) => "for pods: from the hub's own CA".into(),
        _ => "for pods: none yet".into(),
    }));
    lines
}

fn cache(status: &Value) -> Vec<String> {
    let cache = &status["cache"];
    let age = match number(&cache["ageSeconds"]) {
        0 => "current".into(),
        age => format!("up to {} old", span(age)),
    };
    let disk = match (cache["storeProblem"].as_str(), number(&cache["unsaved"])) {
        _ if status["mode"] == "cloud" => "in memory only".into(),
        (Some(problem), _) => format!("DISK FAILING: {problem}"),
        (None, 0) => "all on disk".into(),
        (None, unsaved) => format!("{unsaved} still to be written"),
    };
    let held = count(number(&cache["collections"]) as usize, "collection");
    let events = Some(number(&cache["spooledEvents"]) as usize).filter(|&events| events > 0);
    let events = events.map(|events| format!("{} waiting for the cloud", count(events, "event")));
    [format!("{held}, {}; {age}; {disk}", size(number(&cache["bytes"])))].into_iter().chain(events).collect()
}

fn first_rows(mut lines: Vec<String>) -> Vec<String> {
    let more = lines.split_off(lines.len().min(MOST_ROWS)).len();
    lines.into_iter().chain((more > 0).then(|| format!("and {more} more"))).collect()
}

fn misses(status: &Value) -> Vec<String> {
    let line = |miss: &Value| {
        let (times, ago) = (count(number(&miss["count"]) as usize, "time"), span(number(&miss["secondsAgo"])));
        format!("{}: {} ({times}, {ago} ago)", word(&miss["caller"]), word(&miss["request"]))
    };
    first_rows(elements(&status["misses"]).map(line).collect())
}

fn retrying(status: &Value) -> Vec<String> {
    let line = |retry: &Value| {
        format!("CANNOT {} (for {}): {}", word(&retry["what"]), span(number(&retry["seconds"])), word(&retry["cause"]))
    };
    first_rows(elements(&status["retrying"]).map(line).collect())
}

fn wan(status: &Value) -> Vec<String> {
    let (total, sharer) = (number(&status["wan"]["bytes"]), format!("multiplexer-proxy-{}", word(&status["node"])));
    let callers = status["wan"]["byCaller"].as_object().into_iter().flatten();
    let mut callers =
        Vec::from_iter(callers.map(|(name, bytes)| {
            (number(bytes), if *name == sharer { "Services and endpoints, shared" } else { name })
        }));
    callers.sort_unstable_by(|a, b| b.cmp(a));
    let others: u64 = callers.split_off(callers.len().min(MOST_ROWS)).iter().map(|(bytes, _)| bytes).sum();
    callers.push((others, "other callers"));
    callers.push((total.saturating_sub(callers.iter().map(|(bytes, _)| bytes).sum()), "headers, TLS and pings"));
    let rows =
        callers.iter().filter(|(bytes, _)| *bytes > 0).map(|(bytes, name)| format!("{:>9}  {name}", size(*bytes)));
    [format!("{:>9}  since the hub started", size(total))].into_iter().chain(rows).collect()
}
