//! Whether a reply is the API server's, or that of a balancer or a proxy in front of it.
//!
//! The API server puts an `Audit-Id` header on every reply. A proxy may remove it, so a reply without
//! one is also judged by its content.

use std::time::Duration;

use http::{HeaderMap, Response, StatusCode, header};

use super::{Error, Reply};
use crate::api::{Encoding, response::Body};

/// Far above any Status, or the answer to a probe.
const BODY_LIMIT: usize = 256 << 10;
const BODY_PAUSE: Duration = Duration::from_secs(20);

/// Whether the reply has the header that the API server puts on each of its own.
pub fn has_audit_id(headers: &HeaderMap) -> bool {
    headers.contains_key("audit-id")
}

/// What is known of a request whose reply has no `Audit-Id`.
#[derive(Clone, Copy)]
pub struct Expectation {
    /// The server's last probe had one.
    pub audit_id: bool,
    /// The API server would answer with an object, rather than a log or another server's reply.
    pub object: bool,
}

/// Gives the reply back, unless it is not the API server's.
pub async fn check(response: Response<Body>, expected: Expectation) -> Result<Response<Body>, Error> {
    let (status, headers) = (response.status(), response.headers());
    if has_audit_id(headers) || is_about_the_request(status) {
        return Ok(response);
    }
    let error = foreign(status, headers);
    if status.as_u16() < 400 || !is_typed(headers) {
        return if is_plausible(status, headers, expected) { Ok(response) } else { Err(error) };
    }
    let reply = read(response).await?;
    let is_status = kind_of(&reply).is_some_and(|kind| kind == "Status");
    if is_status || is_plausible(status, &reply.headers, expected) { Ok(reply.into_response()) } else { Err(error) }
}

/// Reads a small reply whole, to judge it by its content.
pub async fn read(response: Response<Body>) -> Result<Reply, Error> {
    Reply::read_up_to(BODY_LIMIT, None, response, BODY_PAUSE, || {}).await
}

/// A proxy's limit on one request says nothing of the link, and nothing is kept from it.
fn is_about_the_request(status: StatusCode) -> bool {
    matches!(status.as_u16(), 101 | 413 | 414 | 431)
}

fn is_typed(headers: &HeaderMap) -> bool {
    headers.contains_key(header::CONTENT_TYPE) && Encoding::of(headers).is_some()
}

fn kind_of(reply: &Reply) -> Option<String> {
    reply.json().ok()?["kind"].as_str().map(String::from)
}

/// For a reply that has no `Audit-Id` and is no Status.
fn is_plausible(status: StatusCode, headers: &HeaderMap, expected: Expectation) -> bool {
    let is_text = headers.get(header::CONTENT_TYPE).is_some_and(|value| value.as_bytes().starts_with(b"text/"));
    match status.as_u16() {
        _ if expected.audit_id => false,
        _ if !expected.object => true,
        200..300 | 304 => !is_text,
        // These would make a client, or the hub, give something up.
        400 | 401 | 403 | 404 | 405 | 409 | 410 => false,
        _ => is_typed(headers),
    }
}

/// Judges the reply to `/readyz`.
pub fn check_readiness(reply: &Reply) -> Result<(), Error> {
    let is_report = match reply.status {
        StatusCode::OK => reply.body.trim_ascii() == b"ok",
        status => status.is_server_error() && reply.body.starts_with(b"["),
    };
    let is_own = has_audit_id(&reply.headers) || is_report || kind_of(reply).is_some();
    is_own.then_some(()).ok_or_else(|| foreign(reply.status, &reply.headers))
}

/// Judges the reply to a get of an object, which shows that more than `/readyz` reaches the API server.
pub fn check_object(reply: &Reply) -> Result<(), Error> {
    let expected = Expectation { audit_id: false, object: true };
    let is_plausible = !reply.status.is_success() && is_plausible(reply.status, &reply.headers, expected);
    let is_own = has_audit_id(&reply.headers) || kind_of(reply).is_some() || is_plausible;
    is_own.then_some(()).ok_or_else(|| foreign(reply.status, &reply.headers))
}

/// Leaves the body out: a server may echo the request, and so a token.
fn foreign(status: StatusCode, headers: &HeaderMap) -> Error {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let content = text(header::CONTENT_TYPE).unwrap_or("no content type");
    let server = text(header::SERVER).map(|server| format!(", from {server:.60}")).unwrap_or_default();
    Error::Foreign(format!("{status}, {content:.60}{server}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::response;

    const JSON: &str = "application/json";
    const STATUS: &str = r#"{"kind":"Status","apiVersion":"v1","code":404}"#;

    fn reply(code: u16, content_type: &'static str, body: &'static str) -> Response<Body> {
        response::whole(StatusCode::from_u16(code).unwrap(), content_type, body)
    }

    #[tokio::test]
    async fn what_passes_for_the_api_servers_word() {
        // Whether it passes where the server is known to set an Audit-Id, and where it is not.
        for (code, content_type, body, passes) in [
            (404, JSON, STATUS, [true, true]),
            (413, "text/html", "too large", [true, true]),
            (200, JSON, "{}", [false, true]),
            (503, JSON, "{}", [false, true]),
            (404, "text/plain", "default backend - 404", [false, false]),
            (404, JSON, r#"{"message":"no Route matched"}"#, [false, false]),
            (403, "text/html", "blocked", [false, false]),
            (200, "text/html", "log in", [false, false]),
            (302, "text/html", "", [false, false]),
            (502, "text/html", "bad gateway", [false, false]),
        ] {
            for (audit_id, passes) in [true, false].into_iter().zip(passes) {
                let expected = Expectation { audit_id, object: true };
                assert_eq!(check(reply(code, content_type, body), expected).await.is_ok(), passes, "{code} {body}");
                let mut own = reply(code, content_type, body);
                own.headers_mut().insert("audit-id", 1.into());
                assert!(check(own, expected).await.is_ok());
            }
        }
    }

    #[tokio::test]
    async fn a_balancer_passes_no_pair_of_probes() {
        for (code, content_type, body) in [
            (200, "text/plain", "ok"),
            (200, JSON, "{}"),
            (404, "text/plain", "no"),
            (503, JSON, "{}"),
            (413, "a/b", ""),
        ] {
            let reply = read(reply(code, content_type, body)).await.unwrap();
            assert!(check_readiness(&reply).and(check_object(&reply)).is_err(), "{code} {body}");
        }
    }
}
