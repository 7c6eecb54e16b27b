//! The tunnels that hubs have opened to this replica.

use std::{
    collections::BTreeMap,
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use http::{Request, StatusCode};
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::sleep,
};
use tokio_util::sync::CancellationToken;
use tracing::debug;

use super::{Failure, Stream};
use crate::{
    api::response::{self, Body},
    fleet::{SESSION_WINDOW, STREAM_WINDOW, idle},
    manager::health::Figures,
    upstream::Io,
};

/// A tunnel that has had no stream for this long is closed, and the hub opens an idle one.
const UNUSED_LIMIT: Duration = Duration::from_secs(60);

/// One hub's tunnel.
#[derive(Default)]
struct Tunnel {
    wanted: Notify,
    /// There once the tunnel speaks HTTP/2.
    sender: watch::Sender<Option<SendRequest<Body>>>,
    /// Each stream holds a receiver.
    users: watch::Sender<()>,
    ended: CancellationToken,
}

/// By the name in each hub's certificate. A node has at most one.
pub struct Hubs {
    tunnels: Mutex<BTreeMap<String, Arc<Tunnel>>>,
    figures: Arc<Figures>,
}

impl Hubs {
    pub fn new(figures: &Arc<Figures>) -> Self {
        Self { tunnels: Mutex::default(), figures: Arc::clone(figures) }
    }

    /// Whether the node has a tunnel here. It may be one that has fallen silent.
    pub fn has(&self, node: &str) -> bool {
        self.tunnels.lock().contains_key(node)
    }

    /// Keeps a tunnel until it breaks, the node opens another, or `good_for` is over.
    pub async fn keep(&self, node: String, stream: Box<dyn Io>, good_for: Duration) {
        let tunnel = Arc::<Tunnel>::default();
        self.change(|tunnels| tunnels.insert(node.clone(), Arc::clone(&tunnel)).inspect(|old| old.ended.cancel()));
        tokio::select! {
            Err(error) = tunnel.serve(stream) => debug!(node, %error, "a tunnel has ended"),
            () = tunnel.ended.cancelled() => {}
            () = sleep(good_for) => {}
        }
        tunnel.ended.cancel();
        let is_current = |held: &Arc<Tunnel>| Arc::ptr_eq(held, &tunnel);
        self.change(|tunnels| if tunnels.get(&node).is_some_and(is_current) { tunnels.remove(&node) } else { None });
    }

    fn change<T>(&self, change: impl FnOnce(&mut BTreeMap<String, Arc<Tunnel>>) -> T) {
        let mut tunnels = self.tunnels.lock();
        change(&mut tunnels);
        self.figures.tunnels.store(tunnels.len(), Relaxed);
    }

    /// Opens a stream to a port of the node. The hub decides whether that is its kubelet's.
    pub async fn open(&self, node: &str, port: u16) -> Result<Stream, Failure> {
        let tunnel = self.tunnels.lock().get(node).cloned().ok_or(Failure::Absent)?;
        let opened = tunnel.ended.run_until_cancelled(tunnel.open(format!("{node}:{port}"))).await;
        opened.unwrap_or(Err(Failure::Absent))
    }
}

impl Tunnel {
    /// It ends with an error, or by cancelling `ended`.
    async fn serve(&self, mut stream: Box<dyn Io>) -> io::Result<()> {
        idle::wake_the_hub_when(&mut stream, self.wanted.notified()).await?;
        Box::pin(self.speak_http2(stream)).await.map_err(io::Error::other)?;
        self.ended.cancel();
        Ok(())
    }

    async fn speak_http2(&self, stream: Box<dyn Io>) -> hyper::Result<()> {
        let mut builder = Builder::new(TokioExecutor::new());
        builder.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(SESSION_WINDOW);
        builder.max_send_buf_size(STREAM_WINDOW as usize).timer(TokioTimer::new());
        // The hub pings sooner, so this end pings only a hub that has fallen silent.
        builder.keep_alive_interval(idle::PING_AFTER + idle::ECHO_LIMIT).keep_alive_timeout(idle::ECHO_LIMIT * 2);
        let (sender, connection) = builder.keep_alive_while_idle(true).handshake(TokioIo::new(stream)).await?;
        self.sender.send_replace(Some(sender));
        let unused = async {
            loop {
                self.users.closed().await;
                sleep(UNUSED_LIMIT).await;
                if self.users.is_closed() {
                    return;
                }
            }
        };
        tokio::select! { ended = connection => ended, () = unused => Ok(()) }
    }

    async fn open(&self, target: String) -> Result<Stream, Failure> {
        let in_use = self.users.subscribe();
        self.wanted.notify_one();
        let sender = self.sender.subscribe().wait_for(Option::is_some).await.ok().and_then(|sender| sender.clone());
        let request = Request::connect(target).body(response::body("")).map_err(|_| Failure::Absent)?;
        let reply = sender.ok_or(Failure::Absent)?.send_request(request).await.map_err(|_| Failure::Absent)?;
        if reply.status() != StatusCode::OK {
            return Err(Failure::read(reply.map(response::incoming)).await);
        }
        let upgraded = hyper::upgrade::on(reply).await.map_err(|_| Failure::Absent)?;
        Ok(Stream { io: Box::new(TokioIo::new(upgraded)), tunnel: Some((in_use, self.ended.clone())) })
    }
}
