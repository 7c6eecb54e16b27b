//! The four calls of etcd's gRPC API that the coordinator makes, on one HTTP/2 connection to any member.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::{Buf, Bytes, BytesMut};
use http::{HeaderMap, Request, Uri};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, client::conn::http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use rustls::{ClientConfig, pki_types::ServerName, sign::SingleCertAndKey};
use tokio::{net::TcpStream, time::timeout};
use tokio_util::sync::CancellationToken;

use crate::{
    api::{
        Malformed,
        proto::{self, put_bytes, put_number},
    },
    identity::{self, CredentialError, Pem},
    sys::tasks::Tasks,
    upstream::{Error, Io, Reply},
};

const CONNECT_LIMIT: Duration = Duration::from_secs(1);
/// Few enough that a page of the largest values stays under the limit on a reply.
const PAGE: u64 = 128;

#[derive(Clone)]
pub struct EtcdConfig {
    /// `http://` or `https://`, each with a port.
    pub endpoints: Vec<Uri>,
    pub prefix: String,
    pub authority: Option<PathBuf>,
    /// The client's certificate and key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

impl EtcdConfig {
    /// Read for each connection, so that replaced files are picked up.
    pub fn tls(&self) -> Result<ClientConfig, CredentialError> {
        let authorities = identity::authorities(self.authority.clone().map(Pem::File).as_ref())?;
        let builder = identity::client_builder()?.with_root_certificates(authorities);
        let mut config = match self.identity.clone() {
            None => builder.with_no_client_auth(),
            Some((certificate, key)) => {
                let pair = identity::certified_key(&Pem::File(certificate), &Pem::File(key))?;
                builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(pair)))
            }
        };
        config.alpn_protocols = vec![b"h2".to_vec()];
        Ok(config)
    }
}

pub enum Compare {
    /// The revision of the key's last change; 0 if it does not exist.
    Modified(String, u64),
    Value(String, String),
    Exists(String),
}

pub enum Operation {
    Put(String, Bytes),
    /// From the first key, up to but without the second.
    Delete(String, String),
}

impl Operation {
    pub fn delete_under(prefix: String) -> Self {
        Self::Delete(prefix.clone(), after(&prefix))
    }
}

/// The least key above all that begin with `prefix`, which ends in punctuation.
pub fn after(prefix: &str) -> String {
    let mut end = prefix.to_owned();
    let last = end.pop().map_or(1, |last| last as u8 + 1);
    end.push(last.into());
    end
}

pub struct Entry {
    pub key: String,
    pub revision: u64,
    /// `None` in the event of a deletion.
    pub value: Option<Bytes>,
}

impl Entry {
    fn parse(pair: &[u8], exists: bool) -> Result<Self, Malformed> {
        let value = Bytes::copy_from_slice(proto::bytes_at(pair, &[5])?);
        Ok(Self { key: proto::text_at(pair, &[1])?.into(), revision: number(pair, 3)?, value: exists.then_some(value) })
    }
}

fn number(message: &[u8], field: u64) -> Result<u64, Malformed> {
    Ok(proto::number_at(message, field)?.cast_unsigned())
}

fn header_revision(reply: &[u8]) -> Result<u64, Malformed> {
    number(proto::bytes_at(reply, &[1])?, 3)
}

fn message(fields: &[(u64, &[u8])], numbers: &[(u64, u64)]) -> Vec<u8> {
    let mut out = Vec::new();
    fields.iter().for_each(|(field, bytes)| put_bytes(&mut out, *field, bytes));
    numbers.iter().for_each(|(field, number)| put_number(&mut out, *field, *number));
    out
}

#[derive(Clone)]
struct Connection {
    endpoint: Uri,
    sender: http2::SendRequest<Full<Bytes>>,
    dropped: CancellationToken,
}

pub struct Client {
    config: EtcdConfig,
    tasks: Tasks,
    connection: Mutex<Option<Connection>>,
    dialling: tokio::sync::Mutex<()>,
    turn: AtomicUsize,
}

impl Client {
    pub fn new(config: EtcdConfig, tasks: &Tasks) -> Self {
        Self {
            config,
            tasks: tasks.clone(),
            connection: Mutex::default(),
            dialling: Default::default(),
            turn: AtomicUsize::new(0),
        }
    }

    /// Ends the connection and its watch. The next call goes to the next member.
    pub fn disconnect(&self) {
        self.connection.lock().take().inspect(|connection| connection.dropped.cancel());
    }

    async fn connection(&self) -> Result<Connection, Error> {
        let _dialling = self.dialling.lock().await;
        let open = self.connection.lock().clone();
        if let Some(open) = open.filter(|open| !open.sender.is_closed() && !open.dropped.is_cancelled()) {
            return Ok(open);
        }
        let (endpoints, mut failure) = (&self.config.endpoints, Error::Unreachable);
        for _ in endpoints {
            let endpoint = &endpoints[self.turn.fetch_add(1, Relaxed) % endpoints.len()];
            match timeout(CONNECT_LIMIT, self.dial(endpoint)).await.unwrap_or(Err(Error::Stalled)) {
                Ok(connection) => return Ok(self.connection.lock().insert(connection).clone()),
                Err(error) => failure = Error::Failed(format!("{endpoint}: {error}")),
            }
        }
        Err(failure)
    }

    async fn dial(&self, endpoint: &Uri) -> Result<Connection, Error> {
        let host = endpoint.host().unwrap_or_default().trim_matches(['[', ']']);
        let stream = TcpStream::connect((host, endpoint.port_u16().unwrap_or(2379))).await?;
        stream.set_nodelay(true)?;
        let stream: Box<dyn Io> = if endpoint.scheme_str() == Some("https") {
            let name = ServerName::try_from(host.to_owned()).map_err(|error| Error::from_cause(&error))?;
            let connector = tokio_rustls::TlsConnector::from(Arc::new(self.config.tls()?));
            Box::new(connector.connect(name, stream).await?)
        } else {
            Box::new(stream)
        };
        let handshake = http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await;
        let (sender, driver) = handshake.map_err(|error| Error::from_cause(&error))?;
        self.tasks.spawn(async move { _ = driver.await });
        Ok(Connection { endpoint: endpoint.clone(), sender, dropped: CancellationToken::new() })
    }

    async fn open(connection: &mut Connection, method: &str, request: &[u8]) -> Result<Stream, Error> {
        let body = [&[0][..], &(request.len() as u32).to_be_bytes(), request].concat();
        let request = Request::post(format!("{}etcdserverpb.{method}", connection.endpoint))
            .header("content-type", "application/grpc")
            .header("te", "trailers")
            // A member that has lost its cluster then fails calls and ends watches, instead of hanging.
            .header("hasleader", "true")
            .body(Full::new(body.into()));
        let response = connection.sender.send_request(request.map_err(|error| Error::from_cause(&error))?).await;
        let response = response.map_err(|error| Error::from_cause(&error))?;
        check_status(response.headers())?;
        Ok(Stream { body: response.into_body(), buffer: BytesMut::new(), dropped: connection.dropped.clone() })
    }

    async fn call(&self, method: &str, request: &[u8], limit: Duration) -> Result<Bytes, Error> {
        let mut connection = timeout(limit, self.connection()).await.map_err(|_| Error::Stalled)??;
        let reply = async { Self::open(&mut connection, method, request).await?.next().await };
        timeout(limit, reply).await.unwrap_or(Err(Error::Stalled)).inspect_err(|_| connection.dropped.cancel())
    }

    /// A linearizable read of one key.
    pub async fn get(&self, key: &str, limit: Duration) -> Result<Option<Entry>, Error> {
        let request = message(&[(1, key.as_bytes())], &[]);
        let reply = match self.call("KV/Range", &request, limit).await {
            // That member has gone. A read may be repeated on the next.
            Err(Error::Failed(_)) => self.call("KV/Range", &request, limit).await,
            reply => reply,
        }?;
        Ok(proto::repeated(&reply, 2).next().map(|pair| Entry::parse(pair?, true)).transpose()?)
    }

    /// Everything under a prefix at one revision, and that revision.
    pub async fn scan(&self, prefix: &str, limit: Duration) -> Result<(Vec<Entry>, u64), Error> {
        let (mut entries, mut revision) = (Vec::<Entry>::new(), 0);
        loop {
            let from = entries.last().map_or(prefix.into(), |last| format!("{}\0", last.key));
            let request = message(&[(1, from.as_bytes()), (2, after(prefix).as_bytes())], &[(3, PAGE), (4, revision)]);
            let reply = self.call("KV/Range", &request, limit).await?;
            revision = if revision == 0 { header_revision(&reply)? } else { revision };
            for pair in proto::repeated(&reply, 2) {
                entries.push(Entry::parse(pair?, true)?);
            }
            if number(&reply, 3)? == 0 {
                return Ok((entries, revision));
            }
        }
    }

    /// The transaction's revision, if every comparison held.
    pub async fn transact(
        &self,
        compares: &[Compare],
        operations: &[Operation],
        limit: Duration,
    ) -> Result<Option<u64>, Error> {
        let mut request = Vec::new();
        for compare in compares {
            // Field 1 is EQUAL unless it says GREATER; field 2 says what is compared.
            let compare = match compare {
                Compare::Modified(key, revision) => message(&[(3, key.as_bytes())], &[(2, 2), (6, *revision)]),
                Compare::Value(key, value) => message(&[(3, key.as_bytes()), (7, value.as_bytes())], &[(2, 3)]),
                Compare::Exists(key) => message(&[(3, key.as_bytes())], &[(1, 1), (2, 2), (6, 0)]),
            };
            put_bytes(&mut request, 1, &compare);
        }
        for operation in operations {
            let (kind, key, second) = match operation {
                Operation::Put(key, value) => (2, key, &value[..]),
                Operation::Delete(from, to) => (3, from, to.as_bytes()),
            };
            put_bytes(&mut request, 2, &message(&[(kind, &message(&[(1, key.as_bytes()), (2, second)], &[]))], &[]));
        }
        let reply = self.call("KV/Txn", &request, limit).await?;
        Ok((number(&reply, 2)? != 0).then_some(header_revision(&reply)?))
    }

    /// Another server may have done it already, which etcd calls an error.
    pub async fn compact(&self, revision: u64, limit: Duration) {
        let compact = async {
            Self::open(&mut self.connection().await?, "KV/Compact", &message(&[], &[(1, revision)])).await?.next().await
        };
        let _ = timeout(limit, compact).await;
    }

    pub async fn watch(&self, prefix: &str, from: u64) -> Result<Stream, Error> {
        let create = message(&[(1, prefix.as_bytes()), (2, after(prefix).as_bytes())], &[(3, from)]);
        let (mut connection, request) = (self.connection().await?, message(&[(1, &create)], &[]));
        let opened = timeout(CONNECT_LIMIT, Self::open(&mut connection, "Watch/Watch", &request)).await;
        opened.unwrap_or(Err(Error::Stalled)).inspect_err(|_| connection.dropped.cancel())
    }
}

fn check_status(headers: &HeaderMap) -> Result<(), Error> {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    match text("grpc-status") {
        None | Some("0") => Ok(()),
        Some(code) => {
            Err(Error::Failed(format!("{:.300} (gRPC status {code:.3})", text("grpc-message").unwrap_or_default())))
        }
    }
}

pub struct Stream {
    body: Incoming,
    buffer: BytesMut,
    dropped: CancellationToken,
}

impl Stream {
    async fn next(&mut self) -> Result<Bytes, Error> {
        loop {
            match self.buffer.first_chunk().map(|&[_, length @ ..]: &[u8; 5]| u32::from_be_bytes(length) as usize) {
                Some(length) if length > Reply::LIMIT => return Err(Error::TooLarge),
                Some(length) if self.buffer.len() >= 5 + length => {
                    self.buffer.advance(5);
                    return Ok(self.buffer.split_to(length).freeze());
                }
                _ => {}
            }
            let frame = self.dropped.run_until_cancelled(self.body.frame()).await.flatten();
            let frame = frame.ok_or_else(|| Error::Failed("the connection ended".into()))?;
            match frame.map_err(|error| Error::from_cause(&error))?.into_data() {
                Ok(data) => self.buffer.extend_from_slice(&data),
                Err(frame) => frame.trailers_ref().map_or(Ok(()), check_status)?,
            }
        }
    }

    /// A watch's next events, always all those of a revision. `None` if etcd no longer has them.
    pub async fn events(&mut self) -> Result<Option<Vec<Entry>>, Error> {
        events_in(&self.next().await?)
    }
}

pub fn events_in(reply: &[u8]) -> Result<Option<Vec<Entry>>, Error> {
    match (number(reply, 4)?, number(reply, 5)?) {
        (_, 1..) => return Ok(None),
        (1.., _) => return Err(Error::Failed("etcd cancelled the watch".into())),
        _ => {}
    }
    let event = |event: &[u8]| Entry::parse(proto::bytes_at(event, &[2])?, number(event, 1)? == 0);
    Ok(Some(proto::repeated(reply, 11).map(|wire| event(wire?)).collect::<Result<_, _>>()?))
}
