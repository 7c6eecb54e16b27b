//! The request headers that change how a request is handled. No I/O.

use http::{HeaderMap, header};

use crate::api::Accept;

/// The media type of an encoding that the hub cannot hold as objects.
pub const CBOR: &str = "application/cbor";

/// Takes CBOR out of the `Accept` header if the client takes another encoding too, as client-go always does.
pub fn decline_cbor(headers: &mut HeaderMap) {
    let accept = headers.get(header::ACCEPT).and_then(|accept| accept.to_str().ok());
    let Some(accept) = accept.filter(|accept| accept.contains(CBOR)) else { return };
    let others = Vec::from_iter(accept.split(',').map(str::trim).filter(|clause| !clause.starts_with(CBOR))).join(",");
    if !others.is_empty()
        && Accept::parse(&others).forms().next().is_some()
        && let Ok(others) = others.parse()
    {
        headers.insert(header::ACCEPT, others);
    }
}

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
