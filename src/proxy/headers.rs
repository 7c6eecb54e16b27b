//! The request headers that change how a request is handled. No I/O.

use http::{HeaderMap, header};

/// Whether the connection is to become another protocol's.
pub fn asks_for_upgrade(headers: &HeaderMap) -> bool {
    // curl offers h2c on plain connections. That is between it and the hub, which declines.
    headers.get(header::UPGRADE).is_some_and(|protocol| protocol != "h2c")
        && connection_options(headers).iter().any(|option| option.eq_ignore_ascii_case("upgrade"))
}

/// Whether the caller acts as someone else.
pub fn impersonates(headers: &HeaderMap) -> bool {
    headers.keys().any(|name| name.as_str().starts_with("impersonate-"))
}

fn connection_options(headers: &HeaderMap) -> Vec<String> {
    let values = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).map(|option| option.trim().into()).collect()
}

/// Removes the headers that are for one connection only.
pub fn remove_hop_by_hop(headers: &mut HeaderMap) {
    const ALWAYS: [&str; 9] = [
        "connection",
        "keep-alive",
        "proxy-connection",
        "proxy-authorization",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
        "expect",
    ];
    for name in connection_options(headers).iter().map(String::as_str).chain(ALWAYS) {
        headers.remove(name);
    }
}
