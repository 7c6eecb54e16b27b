//! How many connections the process takes, so that the node's own always find a descriptor.

use std::{collections::BTreeMap, net::IpAddr};

use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// On all ports together; but at most half of the process's descriptors.
const SHARED: usize = 8192;
/// From one address other than loopback.
const PER_ADDRESS: usize = 2560;
/// Beyond the shared ones, on loopback; but at most a quarter of the descriptors.
const RESERVED: usize = 2048;

struct Taken {
    shared: usize,
    reserved: usize,
    by_address: BTreeMap<IpAddr, usize>,
}

static TAKEN: Mutex<Taken> = Mutex::new(Taken { shared: 0, reserved: 0, by_address: BTreeMap::new() });

/// One connection's share of the limits. Dropping it gives that back.
pub struct ConnectionPermit {
    address: IpAddr,
    /// It is only for the node's own callers.
    pub is_reserved: bool,
}

impl ConnectionPermit {
    /// `None` if there is no room for a connection from this address.
    pub fn take(address: IpAddr) -> Option<Self> {
        let descriptors =
            getrlimit(Resource::Nofile).current.and_then(|limit| usize::try_from(limit).ok()).unwrap_or(usize::MAX);
        let (mut taken, is_local) = (TAKEN.lock(), address.to_canonical().is_loopback());
        let is_reserved = taken.shared >= SHARED.min(descriptors / 2);
        let has_room = match is_reserved {
            true => is_local && taken.reserved < RESERVED.min(descriptors / 4),
            false => is_local || taken.by_address.get(&address).is_none_or(|&count| count < PER_ADDRESS),
        };
        has_room.then(|| {
            *if is_reserved { &mut taken.reserved } else { &mut taken.shared } += 1;
            *taken.by_address.entry(address).or_default() += 1;
            Self { address, is_reserved }
        })
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        let mut taken = TAKEN.lock();
        *if self.is_reserved { &mut taken.reserved } else { &mut taken.shared } -= 1;
        if *taken.by_address.entry(self.address).and_modify(|count| *count -= 1).or_default() == 0 {
            taken.by_address.remove(&self.address);
        }
    }
}

/// On all ports together.
pub fn open_connections() -> usize {
    let taken = TAKEN.lock();
    taken.shared + taken.reserved
}

/// Takes as many descriptors as the process may have. If that fails, it takes fewer connections.
pub fn raise_descriptor_limit() {
    let descriptors = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: descriptors.maximum, ..descriptors });
}
