//! The peer's side of a tunnel. It leads to one of this hub's own API servers or to its poolhub-manager, over its own
//! uplink: the asker names no address, and there is never a second hop.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use http::{HeaderValue, Request, Response};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    sync::watch,
    time::{Instant, sleep_until, timeout},
};
use tracing::debug;

use super::{CLASS_HEADER, MANAGER_PATH, OPEN_LIMIT, PROTOCOL, SERVER_HEADER};
use crate::{
    api::{
        Status,
        response::{self, Body},
    },
    identity::PoolTrust,
    node::ManagerSettings,
    pool::protocol::Class,
    sys::tasks::Tasks,
    upstream::{Dialer, Direct, Error, Io, Link},
};

const TUNNELS_PER_MEMBER: usize = 64;
/// For all of one member's heartbeat tunnels, both ways together. A Lease renewal is about 1 KiB.
const HEARTBEAT_BYTES_PER_SECOND: u32 = 8 << 10;
/// Room for handshakes and the Node.
const HEARTBEAT_BURST: Duration = Duration::from_secs(16);
/// An asker pings far more often. An exec may be quiet for long.
const IDLE_LIMIT: Duration = Duration::from_secs(3600);

/// When one member's heartbeat bytes so far will have been paid for. Each of its tunnels holds a clone.
type Allowance = Arc<Mutex<Instant>>;

/// Serves peers' tunnels, each within its member's allowance.
pub struct Carrier {
    class: Class,
    cloud: Arc<Link>,
    manager: watch::Receiver<ManagerSettings>,
    trust: PoolTrust,
    tasks: Tasks,
    members: Mutex<BTreeMap<String, Allowance>>,
}

impl Carrier {
    pub fn new(
        class: Class,
        cloud: &Arc<Link>,
        manager: &watch::Receiver<ManagerSettings>,
        trust: &PoolTrust,
        tasks: &Tasks,
    ) -> Self {
        Self {
            class,
            cloud: Arc::clone(cloud),
            manager: manager.clone(),
            trust: trust.clone(),
            tasks: tasks.clone(),
            members: Mutex::default(),
        }
    }

    /// The nodes that have a tunnel open.
    pub fn carried(&self) -> Vec<String> {
        self.members
            .lock()
            .iter()
            .filter(|(_, allowance)| Arc::strong_count(allowance) > 1)
            .map(|(node, _)| node.clone())
            .collect()
    }

    async fn connect_to_the_cloud(&self) -> Result<(Box<dyn Io>, String), Status> {
        let connected = self.cloud.connect_directly().await;
        let (server, name) =
            connected.map_err(|error| Status::unavailable(format!("this peer has no uplink: {error}")))?;
        Ok((Box::new(server), name))
    }

    async fn connect_to_the_manager(&self, class: Class) -> Result<(Box<dyn Io>, String), Status> {
        if class != Class::All {
            return Err(Status::forbidden("a tunnel to the manager needs --pool-relay=all on both nodes"));
        }
        let target = self.manager.borrow().tunnel.clone().filter(|_| self.cloud.state().is_direct());
        let address = target.ok_or_else(|| Status::unavailable("this peer has no tunnel over its own uplink"))?.address;
        let dialled = timeout(OPEN_LIMIT, Direct.dial(&address)).await.unwrap_or(Err(Error::Stalled));
        let dialled =
            dialled.map_err(|error| Status::unavailable(format!("this peer cannot reach the manager: {error}")))?;
        Ok((dialled.stream, address.server_name.to_str().into()))
    }

    /// Opens a tunnel for a member.
    pub async fn carry(&self, node: String, request: Request<Incoming>) -> Result<Response<Body>, Status> {
        let text = |name: &str| request.headers().get(name).and_then(|value| value.to_str().ok());
        if text("upgrade") != Some(PROTOCOL) {
            return Err(Status::no_such_path());
        }
        let class = text(CLASS_HEADER).and_then(Class::named).unwrap_or(Class::Off).min(self.class);
        if class == Class::Off {
            return Err(Status::forbidden("the tunnel's class must be heartbeat or all"));
        }
        let allowance =
            Arc::clone(self.members.lock().entry(node.clone()).or_insert_with(|| Arc::new(Instant::now().into())));
        if Arc::strong_count(&allowance) > 1 + TUNNELS_PER_MEMBER {
            return Err(Status::unavailable(format!("this node has {TUNNELS_PER_MEMBER} tunnels here already")));
        }
        let (server, name) = match request.uri().path() {
            MANAGER_PATH => self.connect_to_the_manager(class).await?,
            _ => self.connect_to_the_cloud().await?,
        };
        let trust = self.trust.clone();
        self.tasks.spawn(async move {
            let spliced = async {
                let asker = TokioIo::new(hyper::upgrade::on(request).await.map_err(io::Error::other)?);
                let ((from_asker, to_asker), (from_server, to_server)) =
                    (tokio::io::split(asker), tokio::io::split(server));
                let cap = (class == Class::Heartbeat).then_some(&*allowance);
                tokio::select! {
                    ended = copy(from_asker, to_server, cap) => ended,
                    ended = copy(from_server, to_asker, cap) => ended,
                }
            };
            tokio::select! {
                ended = spliced => ended.unwrap_or_else(|error| debug!(node, %error, "a tunnel broke")),
                () = trust.until_removed(&node) => {}
            }
        });
        let mut response = response::upgraded(PROTOCOL);
        let headers = response.headers_mut();
        headers.insert(CLASS_HEADER, HeaderValue::from_static(class.name()));
        name.parse().into_iter().for_each(|name| drop(headers.insert(SERVER_HEADER, name)));
        Ok(response)
    }
}

async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    cap: Option<&Mutex<Instant>>,
) -> io::Result<()> {
    let mut buffer = vec![0; if cap.is_some() { 2 << 10 } else { 16 << 10 }];
    loop {
        let length = timeout(IDLE_LIMIT, from.read(&mut buffer)).await??;
        if length == 0 {
            return to.shutdown().await;
        }
        if let Some(paid_at) = cap {
            let cost = Duration::from_secs(length as u64) / HEARTBEAT_BYTES_PER_SECOND;
            let due = {
                let mut paid_at = paid_at.lock();
                *paid_at = Instant::now().max(*paid_at) + cost;
                paid_at.checked_sub(HEARTBEAT_BURST)
            };
            sleep_until(due.unwrap_or_else(Instant::now)).await;
        }
        to.write_all(&buffer[..length]).await?;
        to.flush().await?;
    }
}
