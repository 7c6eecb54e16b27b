//! A scripted HTTPS server that speaks HTTP/1.1, for what a real API server cannot be made to do.

use std::{convert::Infallible, net::SocketAddr, path::Path, sync::Arc};

use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use http::{Request, Response};
use http_body_util::{StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    body::{Frame, Incoming},
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpListener, task::JoinSet};

use super::{Lab, pki};

pub type Chunks = BoxStream<'static, Bytes>;

/// Serves until the test ends, with the API server's certificate.
pub async fn serve(
    lab: &Lab,
    address: SocketAddr,
    answer: impl Fn(Request<Incoming>) -> Response<Chunks> + Clone + Send + Sync + 'static,
) {
    serve_as(&lab.path("apiserver.pem"), address, move |request| std::future::ready(answer(request)))
        .await
        .detach_all();
}

/// Serves until the result is dropped. It needs no lab, and may take its time over an answer.
pub async fn serve_as<F: Future<Output = Response<Chunks>> + Send + 'static>(
    certificate: &Path,
    address: SocketAddr,
    answer: impl Fn(Request<Incoming>) -> F + Clone + Send + Sync + 'static,
) -> JoinSet<()> {
    let listener = TcpListener::bind(address).await.unwrap();
    let tls = tokio_rustls::TlsAcceptor::from(Arc::new(pki::server_tls(certificate)));
    let mut server = JoinSet::new();
    server.spawn(async move {
        let mut connections = JoinSet::new();
        while let Ok((stream, _)) = listener.accept().await {
            let (tls, answer) = (tls.clone(), answer.clone());
            let _ = stream.set_nodelay(true);
            connections.spawn(async move {
                let service = service_fn(|request| framed(answer(request)));
                let Ok(stream) = tls.accept(stream).await else { return };
                let _ =
                    hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), service).await;
            });
        }
    });
    server
}

async fn framed(
    response: impl Future<Output = Response<Chunks>>,
) -> Result<Response<UnsyncBoxBody<Bytes, Infallible>>, Infallible> {
    Ok(response.await.map(|chunks| UnsyncBoxBody::new(StreamBody::new(chunks.map(Frame::data).map(Ok)))))
}
