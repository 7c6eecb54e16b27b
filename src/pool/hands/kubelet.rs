//! A call to this node's own kubelet, as the API server would make it.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use http::{HeaderValue, Request, Response, header};
use rustls::{
    client::danger::{ServerCertVerified, ServerCertVerifier},
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use tokio::time::timeout;

use super::PodUse;
use crate::{
    api::{Status, Target, response::Body},
    cache::Cache,
    identity::{client_builder, verify_signatures},
    pool::{
        direct::{self, Passing},
        member::advertiser::{internal_ip, own_node},
        protocol::KUBELET_PORT,
    },
    upstream::{self, Error},
};

const ANSWER_LIMIT: Duration = Duration::from_secs(30);
const LOG_OPTIONS: &str = "follow previous timestamps tailLines sinceSeconds sinceTime limitBytes stream";
/// The switches of an exec, and kubelet's names for them.
const EXEC_SWITCHES: [(&str, &str); 4] =
    [("stdin", "input"), ("stdout", "output"), ("stderr", "error"), ("tty", "tty")];

/// The client's request in kubelet's terms. The pod and its container are known to exist.
pub fn request(pod_use: PodUse, target: &Target, container: &str, passing: &Passing) -> Result<Request<Body>, Status> {
    // The API server translates this version itself. After a refusal kubectl uses SPDY, which every runtime has.
    if passing.head.headers.get(header::SEC_WEBSOCKET_PROTOCOL).is_some_and(|offered| offered == "v5.channel.k8s.io") {
        return Err(Status::bad_request("on site, exec takes SPDY, or a WebSocket up to v4.channel.k8s.io"));
    }
    let mut query = form_urlencoded::Serializer::new(String::new());
    for (name, value) in form_urlencoded::parse(passing.head.uri.query().unwrap_or_default().as_bytes()) {
        let switch = EXEC_SWITCHES.iter().find(|(theirs, _)| *theirs == name && ["true", "1"].contains(&&*value));
        match (pod_use, switch) {
            (PodUse::Exec, Some((_, kubelets))) => _ = query.append_pair(kubelets, "1"),
            (PodUse::Exec, None) if name == "command" => _ = query.append_pair(&name, &value),
            (PodUse::Logs, _) if LOG_OPTIONS.split(' ').any(|option| option == name) => {
                _ = query.append_pair(&name, &value)
            }
            _ => {}
        }
    }
    let route = if pod_use == PodUse::Logs { "containerLogs" } else { "exec" };
    let uri = format!("/{route}/{}/{}/{container}?{}", target.namespace, target.name, query.finish());
    Ok(passing.request(uri.parse().map_err(|_| Status::bad_request("the request is too long for kubelet"))?))
}

/// Sends it with this token.
pub async fn call(cache: &Cache, mut request: Request<Body>, token: &str) -> Result<Response<Body>, Status> {
    let address = kubelet_address(cache);
    let bearer = HeaderValue::from_str(&format!("Bearer {token}")).ok();
    request.headers_mut().extend(bearer.map(|bearer| (header::AUTHORIZATION, bearer)));
    let sent = async {
        let tls = client_builder()?.dangerous().with_custom_certificate_verifier(Arc::new(OnThisMachine));
        let stream = upstream::secure(direct::connect(address).await?, tls.with_no_client_auth()).await?;
        upstream::send_on(stream, address, request).await
    };
    let reply = timeout(ANSWER_LIMIT, sent).await.unwrap_or(Err(Error::Stalled));
    let reply = reply.map_err(|error| Status::unavailable(format!("kubelet does not answer at {address}: {error}")))?;
    if matches!(reply.status().as_u16(), 401 | 403) {
        let cause =
            "kubelet refuses the hub's token: it must use the hub, with webhook authentication and authorization";
        return Err(Status::unavailable(cause));
    }
    Ok(reply)
}

/// The Node's address, if this machine has it. What is meant for kubelet must never leave the machine.
pub fn kubelet_address(cache: &Cache) -> SocketAddr {
    let node = own_node(cache);
    let port = node["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"].as_u64();
    let port = port.and_then(|port| u16::try_from(port).ok()).filter(|port| *port > 0);
    (internal_ip(&node).unwrap_or(Ipv4Addr::LOCALHOST.into()), port.unwrap_or(KUBELET_PORT)).into()
}

/// kubelet's certificate is usually its own, and the API server does not check it by default either.
#[derive(Debug)]
struct OnThisMachine;

impl ServerCertVerifier for OnThisMachine {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    verify_signatures!();
}
