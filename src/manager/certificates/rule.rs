//! Which requests for a serving certificate are a hub's own. No I/O.

use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use pem::{EncodeConfig, LineEnding, Pem};
use serde_json::Value;
use x509_parser::{
    certification_request::X509CertificationRequest,
    extensions::{GeneralName, ParsedExtension},
    prelude::FromDer,
};

use crate::{api::elements, identity::ip_of, manager::node::NodeView, pods::CERTIFICATE_NAMES};

const USAGES: [&str; 3] = ["digital signature", "key encipherment", "server auth"];

/// Why a request that names the API server is not approved.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("it was not made by a node of this cluster")]
    Requester,
    #[error("its subject is not that of the node that made it")]
    Subject,
    #[error("it is not for a server alone")]
    Usages,
    #[error("it holds more than one request for names and addresses")]
    More,
    #[error("a hub may not have the name {0:?}")]
    Name(String),
    #[error("a hub on this node may not have the address {0}")]
    Address(IpAddr),
}

/// What the PEM in a request asks for.
pub struct Asked {
    /// Each attribute as `OID=value`.
    subject: Vec<String>,
    names: Vec<String>,
    ips: Vec<IpAddr>,
    asks_for_more: bool,
}

/// The addresses on which the rule depends.
pub struct Addresses {
    /// The cluster IPs of the `kubernetes` Service, and the hubs' link for pods.
    pub of_any_hub: Vec<IpAddr>,
    /// A node writes its own addresses into its Node, so these are refused even there.
    pub of_api_servers: Vec<IpAddr>,
}

impl Asked {
    /// `None` unless it has one of the API server's names. Any other request is not a hub's, and is left alone.
    pub fn of_a_hub(spec: &Value) -> Option<Self> {
        let text = String::from_utf8(BASE64_STANDARD.decode(spec["request"].as_str()?).ok()?).ok()?;
        let pem = pem::parse(&text).ok()?;
        // Go skips what this parser takes for a block, so the signer could read another request out of the same text.
        let is_one_block = [LineEnding::LF, LineEnding::CRLF].into_iter().any(|ending| {
            let block = Pem::new("CERTIFICATE REQUEST", pem.contents());
            text == pem::encode_config(&block, EncodeConfig::new().set_line_ending(ending))
        });
        let (_, request) = X509CertificationRequest::from_der(pem.contents()).ok()?;
        let info = &request.certification_request_info;
        let attribute = |attribute: &x509_parser::x509::AttributeTypeAndValue| {
            format!("{}={}", attribute.attr_type().to_id_string(), attribute.as_str().unwrap_or_default())
        };
        let subject = info.subject.iter_attributes().map(attribute).collect();
        let mut asked = Self {
            subject,
            names: Vec::new(),
            ips: Vec::new(),
            asks_for_more: !is_one_block || info.attributes().len() > 1,
        };
        for extension in request.requested_extensions()? {
            match extension {
                ParsedExtension::SubjectAlternativeName(names) => {
                    names.general_names.iter().for_each(|name| asked.add(name))
                }
                _ => asked.asks_for_more = true,
            }
        }
        asked.names.iter().any(|name| CERTIFICATE_NAMES.contains(&name.as_str())).then_some(asked)
    }

    fn add(&mut self, name: &GeneralName) {
        match *name {
            GeneralName::DNSName(name) => self.names.push(name.into()),
            _ if let Some(ip) = ip_of(name) => self.ips.push(ip.to_canonical()),
            _ => self.asks_for_more = true,
        }
    }

    /// `node` is the Node that the requester's name stands for. The API server has checked the signature.
    pub fn judge(&self, spec: &Value, node: Option<&NodeView>, addresses: &Addresses) -> Result<(), Refusal> {
        let is_a_node = elements(&spec["groups"]).any(|group| group == "system:nodes");
        let node = node.filter(|node| is_a_node && requester(spec) == Some(&node.name)).ok_or(Refusal::Requester)?;
        let subject = ["2.5.4.10=system:nodes".into(), format!("2.5.4.3=system:node:{}", node.name)];
        if self.subject.len() != subject.len() || !subject.iter().all(|part| self.subject.contains(part)) {
            return Err(Refusal::Subject);
        }
        if !elements(&spec["usages"]).all(|usage| USAGES.iter().any(|allowed| usage == allowed)) {
            return Err(Refusal::Usages);
        }
        if self.asks_for_more {
            return Err(Refusal::More);
        }
        if let Some(name) = self.names.iter().find(|name| !CERTIFICATE_NAMES.contains(&name.as_str())) {
            return Err(Refusal::Name(name.clone()));
        }
        let is_allowed = |ip: &IpAddr| {
            let is_own = ip.is_loopback() || node.internal_ips.contains(ip);
            addresses.of_any_hub.contains(ip) || (is_own && !addresses.of_api_servers.contains(ip))
        };
        self.ips.iter().find(|ip| !is_allowed(ip)).map_or(Ok(()), |ip| Err(Refusal::Address(*ip)))
    }
}

/// The name of the node that has made a request, if a node's user has.
pub fn requester(spec: &Value) -> Option<&str> {
    spec["username"].as_str()?.strip_prefix("system:node:")
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, DistinguishedName, DnType};
    use serde_json::json;

    use super::*;

    fn spec(common_name: &str, names: &str, change: impl FnOnce(&mut CertificateParams)) -> Value {
        let mut params = CertificateParams::new(Vec::from_iter(names.split(' ').map(String::from))).unwrap();
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::OrganizationName, "system:nodes");
        params.distinguished_name.push(DnType::CommonName, common_name);
        change(&mut params);
        let pem = params.serialize_request(&crate::identity::new_key().unwrap()).unwrap().pem().unwrap();
        json!({"request": BASE64_STANDARD.encode(pem), "username": "system:node:n1", "groups": ["system:nodes"], "usages": USAGES})
    }

    fn verdict(spec: &Value) -> Option<Result<(), Refusal>> {
        let ips = |text: &str| Vec::from_iter(text.split(' ').map(|ip| ip.parse().unwrap()));
        let node = NodeView { internal_ips: ips("192.168.1.1 10.0.0.1"), ..NodeView::member("n1", &[]) };
        let addresses = Addresses { of_any_hub: ips("10.96.0.1 169.254.2.1"), of_api_servers: ips("10.0.0.1") };
        Some(Asked::of_a_hub(spec)?.judge(spec, Some(&node), &addresses))
    }

    #[test]
    fn only_a_hubs_own_names_are_approved() {
        let own = |names| spec("system:node:n1", names, |_| {});
        let with = |field: &str, value: Value| {
            let mut spec = own("kubernetes");
            spec[field] = value;
            spec
        };
        let address = |ip: &str| Err(Refusal::Address(ip.parse().unwrap()));
        let mail = |params: &mut CertificateParams| {
            params.subject_alt_names.push(rcgen::SanType::Rfc822Name("a@b".try_into().unwrap()))
        };
        let unit = |params: &mut CertificateParams| params.distinguished_name.push(DnType::OrganizationalUnitName, "x");
        let text = |spec: Value| BASE64_STANDARD.decode(spec["request"].as_str().unwrap()).unwrap();
        let smuggled = [&b"x"[..], &text(own("kubernetes")), &text(own("bank.example.test"))].concat();
        for (spec, expected) in [
            (with("request", json!(BASE64_STANDARD.encode(smuggled))), Err(Refusal::More)),
            (own("kubernetes kubernetes.default.svc 10.96.0.1 169.254.2.1 127.0.0.1 192.168.1.1"), Ok(())),
            (own("kubernetes *.example.test"), Err(Refusal::Name("*.example.test".into()))),
            (own("kubernetes 192.168.1.2"), address("192.168.1.2")),
            (own("kubernetes 10.0.0.1"), address("10.0.0.1")),
            (own("kubernetes ::ffff:10.0.0.1"), address("10.0.0.1")),
            (spec("system:node:n2", "kubernetes", |_| {}), Err(Refusal::Subject)),
            (spec("system:node:n1", "kubernetes", unit), Err(Refusal::Subject)),
            (spec("system:node:n1", "kubernetes", mail), Err(Refusal::More)),
            (with("username", json!("system:node:n2")), Err(Refusal::Requester)),
            (with("groups", json!(["system:authenticated"])), Err(Refusal::Requester)),
            (with("usages", json!(["server auth", "client auth"])), Err(Refusal::Usages)),
        ] {
            assert_eq!(verdict(&spec), Some(expected));
        }
        assert_eq!(verdict(&own("n1 192.168.1.1")), None, "kubelet's own request is not a hub's");
    }

    #[test]
    fn a_damaged_request_is_approved_only_if_it_asks_for_the_same() {
        let mut spec = spec("system:node:n1", "kubernetes 10.96.0.1", |_| {});
        let whole = pem::parse(BASE64_STANDARD.decode(spec["request"].as_str().unwrap()).unwrap()).unwrap();
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            let mut bytes = whole.contents().to_vec();
            bytes[rng.usize(..whole.contents().len())] = rng.u8(..);
            spec["request"] = json!(BASE64_STANDARD.encode(pem::encode(&Pem::new(whole.tag(), bytes))));
            if verdict(&spec) == Some(Ok(())) {
                let asked = Asked::of_a_hub(&spec).unwrap();
                assert_eq!(asked.names, ["kubernetes"]);
                assert!(asked.ips.iter().all(|ip| ip.is_loopback() || ip.to_string() == "10.96.0.1"));
            }
        }
    }
}
