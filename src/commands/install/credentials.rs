//! The hub's way into the cloud, and the directory for its keys.

use super::{Action, Checks, Component, Direction, Survey, files::check_writable};
use crate::{enrol::Layout, pods, pool, store::StoreConfig};

/// The component for the credential.
pub struct Credentials;

impl Component for Credentials {
    fn name(&self) -> &'static str {
        "credentials"
    }

    fn check(&self, node: &Survey, checks: &mut Checks) {
        let Some(config) = node.config.as_ref().filter(|_| node.direction == Direction::Install) else { return };
        check_writable(&config.root, checks);
        let holds_any =
            |store: &StoreConfig| crate::store::inspect(store, false).is_ok_and(|found| !found.documents.is_empty());
        if let (Some(old), Some(new)) =
            (node.earlier.as_ref().ok().and_then(|earlier| earlier.store.as_ref()), &config.store)
            && old.directory == new.directory
            && holds_any(old)
            && !holds_any(new)
        {
            checks.problems.push("the cache was written with another key, and would be lost; copy that key, or give another --disk-cache-path".into());
        }
        match &node.hub_access {
            Some(access) => checks.problems.extend(access.as_ref().err().map(ToString::to_string)),
            None => checks.notes.push("the hub will enrol, so its credential is tried only once it runs".into()),
        }
    }

    fn reconcile(&self, node: &Survey, _: &[&Action]) -> Vec<Action> {
        node.config.iter().filter_map(|config| Action::make_directory(&config.root)).collect()
    }

    /// Certificates from the cluster stay: YurtHub can use them.
    fn remove(&self, node: &Survey) -> Vec<Action> {
        let Some(own) = node.purged() else { return Vec::new() };
        let pki = Layout(own.root.clone()).pki();
        let in_pki = pods::LOCAL_FILES.into_iter().chain([pool::AUTHORITY_FILE]).map(|file| pki.join(file));
        let keys = own.key.iter().flat_map(|key| [key.clone(), key.with_extension("key.copy")]);
        let mut actions = vec![Action::RequireUnused(own.store.clone())];
        actions.extend(in_pki.chain(keys).map(Action::Purge));
        actions.extend([pki, own.root.clone()].map(Action::RemoveIfEmpty));
        actions
    }
}
