//! A plain HTTP client that shares no code with the hub, and watches read as a client reads them.

use std::{
    collections::BTreeMap,
    io,
    net::SocketAddr,
    path::Path,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    task::JoinSet,
    time::timeout,
};
use tokio_rustls::TlsConnector;

use super::{PATIENCE, pki, until, until_eq};

pub const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";

#[derive(Clone)]
pub struct Client {
    pub address: SocketAddr,
    tls: Option<TlsConnector>,
    headers: BTreeMap<&'static str, String>,
}

#[derive(Debug)]
pub struct Reply {
    pub code: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Reply {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    /// The status code, and the source that the hub names.
    pub fn outcome(&self) -> (u16, &str) {
        (self.code, self.header("x-poolhub-source"))
    }

    /// The body of a reply that must be a success.
    pub fn ok(&self) -> Value {
        assert!(self.code < 300, "{self:?}");
        self.json()
    }

    pub fn names(&self) -> Vec<String> {
        self.ok()["items"].as_array().unwrap().iter().map(|item| name(item).into()).collect()
    }
}

pub fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

pub fn version(object: &Value) -> u64 {
    object["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap()
}

/// A URI with further query parameters.
pub fn with(uri: &str, query: &str) -> String {
    format!("{uri}{}{query}", if uri.contains('?') { '&' } else { '?' })
}

/// A server may refuse a request and close before all of it is sent. hyper would give up at the failed
/// write, so here that passes for done, and the read gives the refusal or the end.
struct Listening(TcpStream);

impl AsyncRead for Listening {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl AsyncWrite for Listening {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes).map(|written| written.or(Ok(bytes.len())))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context).map(|_| Ok(()))
    }
}

impl Client {
    pub fn plain(address: SocketAddr) -> Self {
        Self { address, tls: None, headers: [("content-type", "application/json".into())].into() }
    }

    pub fn tls(address: SocketAddr, certificate: Option<&Path>) -> Self {
        Self { tls: Some(Arc::new(pki::client_tls(certificate)).into()), ..Self::plain(address) }
    }

    /// Trusts only the CAs in a file.
    pub fn verifying(address: SocketAddr, authorities: &Path) -> Self {
        Self { tls: Some(Arc::new(pki::verifying_tls(authorities)).into()), ..Self::plain(address) }
    }

    pub fn header(&self, name: &'static str, value: &str) -> Self {
        let mut client = self.clone();
        client.headers.insert(name, value.into());
        client
    }

    pub fn bearer(&self, token: &str) -> Self {
        self.header("authorization", &format!("Bearer {token}"))
    }

    pub fn authorization(&self) -> String {
        self.headers["authorization"].clone()
    }

    pub fn accept(&self, media_types: &str) -> Self {
        self.header("accept", media_types)
    }

    pub async fn open(&self, method: &str, uri: &str, body: Bytes) -> io::Result<Response<Incoming>> {
        async fn over(
            stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
            request: Request<Full<Bytes>>,
        ) -> hyper::Result<Response<Incoming>> {
            let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
            tokio::spawn(connection);
            sender.send_request(request).await
        }
        let request = Request::builder().method(method).uri(uri).header("host", self.address.to_string());
        let request = self
            .headers
            .iter()
            .fold(request, |request, (name, value)| request.header(*name, value))
            .body(Full::new(body))
            .unwrap();
        let stream = TcpStream::connect(self.address).await?;
        stream.set_nodelay(true)?;
        let stream = Listening(stream);
        let response = match &self.tls {
            Some(tls) => timeout(PATIENCE, over(tls.connect(self.address.ip().into(), stream).await?, request)).await?,
            None => timeout(PATIENCE, over(stream, request)).await?,
        };
        response.map_err(io::Error::other)
    }

    pub async fn try_send(&self, method: &str, uri: &str, body: Bytes) -> io::Result<Reply> {
        let (head, body) = self.open(method, uri, body).await?.into_parts();
        let body = timeout(PATIENCE, body.collect()).await?.map_err(io::Error::other)?.to_bytes();
        Ok(Reply { code: head.status.as_u16(), headers: head.headers, body })
    }

    pub async fn try_get(&self, uri: &str) -> io::Result<Reply> {
        self.try_send("GET", uri, Bytes::new()).await
    }

    pub async fn send(&self, method: &str, uri: &str, body: impl Into<Bytes>) -> Reply {
        self.try_send(method, uri, body.into()).await.unwrap_or_else(|error| panic!("{method} {uri}: {error:?}"))
    }

    pub async fn get(&self, uri: &str) -> Reply {
        self.send("GET", uri, "").await
    }

    pub async fn post(&self, uri: &str, body: &Value) -> Reply {
        self.send("POST", uri, body.to_string()).await
    }

    pub async fn put(&self, uri: &str, body: &Value) -> Reply {
        self.send("PUT", uri, body.to_string()).await
    }

    pub async fn patch(&self, uri: &str, body: &Value) -> Reply {
        self.header("content-type", "application/strategic-merge-patch+json").send("PATCH", uri, body.to_string()).await
    }

    pub async fn create(&self, uri: &str, body: &Value) -> Value {
        self.post(uri, body).await.ok()
    }

    pub async fn label(&self, uri: &str, key: &str, value: &str) -> Value {
        let patch = serde_json::json!({"metadata": {"labels": {key: value}}}).to_string();
        self.header("content-type", "application/merge-patch+json").send("PATCH", uri, patch).await.ok()
    }

    pub async fn delete(&self, uri: &str) {
        self.send("DELETE", &with(uri, "gracePeriodSeconds=0"), "").await.ok();
    }

    /// Opens one watch, in JSON. It is never opened again.
    pub async fn watch(&self, uri: &str) -> Watch {
        let response = self.open("GET", &with(uri, "watch=true"), Bytes::new()).await.unwrap();
        assert_eq!(response.status(), 200, "{uri}");
        let (seen, mut reader) = (Arc::<Mutex<Seen>>::default(), JoinSet::new());
        let shared = Arc::clone(&seen);
        reader.spawn(async move {
            let (mut body, mut buffer) = (response.into_body(), Vec::new());
            let clean = loop {
                match body.frame().await {
                    Some(Ok(frame)) => buffer.extend_from_slice(&frame.into_data().unwrap_or_default()),
                    end => break end.is_none() && buffer.is_empty(),
                }
                while let Some(end) = buffer.iter().position(|&byte| byte == b'\n') {
                    shared
                        .lock()
                        .unwrap()
                        .events
                        .push(serde_json::from_slice(&Vec::from_iter(buffer.drain(..=end))).unwrap());
                }
            };
            shared.lock().unwrap().ended_cleanly = Some(clean);
        });
        Watch { uri: uri.into(), listed: Vec::new(), seen, _reader: reader }
    }

    /// Waits until an informer's list in protobuf has the items of `server`'s consistent one, byte for byte.
    pub async fn until_same_bytes(&self, server: &Self, uri: &str) {
        let items = async |client: &Self, uri: &str| {
            let envelope = client.accept(PROTOBUF).get(uri).await.body;
            let list = values_of(envelope.strip_prefix(b"k8s\0").unwrap(), 2).concat();
            values_of(&list, 2)
        };
        let held = with(uri, "resourceVersion=0");
        until(&format!("{uri} has the same bytes"), async || {
            (items(self, &held).await == items(server, uri).await).then_some(())
        })
        .await;
    }

    /// Lists and then watches, as an informer does.
    pub async fn inform(&self, uri: &str) -> Watch {
        let list = self.get(&with(uri, "resourceVersion=0&limit=500")).await.ok();
        let watch =
            self.watch(&with(uri, &format!("allowWatchBookmarks=true&resourceVersion={}", version(&list)))).await;
        Watch { uri: uri.into(), listed: list["items"].as_array().unwrap().clone(), ..watch }
    }
}

/// The values of one field, in a protobuf message that has only fields with a length.
fn values_of(mut message: &[u8], number: u64) -> Vec<Vec<u8>> {
    let mut values = Vec::new();
    while !message.is_empty() {
        let [tag, length] = [(); 2].map(|()| prost::encoding::decode_varint(&mut message).unwrap());
        let value = message.split_off(..length as usize).unwrap();
        values.extend((tag >> 3 == number).then(|| value.to_vec()));
    }
    values
}

#[derive(Default)]
struct Seen {
    events: Vec<Value>,
    ended_cleanly: Option<bool>,
}

pub struct Watch {
    uri: String,
    listed: Vec<Value>,
    seen: Arc<Mutex<Seen>>,
    _reader: JoinSet<()>,
}

/// Objects by namespace and name, without the kind that only some forms carry.
fn keyed<'a>(objects: impl IntoIterator<Item = &'a Value>) -> BTreeMap<String, Value> {
    let entry = |object: &Value| {
        let mut object = object.clone();
        object.as_object_mut().unwrap().retain(|field, _| field != "kind" && field != "apiVersion");
        (format!("{}/{}", object["metadata"]["namespace"], name(&object)), object)
    };
    objects.into_iter().map(entry).collect()
}

impl Watch {
    pub fn events(&self) -> Vec<Value> {
        self.seen.lock().unwrap().events.clone()
    }

    /// Each event but bookmarks, as `TYPE name`.
    pub fn story(&self) -> Vec<String> {
        let events = self.events().into_iter().filter(|event| event["type"] != "BOOKMARK");
        events.map(|event| format!("{} {}", event["type"].as_str().unwrap(), name(&event["object"]))).collect()
    }

    pub async fn until_story(&self, story: &[&str]) {
        until_eq(&format!("the watch of {} tells its story", self.uri), story, async || self.story()).await;
    }

    pub fn is_open(&self) -> bool {
        self.seen.lock().unwrap().ended_cleanly.is_none()
    }

    /// Waits for the end, and says whether it came between two events.
    pub async fn ended(&self) -> bool {
        until("the watch ends", async || self.seen.lock().unwrap().ended_cleanly).await
    }

    /// What the client holds by now. Fails on an error event, or if an object has gone back in time.
    pub fn state(&self) -> BTreeMap<String, Value> {
        let mut state = keyed(&self.listed);
        let mut newest = BTreeMap::from_iter(state.iter().map(|(key, object)| (key.clone(), version(object))));
        for event in self.events().iter().filter(|event| event["type"] != "BOOKMARK") {
            assert_ne!(event["type"], "ERROR", "{event}");
            let (key, object) = keyed([&event["object"]]).pop_first().unwrap();
            assert!(newest.insert(key.clone(), version(&object)) <= Some(version(&object)), "{key} went back in time");
            assert_eq!(state.remove(&key).is_none(), event["type"] == "ADDED", "{event}");
            state.extend((event["type"] != "DELETED").then_some((key, object)));
        }
        state
    }

    /// Waits until the client holds exactly what `server` lists, on a watch that is still open.
    pub async fn until_equal_to(&self, server: &Client) {
        let truth = keyed(server.get(&self.uri).await.ok()["items"].as_array().unwrap());
        until_eq(&format!("the watch of {} has converged", self.uri), truth, async || {
            assert!(self.is_open(), "the watch of {} has ended: {:?}", self.uri, self.events().last());
            self.state()
        })
        .await;
    }
}
