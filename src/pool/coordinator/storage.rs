//! A coordinator's state, with the back end that changes it.

use std::sync::Arc;

use super::{backend::Backend, embedded::Embedded, etcd::Etcd, state::State};
use crate::{api::Object, pool::PoolConfig, store::Store, sys::tasks::Tasks};

/// A handle on both.
#[derive(Clone)]
pub struct Storage {
    pub state: Arc<State>,
    pub backend: Arc<dyn Backend>,
    /// Whether other coordinators have the same, in etcd.
    pub is_shared: bool,
}

impl Storage {
    /// In the configured etcd, and otherwise in `store`.
    pub fn open(config: &PoolConfig, store: &Store, tasks: &Tasks) -> Self {
        let state = Arc::new(State::new(Object::key_of(&config.lease.namespace, &config.lease.name)));
        let backend: Arc<dyn Backend> = match config.etcd.clone() {
            Some(etcd) => Etcd::start(etcd, &state, tasks),
            None => Arc::new(Embedded::load(&state, store)),
        };
        Self { state, backend, is_shared: config.etcd.is_some() }
    }
}
