//! A scripted HTTPS server that speaks HTTP/1.1, for what a real API server cannot be made to do.

use std::{convert::Infallible, net::SocketAddr, sync::Arc};

use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use http::{Request, Response};
use http_body_util::StreamBody;
use hyper::{
    body::{Frame, Incoming},
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

use super::{Lab, pki};

pub type Chunks = BoxStream<'static, Bytes>;

/// Serves until the test ends, with the API server's certificate.
pub async fn serve(
    lab: &Lab,
    address: SocketAddr,
    answer: impl Fn(Request<Incoming>) -> Response<Chunks> + Clone + Send + Sync + 'static,
) {
    let listener = TcpListener::bind(address).await.unwrap();
    let tls = tokio_rustls::TlsAcceptor::from(Arc::new(pki::server_tls(&lab.path("apiserver.pem"))));
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let (tls, answer) = (tls.clone(), answer.clone());
            tokio::spawn(async move {
                let framed = |chunks: Chunks| StreamBody::new(chunks.map(Frame::data).map(Ok::<_, Infallible>).boxed());
                let service =
                    service_fn(|request| std::future::ready(Ok::<_, Infallible>(answer(request).map(framed))));
                let Ok(stream) = tls.accept(stream).await else { return };
                let _ =
                    hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), service).await;
            });
        }
    });
}
