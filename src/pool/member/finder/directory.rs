//! The addresses at which each member may be. They are hints: whoever answers at one shows its certificate.

use std::net::IpAddr;

use serde_json::Value;

use crate::{
    api::{Resource, Scope, elements},
    pool::PoolStatus,
    store::{Store, Table, Urgency},
    upstream::{Call, Credential, Link},
};

/// For one member.
const ADDRESS_LIMIT: usize = 4;
const AS_TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";

/// On disk, so that a site which boots offline finds itself. The likeliest address comes first.
pub struct Directory(Table<Vec<IpAddr>>);

impl Directory {
    /// With the addresses in the store.
    pub fn load(store: &Store) -> Self {
        Self(Table::load(store, "address"))
    }

    /// Empty if none is known.
    pub fn of(&self, node: &str) -> Vec<IpAddr> {
        self.0.get(node).map(|ips| ips.to_vec()).unwrap_or_default()
    }

    /// Replaces a member's addresses.
    pub fn set(&self, node: &str, mut ips: Vec<IpAddr>) {
        ips.truncate(ADDRESS_LIMIT);
        let old = self.of(node);
        if old != ips {
            let is_news = ips.iter().any(|ip| !old.contains(ip));
            self.0.put(node, ips, if is_news { Urgency::Soon } else { Urgency::Hour });
        }
    }

    /// The member itself, or the cloud, has given this address.
    pub fn put_first(&self, node: &str, ip: IpAddr) {
        self.set(node, [ip].into_iter().chain(self.of(node).into_iter().filter(|old| *old != ip)).collect());
    }

    /// Another member has given these.
    pub fn add_hearsay(&self, node: &str, ips: &[IpAddr]) {
        let known = self.of(node);
        self.set(node, known.iter().chain(ips.iter().filter(|ip| !known.contains(ip))).copied().collect());
    }

    /// Forgets the nodes that have left the pool.
    pub fn keep_only(&self, members: &[String]) {
        self.0.retain(|node, _| members.iter().any(|member| member == node));
    }

    /// Takes each member's InternalIP. A Table has that in a small part of the Nodes' bytes.
    pub async fn read_nodes(&self, cloud: &Link, status: &PoolStatus) -> Option<()> {
        let selector = format!("{}={}", status.membership.source()?, status.name.as_ref()?);
        let uri = Scope::new(Resource::nodes(), "", &selector, "")
            .ok()?
            .uri(&[("resourceVersion", "0"), ("includeObject", "None")]);
        let table =
            cloud.call(&Credential::Node, Call { accept: AS_TABLE, ..Call::get(&uri) }).await.ok()?.json().ok()?;
        addresses_in(&table).for_each(|(node, ip)| self.put_first(node, ip));
        Some(())
    }
}

fn addresses_in(table: &Value) -> impl Iterator<Item = (&str, IpAddr)> {
    let column = elements(&table["columnDefinitions"]).position(|column| column["name"] == "Internal-IP");
    elements(&table["rows"])
        .filter_map(move |row| Some((row["cells"][0].as_str()?, row["cells"][column?].as_str()?.parse().ok()?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hearsay_never_pushes_out_what_a_member_has_said_itself() {
        let directory = Directory::load(&Store::forgetful());
        let ips = [1, 2, 3, 4, 5, 6].map(|host| IpAddr::from([10, 0, 0, host]));
        directory.put_first("n2", ips[0]);
        directory.add_hearsay("n2", &ips);
        assert_eq!(directory.of("n2"), ips[..4]);
        directory.put_first("n2", ips[5]);
        assert_eq!(directory.of("n2"), [ips[5], ips[0], ips[1], ips[2]]);
    }
}
