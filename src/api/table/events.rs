//! The columns of Events, for an operator on site.

use jiff::Timestamp;
use serde_json::Value;

use super::{Cell, Column, NAME, age, or, text, text_column};

/// The columns of `kubectl get events`.
pub const EVENT: &[Column] = &[
    Column { name: "Last Seen", priority: 0, cell: Cell::Timed(last_seen) },
    text_column("Type", |event| text(&event["type"])),
    text_column("Reason", |event| text(&event["reason"])),
    text_column("Object", |event| {
        let object = &event["involvedObject"];
        format!("{}/{}", text(&object["kind"]).to_lowercase(), text(&object["name"]))
    }),
    Column { priority: 1, ..text_column("Source", source) },
    text_column("Message", |event| text(&event["message"]).trim().into()),
    Column { priority: 1, ..NAME },
];

fn last_seen(event: &Value, now: Timestamp) -> String {
    let times =
        [&event["series"]["lastObservedTime"], &event["lastTimestamp"], &event["firstTimestamp"], &event["eventTime"]];
    let last = times.into_iter().find_map(|time| text(time).parse().ok());
    last.map_or("<unknown>".into(), |last| age(now.duration_since(last).as_secs()))
}

fn source(event: &Value) -> String {
    let component = or(text(&event["source"]["component"]), &text(&event["reportingComponent"]));
    match or(text(&event["source"]["host"]), &text(&event["reportingInstance"])) {
        host if host.is_empty() => component,
        host => format!("{component}, {host}"),
    }
}
