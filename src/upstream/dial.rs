//! From a server's address to a TLS stream, directly or through an HTTP proxy.

use std::{any::Any, fmt, net::IpAddr, sync::Arc};

use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use http::{HeaderValue, Uri, uri::Authority};
use hyper_util::client::{
    legacy::connect::{HttpConnector, proxy::Tunnel},
    proxy::matcher::Matcher,
};
use rustls::{ClientConfig, pki_types::ServerName};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_util::sync::CancellationToken;
use tower_service::Service;

use super::{Error, packets::ThinLinkSocket};

/// Linux doubles it. What one connection has sent stands in the uplink's queue before the next heartbeat.
const SEND_BUFFER: usize = 12 << 10;
/// Linux doubles it, and offers about half of that as the TCP window.
const SMALL_RECEIVE_BUFFER: usize = 16 << 10;

/// The node's side of TLS, and its credential.
pub trait Tls: Send + Sync {
    /// The settings for a new connection, with or without the node's certificate. The link sets ALPN.
    fn client_config(&self, as_node: bool) -> Result<ClientConfig, Error>;

    /// The node's Authorization header, if it has a token.
    fn node_token(&self) -> Option<HeaderValue>;

    /// Reads the node's credential again.
    fn reload(&self) -> BoxFuture<'_, ()>;

    /// Cancelled when it next changes.
    fn next_change(&self) -> CancellationToken;
}

/// Any stream of bytes: TCP, TLS or a tunnel.
pub trait Io: AsyncRead + AsyncWrite + Send + Unpin + Any {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}

/// A new stream to a server, before TLS.
pub struct Dialled {
    pub stream: Box<dyn Io>,
    pub local: Option<IpAddr>,
    /// The name of the server at the other end, if another machine chose it.
    pub server: Option<String>,
}

impl From<TcpStream> for Dialled {
    fn from(stream: TcpStream) -> Self {
        let _ = stream.set_nodelay(true);
        // Loopback has no queue, and its packets are larger than this buffer.
        if !stream.peer_addr().is_ok_and(|peer| peer.ip().is_loopback()) {
            let _ = rustix::net::sockopt::set_socket_send_buffer_size(&stream, SEND_BUFFER);
        }
        Self {
            local: stream.local_addr().ok().map(|local| local.ip()),
            stream: Box::new(ThinLinkSocket::new(stream)),
            server: None,
        }
    }
}

/// A way to reach a server: directly, through a peer, or by a Service's endpoints.
pub trait Dialer: Send + Sync {
    fn dial<'a>(&'a self, address: &'a Address) -> BoxFuture<'a, Result<Dialled, Error>>;
}

/// By DNS, or through the address's HTTP proxy.
pub struct Direct;

impl Dialer for Direct {
    fn dial<'a>(&'a self, address: &'a Address) -> BoxFuture<'a, Result<Dialled, Error>> {
        address.connect().map_ok(Dialled::from).boxed()
    }
}

/// Why the URL of a server or of a proxy cannot be used. No variant holds a password.
#[derive(Debug, thiserror::Error)]
pub enum AddressError {
    #[error("not a URL: {0}")]
    NotAUrl(#[from] http::uri::InvalidUri),
    #[error("only https:// servers are supported")]
    Scheme,
    #[error("the URL has no host")]
    NoHost,
    #[error("the URL may have neither a user nor a query")]
    UserOrQuery,
    #[error("the port must be from 1 to 65535")]
    Port,
    #[error("the host is neither a name nor an address")]
    Host,
    #[error("not the URL of a proxy")]
    NotAProxy,
    #[error("the proxy {0} is not supported: only http:// proxies are")]
    ProxyScheme(Uri),
}

/// An HTTP proxy that takes CONNECT.
#[derive(Clone)]
pub struct HttpProxy {
    uri: Uri,
    authorization: Option<HeaderValue>,
}

impl HttpProxy {
    /// The proxy at `url`, unless one of the comma-separated `exceptions` names the server.
    pub fn choose(url: &str, exceptions: &str, address: &Address) -> Result<Option<Self>, AddressError> {
        // The matcher follows curl. Go, and so kubelet, also takes `*.domain`, a port, and `*` for addresses.
        let port = format!(":{}", address.authority.port_u16().unwrap_or(443));
        let host = |entry: &str| match entry.strip_suffix(&port).unwrap_or(entry) {
            "*" => address.authority.host().trim_matches(['[', ']']).to_owned(),
            host => host.trim_start_matches('*').trim_matches(['[', ']']).to_owned(),
        };
        let exceptions = Vec::from_iter(exceptions.split(',').map(str::trim).map(host)).join(",");
        let intercept =
            |exceptions: &str| Matcher::builder().https(url).no(exceptions).build().intercept(&address.origin);
        match (intercept(""), intercept(&exceptions)) {
            (None, _) => Err(AddressError::NotAProxy),
            (_, None) => Ok(None),
            (_, Some(proxy)) if proxy.uri().scheme_str() == Some("http") => {
                Ok(Some(Self { uri: proxy.uri().clone(), authorization: proxy.basic_auth().cloned() }))
            }
            (_, Some(proxy)) => Err(AddressError::ProxyScheme(proxy.uri().clone())),
        }
    }
}

/// A server's URL, the name in its certificate, and the HTTP proxy to use.
#[derive(Clone)]
pub struct Address {
    origin: Uri,
    authority: Authority,
    /// Put before every path, for a server behind a reverse proxy.
    prefix: String,
    pub server_name: ServerName<'static>,
    pub proxy: Option<HttpProxy>,
    receive_buffer: Option<usize>,
}

impl Address {
    /// Reads `https://host[:port][/prefix]`; the scheme may be left out.
    pub fn parse(text: &str) -> Result<Self, AddressError> {
        let url = if text.contains("://") { text.to_owned() } else { format!("https://{text}") };
        let origin: Uri = url.parse()?;
        if origin.scheme_str() != Some("https") {
            return Err(AddressError::Scheme);
        }
        let authority = origin.authority().ok_or(AddressError::NoHost)?.clone();
        if authority.as_str().contains('@') || origin.query().is_some() {
            return Err(AddressError::UserOrQuery);
        }
        if authority.as_str() != authority.host() && authority.port_u16().is_none_or(|port| port == 0) {
            return Err(AddressError::Port);
        }
        let host = authority.host().trim_matches(['[', ']']).to_owned();
        let server_name = ServerName::try_from(host).map_err(|_| AddressError::Host)?;
        Ok(Self {
            prefix: origin.path().trim_end_matches('/').into(),
            origin,
            authority,
            server_name,
            proxy: None,
            receive_buffer: None,
        })
    }

    /// As a socket takes them: no brackets, and 443 by default.
    pub fn host_and_port(&self) -> (String, u16) {
        (self.authority.host().trim_matches(['[', ']']).into(), self.authority.port_u16().unwrap_or(443))
    }

    /// The host and the port as the URL has them.
    pub fn authority(&self) -> &Authority {
        &self.authority
    }

    /// The URI of a request for `path`: absolute for HTTP/2, a path for HTTP/1.1.
    pub(super) fn uri(&self, path: &Uri, absolute: bool) -> Result<Uri, Error> {
        let path = format!("{}{}", self.prefix, path.path_and_query().map_or("/", |path| path.as_str()));
        let uri =
            if absolute { Uri::builder().scheme("https").authority(self.authority.clone()) } else { Uri::builder() };
        uri.path_and_query(path).build().map_err(|error| Error::from_cause(&error))
    }

    /// For a connection that opens into a backlog. HTTP/2 lets the server begin with 64 KiB, all of which would stand
    /// before the next heartbeat.
    pub fn with_small_window(&self) -> Self {
        Self { receive_buffer: Some(SMALL_RECEIVE_BUFFER), ..self.clone() }
    }

    async fn connect(&self) -> Result<TcpStream, Error> {
        let mut connector = HttpConnector::new();
        connector.enforce_http(false);
        connector.set_recv_buffer_size(self.receive_buffer);

        let stream = match &self.proxy {
            None => connector.call(self.origin.clone()).await.map_err(|error| Error::from_cause(&error))?,
            Some(proxy) => {
                let mut tunnel = Tunnel::new(proxy.uri.clone(), connector);
                if let Some(authorization) = &proxy.authorization {
                    tunnel = tunnel.with_auth(authorization.clone());
                }
                tunnel.call(self.origin.clone()).await.map_err(|error| Error::from_cause(&error))?
            }
        };
        Ok(stream.into_inner())
    }
}

/// The TLS for one connection, which offers these protocols. `as_node` shows the node's certificate.
pub(super) fn connector(
    tls: &dyn Tls,
    as_node: bool,
    protocols: &[&[u8]],
) -> Result<tokio_rustls::TlsConnector, Error> {
    let mut config = tls.client_config(as_node)?;
    config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
    Ok(Arc::new(config).into())
}

/// A handshake's failure, with its likely cure.
pub(super) fn explain(error: &std::io::Error) -> Error {
    use rustls::CertificateError::{ExpiredContext, NotValidYetContext};
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(ExpiredContext { .. } | NotValidYetContext { .. })) => {
            Error::Failed(format!(
                "{error}. This node's clock says {:.0}: set it if that is wrong, or else renew the server's certificate",
                jiff::Timestamp::now()
            ))
        }
        _ => Error::from_cause(error),
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "https://{}{}", self.authority, self.prefix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_as_people_write_them() {
        let uri = |text| {
            Address::parse(text).map(|address| address.uri(&Uri::from_static("/api?a=b"), true).unwrap().to_string())
        };
        assert_eq!(uri("10.0.0.1:6443").unwrap(), "https://10.0.0.1:6443/api?a=b");
        assert_eq!(uri("https://[fd00::1]/k8s/c-1/").unwrap(), "https://[fd00::1]/k8s/c-1/api?a=b");
        for bad in ["http://a", "https://", "https://a:99999", "https://u:p@a", "a b", "https://a?x"] {
            assert!(uri(bad).is_err(), "{bad}");
        }
    }
}
