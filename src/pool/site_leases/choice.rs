//! Which coordinator is the authority for site Leases, and the set-ups that could give two. No I/O.

use serde::{Deserialize, Serialize};

use crate::{
    api::LeasePattern,
    pool::{
        PoolStatus,
        protocol::{AUTHORITY_LABEL, TermReport},
    },
    upstream::Error,
};

/// How the hub's flags have it find a coordinator.
#[derive(Clone, Copy)]
pub enum Setup {
    Lone,
    /// It runs a coordinator, and uses none.
    ServesOnly,
    Fixed,
    Auto {
        shares_etcd: bool,
    },
}

/// Where the site Leases are.
#[derive(Debug, PartialEq)]
pub enum Choice {
    /// In this hub, which has no coordinator.
    Own,
    /// In the coordinator that the hub uses.
    Coordinator,
    /// In this member's, whichever the hub uses otherwise.
    Member(String),
}

/// Why no site Lease is served. Each message can follow "this is a site Lease, and".
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("this hub has not joined the authority's term yet")]
    Starting,
    #[error("the authority does not answer: {0}")]
    Unanswered(String),
    #[error("the pool's members are not known: is configs/rbac.yaml applied?")]
    MembersUnknown,
    #[error(
        "this hub uses no coordinator, so each member of the pool would be an authority. Give the hubs --pool=auto"
    )]
    NoCoordinator,
    #[error("no member is their authority: kubectl label node NODE {AUTHORITY_LABEL}=authority")]
    NoLabel,
    #[error("only one member may have the label {AUTHORITY_LABEL}, not {0:?}")]
    SeveralLabels(Vec<String>),
    #[error("several machines have the name of {0}, and each would be an authority")]
    Cloned(String),
    #[error("{0} does not count this node as a member, so the pool may have another authority by now")]
    TurnedAway(String),
    #[error("each of this hub's coordinators would be an authority, since that of {0} uses no etcd")]
    NotShared(String),
    #[error("the coordinators of {0} and {1} do not share one etcd. If {0} is gone for good, take it out of the pool")]
    OtherEtcd(String, String),
    #[error("{0} answers in the place of the authority")]
    OtherMember(String),
    #[error("the coordinator is of a release without site Leases")]
    EarlierCoordinator,
    #[error("the hub of {0} would send it to the cloud. Give every member the same site Leases")]
    PeerDiffers(String),
    #[error(
        "the authority waits for {0:?}, which may still use another. Start their hubs, or take them out of the pool"
    )]
    NotGranted(Vec<String>),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Unanswered(error.to_string())
    }
}

/// The term in etcd that this hub last joined, and whose coordinator showed it.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Pinned {
    pub term: String,
    pub node: String,
    /// With others in the flags, it no longer counts.
    pub coordinators: Vec<String>,
}

/// `node` is this hub's.
pub fn choose(setup: Setup, node: &str, status: &PoolStatus) -> Result<Choice, Refusal> {
    let members = status.known_members().ok_or(Refusal::MembersUnknown)?;
    match (setup, &status.authorities[..]) {
        (Setup::Lone, _) if members.len() <= 1 => Ok(Choice::Own),
        (Setup::Lone | Setup::ServesOnly, _) => Err(Refusal::NoCoordinator),
        (Setup::Fixed | Setup::Auto { shares_etcd: true }, _) => Ok(Choice::Coordinator),
        _ if !status.membership.is_known() => Ok(Choice::Member(node.into())),
        (_, []) => Err(Refusal::NoLabel),
        (_, [one]) if status.clones.contains_key(one) => Err(Refusal::Cloned(one.clone())),
        _ if let Some(member) = &status.turned_away_by => Err(Refusal::TurnedAway(member.clone())),
        (_, [one]) => Ok(Choice::Member(one.clone())),
        (_, several) => Err(Refusal::SeveralLabels(several.to_vec())),
    }
}

/// Whether the hub may join this term. `has_several` says that it could have been led to another coordinator.
pub fn check_term(
    choice: &Choice,
    has_several: bool,
    term: &TermReport,
    pinned: Option<&Pinned>,
    members: &[String],
) -> Result<(), Refusal> {
    match (choice, pinned) {
        (Choice::Member(node), _) if *node != term.node => Err(Refusal::OtherMember(term.node.clone())),
        (Choice::Own | Choice::Member(_), _) => Ok(()),
        _ if has_several && !term.is_shared => Err(Refusal::NotShared(term.node.clone())),
        // A new term is believed only from the coordinator that showed the old one.
        (_, Some(old))
            if term.is_shared && old.term != term.id && old.node != term.node && members.contains(&old.node) =>
        {
            Err(Refusal::OtherEtcd(old.node.clone(), term.node.clone()))
        }
        _ => Ok(()),
    }
}

/// Whether the authority serves.
pub fn check_granted(term: &TermReport) -> Result<(), Refusal> {
    term.waiting_for.clone().map_or(Ok(()), |members| Err(Refusal::NotGranted(members)))
}

/// Whether each peer has a pattern that `covers` the Lease.
pub fn check_peers(
    peers: &[(String, Vec<LeasePattern>)],
    covers: impl Fn(&LeasePattern) -> bool,
) -> Result<(), Refusal> {
    let other = peers.iter().find(|(_, patterns)| !patterns.iter().any(&covers));
    other.map_or(Ok(()), |(node, _)| Err(Refusal::PeerDiffers(node.clone())))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{Choice::*, Refusal::*, *};
    use crate::spelling::assert_spelled;

    fn names(text: &str) -> Vec<String> {
        text.split_whitespace().map(String::from).collect()
    }

    #[test]
    fn it_is_stored_as_released() {
        assert_spelled::<Pinned>(json!({"term": "t", "node": "n1", "coordinators": ["https://a:1"]}));
    }

    #[test]
    fn there_is_one_authority_or_a_reason() {
        let auto = Setup::Auto { shares_etcd: false };
        for (setup, pool, members, authorities, expected) in [
            (Setup::Lone, Some(""), "", "", Ok(Own)),
            (Setup::Lone, Some("a"), "n1", "", Ok(Own)),
            (Setup::Lone, Some("a"), "n1 n2", "", Err(NoCoordinator)),
            (Setup::Lone, Some("a"), "", "", Err(MembersUnknown)),
            (Setup::Fixed, Some("a"), "n1 n2", "n2", Ok(Coordinator)),
            (auto, None, "", "", Err(MembersUnknown)),
            (auto, Some(""), "", "", Ok(Member("n1".into()))),
            (auto, Some("a"), "n1 n2", "", Err(NoLabel)),
            (auto, Some("a"), "n1 n2", "n2", Ok(Member("n2".into()))),
            (auto, Some("a"), "n1 n2", "n1 n2", Err(SeveralLabels(names("n1 n2")))),
            (Setup::Auto { shares_etcd: true }, Some("a"), "n1 n2", "", Ok(Coordinator)),
        ] {
            let source = (!members.is_empty()).then_some("label");
            let status = PoolStatus {
                name: pool.map(String::from),
                members: names(members),
                authorities: names(authorities),
                membership: serde_json::from_value(json!({"source": source, "state": "current"})).unwrap(),
                ..PoolStatus::default()
            };
            assert_eq!(choose(setup, "n1", &status), expected, "{pool:?} {members} {authorities}");
        }
    }

    #[test]
    fn an_authority_that_may_be_one_of_two_is_refused() {
        let membership = serde_json::from_value(json!({"source": "label", "state": "remembered"})).unwrap();
        let status = PoolStatus { authorities: names("n1"), membership, ..PoolStatus::default() };
        let choice = |status| choose(Setup::Auto { shares_etcd: false }, "n1", &status);
        assert_eq!(
            choice(PoolStatus { clones: [("n2".into(), Vec::new())].into(), ..status.clone() }),
            Ok(Member("n1".into()))
        );
        assert_eq!(
            choice(PoolStatus { clones: [("n1".into(), Vec::new())].into(), ..status.clone() }),
            Err(Cloned("n1".into()))
        );
        assert_eq!(choice(PoolStatus { turned_away_by: Some("n2".into()), ..status }), Err(TurnedAway("n2".into())));
    }

    #[test]
    fn several_coordinators_must_show_one_term() {
        let pinned = Pinned { term: "old".into(), node: "n1".into(), coordinators: Vec::new() };
        for (id, node, is_shared, members, expected) in [
            ("old", "n2", true, "n1 n2", Ok(())),
            ("new", "n1", true, "n1 n2", Ok(())),
            ("new", "n2", true, "n1 n2", Err(OtherEtcd("n1".into(), "n2".into()))),
            ("new", "n2", true, "n2", Ok(())),
            ("old", "n1", false, "n1 n2", Err(NotShared("n1".into()))),
        ] {
            let term = TermReport { id: id.into(), node: node.into(), is_shared, waiting_for: None };
            assert_eq!(check_term(&Coordinator, true, &term, Some(&pinned), &names(members)), expected);
        }
    }
}
