//! The hub's end of a tunnel that carries streams. Each leads to this node's kubelet, and nowhere else.

use std::{convert::Infallible, sync::Arc, time::Duration};

use http::{Method, Request, Response};
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::{io::copy_bidirectional, net::TcpStream, sync::Semaphore, time::timeout};
use tracing::{debug, warn};

use super::idle::{ECHO_LIMIT, PING_AFTER};
use crate::{
    api::{
        Encoding, Status,
        response::{self, Body},
    },
    cache::Cache,
    pool::kubelet_address,
    sys::tasks::Tasks,
    upstream::Io,
};

const STREAM_LIMIT: usize = 64;
/// What either end holds of a stream that is not read.
pub const STREAM_WINDOW: u32 = 64 << 10;
/// Room for every stream, so that none holds up another. It is the socket's buffers that keep the link's queue short.
pub const SESSION_WINDOW: u32 = STREAM_WINDOW * STREAM_LIMIT as u32;
const CONNECT_LIMIT: Duration = Duration::from_secs(5);

/// Connects the manager's streams to kubelet.
pub struct Streams {
    cache: Arc<Cache>,
    room: Arc<Semaphore>,
    tasks: Tasks,
}

impl Streams {
    pub fn new(cache: &Arc<Cache>, tasks: &Tasks) -> Arc<Self> {
        Arc::new(Self { cache: Arc::clone(cache), room: Semaphore::new(STREAM_LIMIT).into(), tasks: tasks.clone() })
    }

    /// How many are open.
    pub fn count(&self) -> usize {
        STREAM_LIMIT - self.room.available_permits()
    }

    /// Speaks HTTP/2 until the manager closes.
    pub async fn serve(self: Arc<Self>, tunnel: Box<dyn Io>) -> hyper::Result<()> {
        let service = service_fn(move |request| {
            let this = Arc::clone(&self);
            async move { Ok::<_, Infallible>(this.connect(request).await.unwrap_or_else(|refusal| refuse(&refusal))) }
        });
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(SESSION_WINDOW);
        builder.max_send_buf_size(STREAM_WINDOW as usize);
        builder.timer(TokioTimer::new()).keep_alive_interval(PING_AFTER).keep_alive_timeout(ECHO_LIMIT * 2);
        builder.serve_connection(TokioIo::new(tunnel), service).await
    }

    async fn connect(&self, request: Request<Incoming>) -> Result<Response<Body>, Status> {
        let (address, node) = (kubelet_address(&self.cache), self.cache.node());
        let own = format!("{node}:{}", address.port());
        if request.method() != Method::CONNECT || request.uri().authority().is_none_or(|asked| *asked != *own) {
            return Err(Status::forbidden(format!("the hub's tunnel leads only to {own}")));
        }
        let permit = Arc::clone(&self.room).try_acquire_owned();
        let permit =
            permit.map_err(|_| Status::too_many_requests(format!("{node} has {STREAM_LIMIT} streams already")))?;
        let connect = async { timeout(CONNECT_LIMIT, TcpStream::connect(address)).await? };
        let unanswered = |error| Status::unavailable(format!("kubelet does not answer at {address}: {error}"));
        let mut kubelet = connect.await.map_err(unanswered)?;
        self.tasks.spawn_for_request(async move {
            let spliced = async {
                kubelet.set_nodelay(true)?;
                let stream = hyper::upgrade::on(request).await.map_err(std::io::Error::other)?;
                copy_bidirectional(&mut TokioIo::new(stream), &mut kubelet).await
            };
            if let Err(error) = spliced.await {
                debug!(%error, "a stream to kubelet broke");
            }
            drop(permit);
        });
        Ok(Response::new(response::body("")))
    }
}

fn refuse(refusal: &Status) -> Response<Body> {
    warn!(cause = refusal.message(), "refused a stream of the manager's");
    refusal.response(Encoding::Json)
}
