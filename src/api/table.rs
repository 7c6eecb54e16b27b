//! The columns that the API server prints for some kinds.

mod events;
mod workloads;

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Kind, elements};

struct Column {
    name: &'static str,
    /// 1 for a column that only `-o wide` shows.
    priority: u8,
    cell: Cell,
}

enum Cell {
    Text(fn(&Value) -> String),
    Timed(fn(&Value, Timestamp) -> String),
    /// The length of the list at this pointer.
    Count(&'static str),
    Age,
}

const fn text_column(name: &'static str, cell: fn(&Value) -> String) -> Column {
    Column { name, priority: 0, cell: Cell::Text(cell) }
}

const NAME: Column = text_column("Name", |object| text(&object["metadata"]["name"]));
const AGE: Column = Column { name: "Age", priority: 0, cell: Cell::Age };

const SERVICE: &[Column] = &[
    NAME,
    text_column("Type", |service| text(&service["spec"]["type"])),
    text_column("Cluster-IP", |service| or(text(&service["spec"]["clusterIPs"][0]), "<none>")),
    text_column("External-IP", external_addresses),
    text_column("Port(s)", |service| or(joined(&service["spec"]["ports"], service_port), "<none>")),
    AGE,
    Column { priority: 1, ..text_column("Selector", selector) },
];
const ENDPOINT_SLICE: &[Column] = &[
    NAME,
    text_column("AddressType", |slice| text(&slice["addressType"])),
    text_column("Ports", |slice| {
        first_three(elements(&slice["ports"]).map(|port| {
            port["port"]
                .as_u64()
                .map_or_else(|| port["name"].as_str().unwrap_or("*").into(), |number| number.to_string())
        }))
    }),
    text_column("Endpoints", |slice| {
        first_three(elements(&slice["endpoints"]).flat_map(|endpoint| elements(&endpoint["addresses"])).map(text))
    }),
    AGE,
];
const LEASE: &[Column] = &[NAME, text_column("Holder", |lease| text(&lease["spec"]["holderIdentity"])), AGE];
const CSI_NODE: &[Column] = &[NAME, Column { name: "Drivers", priority: 0, cell: Cell::Count("/spec/drivers") }, AGE];

fn of(kind: &Kind) -> &'static [Column] {
    match (&*kind.api_version, &*kind.name) {
        ("v1", "Service") => SERVICE,
        ("v1", "Event") => events::EVENT,
        ("v1", "Node") => workloads::NODE,
        ("v1", "Pod") => workloads::POD,
        ("discovery.k8s.io/v1", "EndpointSlice") => ENDPOINT_SLICE,
        ("coordination.k8s.io/v1", "Lease") => LEASE,
        ("storage.k8s.io/v1", "CSINode") => CSI_NODE,
        _ => &[],
    }
}

/// Whether the hub knows the columns of this kind.
pub fn is_printable(kind: &Kind) -> bool {
    !of(kind).is_empty()
}

/// A Table's `columnDefinitions`.
pub fn columns(kind: &Kind) -> Value {
    let define = |column: &Column| {
        let of_type = if matches!(column.cell, Cell::Count(_)) { "integer" } else { "string" };
        let format = if column.name == NAME.name { "name" } else { "" };
        json!({"name": column.name, "type": of_type, "format": format, "description": "", "priority": column.priority})
    };
    of(kind).iter().map(define).collect()
}

/// The `cells` of one object's row.
pub fn cells(kind: &Kind, object: &Value, now: Timestamp) -> Value {
    let cell = |column: &Column| match column.cell {
        Cell::Text(cell) => json!(cell(object)),
        Cell::Timed(cell) => json!(cell(object, now)),
        Cell::Count(pointer) => json!(object.pointer(pointer).map_or(0, |list| elements(list).count())),
        Cell::Age => json!(
            text(&object["metadata"]["creationTimestamp"])
                .parse()
                .map_or("<unknown>".into(), |created| age(now.duration_since(created).as_secs()))
        ),
    };
    of(kind).iter().map(cell).collect()
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

fn or(text: String, otherwise: &str) -> String {
    if text.is_empty() { otherwise.into() } else { text }
}

fn joined(list: &Value, show: fn(&Value) -> String) -> String {
    Vec::from_iter(elements(list).map(show)).join(",")
}

fn first_three(all: impl Iterator<Item = String>) -> String {
    match &Vec::from_iter(all)[..] {
        [a, b, c, rest @ ..] if !rest.is_empty() => format!("{a},{b},{c} + {} more...", rest.len()),
        few => or(few.join(","), "<unset>"),
    }
}

fn service_port(port: &Value) -> String {
    let node_port = port["nodePort"].as_u64().map(|number| format!(":{number}")).unwrap_or_default();
    format!("{}{node_port}/{}", port["port"], text(&port["protocol"]))
}

fn selector(service: &Value) -> String {
    let pairs = service["spec"]["selector"].as_object().into_iter().flatten().map(|(key, value)| (key, text(value)));
    or(
        Vec::from_iter(BTreeSet::from_iter(pairs).iter().map(|(key, value)| format!("{key}={value}"))).join(","),
        "<none>",
    )
}

fn external_addresses(service: &Value) -> String {
    let (spec, ingress) = (&service["spec"], &service["status"]["loadBalancer"]["ingress"]);
    match spec["type"].as_str() {
        Some("ExternalName") => text(&spec["externalName"]),
        Some("LoadBalancer") => {
            let balancers =
                BTreeSet::from_iter(elements(ingress).map(|entry| or(text(&entry["ip"]), &text(&entry["hostname"]))));
            let all = balancers
                .into_iter()
                .filter(|address| !address.is_empty())
                .chain(elements(&spec["externalIPs"]).map(text));
            or(Vec::from_iter(all).join(","), "<pending>")
        }
        _ => or(joined(&spec["externalIPs"], text), "<none>"),
    }
}

fn age(seconds: i64) -> String {
    type Unit = (i64, char);
    const S: Unit = (1, 's');
    const M: Unit = (60, 'm');
    const H: Unit = (3600, 'h');
    const D: Unit = (86_400, 'd');
    const Y: Unit = (365 * D.0, 'y');
    /// Below each bound, the unit that is shown and the one for its remainder.
    const STEPS: [(i64, Unit, Option<Unit>); 8] = [
        (2 * M.0, S, None),
        (10 * M.0, M, Some(S)),
        (3 * H.0, M, None),
        (8 * H.0, H, Some(M)),
        (2 * D.0, H, None),
        (8 * D.0, D, Some(H)),
        (2 * Y.0, D, None),
        (8 * Y.0, Y, Some(D)),
    ];
    if seconds < -1 {
        return "<invalid>".into();
    }
    let seconds = seconds.max(0);
    let (_, (size, unit), finer) = STEPS.into_iter().find(|step| seconds < step.0).unwrap_or((0, Y, None));
    let rest = finer.map(|(fine, unit)| (seconds % size / fine, unit)).filter(|rest| rest.0 > 0);
    format!("{}{unit}{}", seconds / size, rest.map(|(count, unit)| format!("{count}{unit}")).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    #[test]
    fn ages_as_kubectl_shows_them() {
        let ages =
            [-5, -1, 119, 120, 125, 600, 11_100, 30_000, 180_000, 700_000, 63_200_000, 300_000_000].map(super::age);
        assert_eq!(ages, ["<invalid>", "0s", "119s", "2m", "2m5s", "10m", "3h5m", "8h", "2d2h", "8d", "2y1d", "9y"]);
    }
}
