//! One CertificateSigningRequest, from a new key to the certificate's file.

use std::{
    fs, io,
    net::IpAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{Method, StatusCode};
use jiff::Timestamp;
use rcgen::{KeyPair, PublicKeyData, SigningKey};
use serde_json::{Value, json};
use yasna::{DERWriter, Tag, models::ObjectIdentifier};

use super::renewal::Issued;
use crate::{
    api::{
        Encoding, Malformed, Resource, Scope,
        watch::{Change, Decoder, Message},
    },
    identity::{self, CertificateInfo, Pem},
    sys::{files, netlink::octets},
    upstream::{self, Call, Credential, Link, Reply},
};

const WATCH_SECONDS: u64 = 3000;

/// Why a request gave no certificate.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("the CertificateSigningRequest {0}")]
    Denied(String),
    #[error("{0}")]
    Other(String),
    #[error(transparent)]
    Upstream(#[from] upstream::Error),
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("cannot keep the key or the certificate: {0}")]
    Disk(#[from] io::Error),
}

/// What is asked for, and where its key and certificate are kept.
pub struct Request {
    signer: &'static str,
    usages: &'static [&'static str],
    node: String,
    organizations: Vec<String>,
    names: Vec<String>,
    ips: Vec<IpAddr>,
    directory: PathBuf,
    stem: &'static str,
}

impl Request {
    /// A stock cluster approves kubelet's shape. With `openyurt`, it has the shape that yurt-manager
    /// approves, and those further organizations.
    pub fn client(node: &str, openyurt: Option<&[String]>, directory: &Path, stem: &'static str) -> Self {
        let stock = Self {
            signer: "kubernetes.io/kube-apiserver-client-kubelet",
            usages: &["digital signature", "client auth"],
            ..Self::serving(node, &[], Vec::new(), directory, stem)
        };
        let Some(further) = openyurt else { return stock };
        Self {
            signer: "kubernetes.io/kube-apiserver-client",
            usages: &["digital signature", "key encipherment", "client auth"],
            organizations: [&["openyurt:yurthub".into(), "system:nodes".into()], further].concat(),
            ..stock
        }
    }

    /// For a kubelet serving certificate with these names and addresses.
    pub fn serving(node: &str, names: &[&str], ips: Vec<IpAddr>, directory: &Path, stem: &'static str) -> Self {
        Self {
            signer: "kubernetes.io/kubelet-serving",
            usages: &["digital signature", "key encipherment", "server auth"],
            node: node.into(),
            organizations: vec!["system:nodes".into()],
            names: names.iter().map(|&name| name.into()).collect(),
            ips,
            directory: directory.into(),
            stem,
        }
    }

    /// A link to the newest certificate and its key.
    pub fn current_file(directory: &Path, stem: &str) -> PathBuf {
        directory.join(format!("{stem}-current.pem"))
    }

    fn pending_file(&self) -> PathBuf {
        self.directory.join(format!("{}-pending.key", self.stem))
    }

    /// Waits for as long as approval takes. The key is
    /// kept until then and names the request, so that a restart makes no second one.
    pub async fn obtain(&self, link: &Link, asker: &str, note: impl Fn(String)) -> Result<Issued, Failure> {
        let pending = fs::read_to_string(self.pending_file()).ok().and_then(|pem| KeyPair::from_pem(&pem).ok());
        let key = match pending.filter(|key| key.is_compatible(&rcgen::PKCS_ECDSA_P256_SHA256)) {
            Some(key) => key,
            None => {
                let key = identity::new_key().map_err(io::Error::other)?;
                files::write(self.pending_file(), key.serialize_pem()).await?;
                key
            }
        };
        let content = self.content(&key);
        let digest = ring::digest::digest(&ring::digest::SHA256, &[&content, asker.as_bytes()].concat());
        let digest = String::from_iter(digest.as_ref()[..8].iter().map(|byte| format!("{byte:02x}")));
        let name =
            format!("poolhub-{}-{digest}", self.node.chars().take(200).collect::<String>().trim_end_matches('.'));
        let body = json!({
            "apiVersion": "certificates.k8s.io/v1", "kind": "CertificateSigningRequest", "metadata": {"name": name},
            "spec": {"signerName": self.signer, "usages": self.usages, "request": BASE64_STANDARD.encode(sign(&content, &key)?)},
        });
        let resource = Resource::new("certificates.k8s.io", "v1", "certificatesigningrequests");
        let collection = Scope::all(resource.clone()).to_string();
        let outcome = loop {
            let created =
                link.call(&Credential::Node, Call::write(Method::POST, &collection, body.to_string())).await?;
            if !created.status.is_success() && created.status != StatusCode::CONFLICT {
                return Err(Failure::Other(created.message()));
            }
            note(format!("the CertificateSigningRequest {name} waits for approval"));
            if let Some(decided) = decision(link, &Scope::named(resource.clone(), "", &name)).await? {
                break self.install(&name, &decided, &key).await;
            }
        };
        if !matches!(outcome, Err(Failure::Disk(_))) {
            fs::remove_file(self.pending_file())?;
        }
        outcome
    }

    async fn install(&self, name: &str, decided: &Value, key: &KeyPair) -> Result<Issued, Failure> {
        if let Some(refusal) = conditions(decided).find(|condition| is_refusal(condition)) {
            return Err(Failure::Denied(format!("{name} is {}: {}", refusal["type"], refusal["message"])));
        }
        let chain = BASE64_STANDARD.decode(decided["status"]["certificate"].as_str().unwrap_or_default());
        let pem = [chain.unwrap_or_default().trim_ascii(), b"\n", key.serialize_pem().as_bytes()].concat();
        let pair = identity::certified_key(&Pem::Embedded(pem.clone()), &Pem::Embedded(pem.clone()));
        let cert_info = pair.ok().and_then(|pair| CertificateInfo::of(&pair));
        let cert_info =
            cert_info.ok_or_else(|| Failure::Denied(format!("{name} has a certificate that is not for its key")))?;

        let current = Self::current_file(&self.directory, self.stem);
        let file = self.directory.join(format!("{}-{}.pem", self.stem, Timestamp::now().strftime("%Y-%m-%d-%H-%M-%S")));
        let previous =
            fs::read_link(&current).ok().filter(|previous| *previous != file && previous.starts_with(&self.directory));
        files::off_thread(move || {
            files::write_durably(&file, &pem).and_then(|()| files::link_durably(&current, &file))
        })
        .await?;
        previous.into_iter().for_each(|previous| _ = fs::remove_file(previous));

        // By the cloud's clock. It may have been issued long ago, while the node was away.
        let approved =
            conditions(decided).filter_map(|condition| condition["lastUpdateTime"].as_str()?.parse().ok()).max();
        let lasts = |from: Timestamp| cert_info.not_after.duration_since(from).try_into().unwrap_or(Duration::ZERO);
        let lifetime = match (lasts(approved.unwrap_or(cert_info.not_before)), lasts(Timestamp::now())) {
            (by_cloud, Duration::ZERO) => by_cloud,
            (by_cloud, by_node) => by_cloud.min(by_node),
        };
        Ok(Issued { not_after: cert_info.not_after, lifetime })
    }

    /// The CertificationRequestInfo of RFC 2986. rcgen's subjects cannot hold several organizations.
    fn content(&self, key: &KeyPair) -> Vec<u8> {
        let organizations = self.organizations.iter().map(|organization| (10, organization.clone()));
        let subject = organizations.chain([(3, format!("system:node:{}", self.node))]);
        let names = yasna::construct_der(|names| {
            names.write_sequence(|names| {
                for name in &self.names {
                    names.next().write_tagged_implicit(Tag::context(2), |value| value.write_bytes(name.as_bytes()));
                }
                for ip in &self.ips {
                    names.next().write_tagged_implicit(Tag::context(7), |value| value.write_bytes(&octets(*ip)));
                }
            })
        });
        let extensions = |extensions: DERWriter| {
            extensions.write_sequence(|list| pair(list.next(), &[2, 5, 29, 17], |value| value.write_bytes(&names)))
        };
        yasna::construct_der(|info| {
            info.write_sequence(|info| {
                info.next().write_u8(0);
                info.next().write_sequence(|name| {
                    for (kind, text) in subject {
                        name.next().write_set(|set| {
                            pair(set.next(), &[2, 5, 4, kind], |value| value.write_utf8_string(&text))
                        });
                    }
                });
                info.next().write_der(&key.subject_public_key_info());
                info.next().write_tagged_implicit(Tag::context(0), |attributes| {
                    attributes.write_set(|attributes| {
                        if !self.ips.is_empty() {
                            let request = [1, 2, 840, 113_549, 1, 9, 14];
                            pair(attributes.next(), &request, |values| {
                                values.write_set(|values| extensions(values.next()))
                            });
                        }
                    })
                });
            })
        })
    }
}

fn pair(writer: DERWriter, oid: &[u64], value: impl FnOnce(DERWriter)) {
    writer.write_sequence(|pair| {
        pair.next().write_oid(&ObjectIdentifier::from_slice(oid));
        value(pair.next());
    });
}

/// The request in PEM, signed with ECDSA and SHA-256.
fn sign(content: &[u8], key: &KeyPair) -> io::Result<String> {
    let signature = key.sign(content).map_err(io::Error::other)?;
    let der = yasna::construct_der(|request| {
        request.write_sequence(|request| {
            request.next().write_der(content);
            let algorithm = ObjectIdentifier::from_slice(&[1, 2, 840, 10_045, 4, 3, 2]);
            request.next().write_sequence(|identifier| identifier.next().write_oid(&algorithm));
            request.next().write_bitvec_bytes(&signature, signature.len() * 8);
        })
    });
    Ok(pem::encode(&pem::Pem::new("CERTIFICATE REQUEST", der)))
}

fn conditions(request: &Value) -> impl Iterator<Item = &Value> {
    request["status"]["conditions"].as_array().into_iter().flatten()
}

fn is_refusal(condition: &Value) -> bool {
    condition["type"] == "Denied" || condition["type"] == "Failed"
}

/// The request once it is issued or refused. `None` if it has gone or the watch is over.
async fn decision(link: &Link, scope: &Scope) -> Result<Option<Value>, Failure> {
    let uri = scope.uri(&[("watch", "true"), ("timeoutSeconds", &WATCH_SECONDS.to_string())]);
    let response = link.open(&Credential::Node, Call { gzip: false, ..Call::get(&uri) }).await?;
    if response.status() != StatusCode::OK {
        return Err(Failure::Other(Reply::read(response, link.pause_limit(), || {}).await?.message()));
    }
    let (mut body, mut decoder) = (response.into_body(), Decoder::new(Encoding::Json));
    'watch: while let Some(chunk) =
        Reply::next_chunk(&mut body, Duration::from_secs(WATCH_SECONDS) + link.stall_limit()).await?
    {
        for message in decoder.feed(&chunk)? {
            let Message::Change(Change::Added | Change::Modified, request) = message else { break 'watch };
            let request = request.to_json()?;
            if request["status"]["certificate"].is_string() || conditions(&request).any(is_refusal) {
                return Ok(Some(request));
            }
        }
    }
    // A server that ends every watch at once must not be asked in a tight loop.
    tokio::time::sleep(Duration::from_secs(5)).await;
    Ok(None)
}
