//! The four calls of etcd's gRPC API that the coordinator makes, on one HTTP/2 connection to any member.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Uri};
use http_body_util::Full;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use prost::Message;
use rustls::{ClientConfig, pki_types::ServerName, sign::SingleCertAndKey};
use tokio::{net::TcpStream, time::timeout};
use tokio_util::sync::CancellationToken;

use super::messages::{
    self, CompactionRequest, DeleteRangeRequest, KeyValue, PutRequest, RangeRequest, RangeResponse, RequestOp,
    TxnRequest, TxnResponse, WatchCreateRequest, WatchRequest, WatchResponse, result, target,
};
use crate::{
    identity::{self, CredentialError, Pem},
    sys::tasks::Tasks,
    upstream::{
        Error, Io,
        grpc::{Messages, decode},
    },
};

const CONNECT_LIMIT: Duration = Duration::from_secs(1);
/// Few enough that a page of the largest values stays under the limit on a reply.
const PAGE: u64 = 128;

/// How to reach etcd, and where in it the pool's keys are.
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

/// A condition of a transaction, on one key.
pub enum Compare {
    /// The revision of the key's last change; 0 if it does not exist.
    Modified(String, u64),
    Value(String, String),
    Exists(String),
}

impl Compare {
    fn message(&self) -> messages::Compare {
        let (key, result, target, mod_revision, value) = match self {
            Self::Modified(key, revision) => (key, result::EQUAL, target::MOD, Some(*revision), None),
            Self::Value(key, value) => (key, result::EQUAL, target::VALUE, None, Some(value.clone())),
            Self::Exists(key) => (key, result::GREATER, target::MOD, Some(0), None),
        };
        messages::Compare { result, target, key: key.clone(), mod_revision, value }
    }
}

/// A step of a transaction.
pub enum Operation {
    Put(String, Bytes),
    /// From the first key, up to but without the second.
    Delete(String, String),
}

impl Operation {
    /// Deletes every key that begins with `prefix`.
    pub fn delete_under(prefix: String) -> Self {
        Self::Delete(prefix.clone(), after(&prefix))
    }

    fn message(&self) -> RequestOp {
        match self {
            Self::Put(key, value) => {
                let put = PutRequest { key: key.clone(), value: value.clone() };
                RequestOp { request_put: Some(put), request_delete_range: None }
            }
            Self::Delete(from, to) => {
                let delete = DeleteRangeRequest { key: from.clone(), range_end: to.clone() };
                RequestOp { request_put: None, request_delete_range: Some(delete) }
            }
        }
    }
}

/// The least key above all that begin with `prefix`, which ends in punctuation.
pub fn after(prefix: &str) -> String {
    let mut end = prefix.to_owned();
    let last = end.pop().map_or(1, |last| last as u8 + 1);
    end.push(last.into());
    end
}

/// A key, as a read or a watch gives it.
pub struct Entry {
    pub key: String,
    pub revision: u64,
    /// `None` in the event of a deletion.
    pub value: Option<Bytes>,
}

impl Entry {
    fn new(pair: KeyValue, exists: bool) -> Self {
        Self { key: pair.key, revision: pair.mod_revision, value: exists.then_some(pair.value) }
    }
}

#[derive(Clone)]
struct Connection {
    endpoint: Uri,
    sender: http2::SendRequest<Full<Bytes>>,
    dropped: CancellationToken,
}

/// A connection to etcd. When it fails, the next call dials the next member.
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

    async fn open(connection: &mut Connection, method: &str, request: &impl Message) -> Result<Stream, Error> {
        // A member that has lost its cluster then fails calls and ends watches, instead of hanging.
        let head = Request::post(format!("{}etcdserverpb.{method}", connection.endpoint)).header("hasleader", "true");
        let messages = Messages::open(&mut connection.sender, head, &request.encode_to_vec()).await?;
        Ok(Stream { messages, dropped: connection.dropped.clone() })
    }

    async fn call<T: Message + Default>(
        &self,
        method: &str,
        request: &impl Message,
        limit: Duration,
    ) -> Result<T, Error> {
        let mut connection = timeout(limit, self.connection()).await.map_err(|_| Error::Stalled)??;
        let reply = async { Self::open(&mut connection, method, request).await?.next().await };
        let reply = timeout(limit, reply).await.unwrap_or(Err(Error::Stalled));
        decode(&reply.inspect_err(|_| connection.dropped.cancel())?)
    }

    /// A linearizable read of one key.
    pub async fn get(&self, key: &str, limit: Duration) -> Result<Option<Entry>, Error> {
        let request = RangeRequest { key: key.into(), ..RangeRequest::default() };
        let reply: RangeResponse = match self.call("KV/Range", &request, limit).await {
            // That member has gone. A read may be repeated on the next.
            Err(Error::Failed(_)) => self.call("KV/Range", &request, limit).await,
            reply => reply,
        }?;
        Ok(reply.kvs.into_iter().next().map(|pair| Entry::new(pair, true)))
    }

    /// Everything under a prefix at one revision, and that revision.
    pub async fn scan(&self, prefix: &str, limit: Duration) -> Result<(Vec<Entry>, u64), Error> {
        let (mut entries, mut revision) = (Vec::<Entry>::new(), 0);
        loop {
            let from = entries.last().map_or(prefix.into(), |last| format!("{}\0", last.key));
            let request = RangeRequest { key: from, range_end: after(prefix), limit: PAGE, revision };
            let reply: RangeResponse = self.call("KV/Range", &request, limit).await?;
            revision = if revision == 0 { reply.header.revision } else { revision };
            entries.extend(reply.kvs.into_iter().map(|pair| Entry::new(pair, true)));
            if !reply.more {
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
        let request = TxnRequest {
            compare: compares.iter().map(Compare::message).collect(),
            success: operations.iter().map(Operation::message).collect(),
        };
        let reply: TxnResponse = self.call("KV/Txn", &request, limit).await?;
        Ok(reply.succeeded.then_some(reply.header.revision))
    }

    /// Another server may have done it already, which etcd calls an error.
    pub async fn compact(&self, revision: u64, limit: Duration) {
        let compact = async {
            Self::open(&mut self.connection().await?, "KV/Compact", &CompactionRequest { revision }).await?.next().await
        };
        let _ = timeout(limit, compact).await;
    }

    /// Watches the keys under a prefix, from the revision `from`.
    pub async fn watch(&self, prefix: &str, from: u64) -> Result<Stream, Error> {
        let create_request = WatchCreateRequest { key: prefix.into(), range_end: after(prefix), start_revision: from };
        let request = WatchRequest { create_request };
        let mut connection = self.connection().await?;
        let opened = timeout(CONNECT_LIMIT, Self::open(&mut connection, "Watch/Watch", &request)).await;
        opened.unwrap_or(Err(Error::Stalled)).inspect_err(|_| connection.dropped.cancel())
    }
}

/// One reply, which ends when its connection is dropped.
pub struct Stream {
    messages: Messages,
    dropped: CancellationToken,
}

impl Stream {
    async fn next(&mut self) -> Result<Bytes, Error> {
        let next = self.dropped.run_until_cancelled(self.messages.next()).await;
        next.unwrap_or_else(|| Err(Error::Failed("the connection ended".into())))
    }

    /// A watch's next events, always all those of a revision. `None` if etcd no longer has them.
    pub async fn events(&mut self) -> Result<Option<Vec<Entry>>, Error> {
        events_in(&self.next().await?)
    }
}

/// The changes in one message of a watch. `None` if etcd has compacted away the revision that was asked for.
pub fn events_in(reply: &[u8]) -> Result<Option<Vec<Entry>>, Error> {
    let reply: WatchResponse = decode(reply)?;
    if reply.compact_revision != 0 {
        return Ok(None);
    }
    if reply.canceled {
        return Err(Error::Failed("etcd cancelled the watch".into()));
    }
    Ok(Some(reply.events.into_iter().map(|event| Entry::new(event.kv, !event.is_deletion)).collect()))
}
