//! The few calls that poolhub makes to the container runtime. Names and tags are those of the CRI's `api.proto`.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::try_join_all;
use http::Request;
use http_body_util::Full;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::Value;
use tokio::{net::UnixStream, time::timeout};

use crate::{
    api::{Malformed, proto},
    upstream::{Error, grpc::Messages},
};

const ANSWER_LIMIT: Duration = Duration::from_secs(20);

/// A message whose only field is at this path.
fn message_with(path: &[u64], value: &[u8]) -> Vec<u8> {
    path.iter().rev().fold(value.to_vec(), |inner, &number| {
        let mut outer = Vec::new();
        proto::put_bytes(&mut outer, number, &inner);
        outer
    })
}

/// The `id` of each item of a list.
fn ids_in(reply: &[u8]) -> Result<Vec<Vec<u8>>, Malformed> {
    proto::repeated(reply, 1).map(|item| Ok(proto::bytes_at(item?, &[1])?.to_vec())).collect()
}

/// A connection to the runtime.
pub struct Runtime(http2::SendRequest<Full<Bytes>>);

impl Runtime {
    /// The connection ends when this is dropped.
    pub async fn connect(socket: &Path) -> Result<Self, Error> {
        let stream = TokioIo::new(UnixStream::connect(socket).await?);
        let handshake = timeout(ANSWER_LIMIT, http2::handshake(TokioExecutor::new(), stream)).await;
        let (sender, driver) = handshake.map_err(|_| Error::Stalled)?.map_err(|error| Error::from_cause(&error))?;
        tokio::spawn(driver);
        Ok(Self(sender))
    }

    async fn call(&self, method: &str, request: &[u8], takes: Duration) -> Result<Bytes, Error> {
        let head = Request::post(format!("http://localhost/runtime.v1.{method}"));
        let reply = async { Messages::open(&mut self.0.clone(), head, request).await?.next().await };
        timeout(ANSWER_LIMIT.saturating_add(takes), reply).await.unwrap_or(Err(Error::Stalled))
    }

    /// The image's ID and its digests. None if it is not on the node.
    pub async fn references_of(&self, image: &str) -> Result<Vec<String>, Error> {
        let reply =
            self.call("ImageService/ImageStatus", &message_with(&[1, 1], image.as_bytes()), Duration::ZERO).await?;
        let image = proto::bytes_at(&reply, &[1])?;
        let references = proto::repeated(image, 1).chain(proto::repeated(image, 3));
        Ok(references.map(|reference| Ok(proto::text(reference?)?.into())).collect::<Result<_, Malformed>>()?)
    }

    /// One entry of the runtime's verbose status, or null. They differ from one runtime to the next.
    async fn info(&self, key: &str) -> Result<Value, Error> {
        let mut verbose = Vec::new();
        proto::put_number(&mut verbose, 1, 1);
        let reply = self.call("RuntimeService/Status", &verbose, Duration::ZERO).await?;
        let mut entries = proto::repeated(&reply, 2).flatten();
        let entry = entries.find(|entry| proto::text_at(entry, &[1]) == Ok(key)).unwrap_or_default();
        Ok(serde_json::from_slice(proto::bytes_at(entry, &[2])?).unwrap_or_default())
    }

    /// The image of every pod's sandbox, if the runtime tells it, as containerd 1 does.
    pub async fn sandbox_image(&self) -> Result<Option<String>, Error> {
        Ok(self.info("config").await?["sandboxImage"].as_str().filter(|image| !image.is_empty()).map(String::from))
    }

    /// Where the CNI plugins' settings are, if the runtime tells it, as containerd does.
    pub async fn cni_directory(&self) -> Result<Option<PathBuf>, Error> {
        Ok(self.info("cniconfig").await?["PluginConfDir"].as_str().map(PathBuf::from))
    }

    /// `selector` is the tag of the label selector in that method's filter.
    async fn list_of_pod(&self, method: &str, selector: u64, uid: &str) -> Result<Vec<Vec<u8>>, Error> {
        let label = [message_with(&[1], b"io.kubernetes.pod.uid"), message_with(&[2], uid.as_bytes())].concat();
        Ok(ids_in(&self.call(method, &message_with(&[1, selector], &label), Duration::ZERO).await?)?)
    }

    /// Stops a pod's containers. kubelet starts them again in the same sandbox.
    pub async fn stop_containers(&self, uid: &str, grace: Duration) -> Result<(), Error> {
        let containers = self.list_of_pod("RuntimeService/ListContainers", 4, uid).await?;
        let stop = async |container: &Vec<u8>| {
            let mut request = message_with(&[1], container);
            proto::put_number(&mut request, 2, grace.as_secs());
            self.call("RuntimeService/StopContainer", &request, grace).await
        };
        try_join_all(containers.iter().map(stop)).await.map(drop)
    }

    /// Stops a pod's containers and then its sandbox. kubelet starts it again, init containers and all.
    pub async fn stop_pod(&self, uid: &str, grace: Duration) -> Result<(), Error> {
        let sandboxes = self.list_of_pod("RuntimeService/ListPodSandbox", 3, uid).await?;
        self.stop_containers(uid, grace).await?;
        for sandbox in sandboxes {
            self.call("RuntimeService/StopPodSandbox", &message_with(&[1], &sandbox), Duration::ZERO).await?;
        }
        Ok(())
    }
}
