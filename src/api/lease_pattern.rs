//! `NAMESPACE/PATTERN`, which names the Leases that live on site.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{Malformed, is_subdomain};

/// One namespace, and names in which `*` stands for any text.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct LeasePattern {
    namespace: String,
    name: String,
}

impl LeasePattern {
    /// Whether it names this Lease. An empty name stands for every Lease of the namespace.
    pub fn covers(&self, namespace: &str, name: &str) -> bool {
        self.is_in(namespace) && (self.name == "*" || (!name.is_empty() && fits(&self.name, name)))
    }

    /// Whether it names any Lease of this namespace.
    pub fn is_in(&self, namespace: &str) -> bool {
        self.namespace == namespace
    }
}

fn fits(pattern: &str, name: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = name.strip_prefix(first).and_then(|name| name.strip_suffix(last));
    inner.and_then(|inner| middle.split('*').try_fold(inner, |left, part| Some(left.split_once(part)?.1))).is_some()
}

impl FromStr for LeasePattern {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        let is_valid =
            |(namespace, name): &(&str, &str)| is_subdomain(namespace) && is_subdomain(&name.replace('*', "a"));
        match text.trim().split_once('/').filter(is_valid) {
            None => Err(Malformed::new("expected NAMESPACE/PATTERN, where only the pattern may have a *")),
            Some(("kube-node-lease", _)) => Err(Malformed::new("the nodes' heartbeats must reach the cloud")),
            Some(("poolhub-peers" | "poolhub-site", _)) => Err(Malformed::new("that namespace is the pool's own")),
            Some((namespace, name)) => Ok(Self { namespace: namespace.into(), name: name.into() }),
        }
    }
}

impl TryFrom<String> for LeasePattern {
    type Error = Malformed;

    fn try_from(text: String) -> Result<Self, Malformed> {
        text.parse()
    }
}

impl From<LeasePattern> for String {
    fn from(pattern: LeasePattern) -> Self {
        pattern.to_string()
    }
}

impl fmt::Display for LeasePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fits_by_definition(pattern: &[u8], name: &[u8]) -> bool {
        match pattern.split_first() {
            None => name.is_empty(),
            Some((b'*', rest)) => (0..=name.len()).any(|skipped| fits_by_definition(rest, &name[skipped..])),
            Some((first, rest)) => name.first() == Some(first) && fits_by_definition(rest, &name[1..]),
        }
    }

    #[test]
    fn a_star_stands_for_any_text() {
        for mut rng in (0..20_000).map(fastrand::Rng::with_seed) {
            let mut word = |letters: &str| {
                String::from_iter(
                    (0..rng.usize(1..7)).map(|_| rng.choice(letters.as_bytes()).map_or('a', |&c| c.into())),
                )
            };
            let (pattern, name) = (word("ab*"), word("ab"));
            let parsed: LeasePattern = format!("x/{pattern}").parse().unwrap();
            let expected = fits_by_definition(pattern.as_bytes(), name.as_bytes());
            assert_eq!((parsed.covers("x", &name), parsed.covers("y", &name)), (expected, false), "{pattern} {name}");
        }
    }

    #[test]
    fn what_cannot_be_a_site_lease_is_refused() {
        for text in ["", "a", "a/", "/a", "*/a", "a/b/c", "a/B", "a/b c", "kube-node-lease/*", "poolhub-peers/n1"] {
            assert!(text.parse::<LeasePattern>().is_err(), "{text}");
        }
    }
}
