//! Starts a hub's tasks as a member of its pool.

use std::{io, sync::Arc, time::Duration};

use tokio::sync::watch;
use tracing::warn;

use super::{
    Class, PoolConfig, PoolStatus, Wiring,
    hands::Hands,
    member::{
        Member, advertiser::Advertiser, client::Client, election, finder::Finder, liveness, mirror, peers::Peers,
        service::ServiceDialer, state_follower::StateFollower, upload,
    },
    peer_port::PeerPort,
    protocol::About,
    relay::{TunnelDialer, carrier::Carrier},
};
use crate::{
    listener,
    upstream::{Address, Dialer, LinkConfig, Timing},
};

/// The longest pause between attempts to find a peer with an uplink.
const RELAY_RETRY: Duration = Duration::from_secs(5);

/// `about` is what the hub tells its peers of itself.
pub fn join(
    config: &PoolConfig,
    status: &watch::Sender<PoolStatus>,
    about: watch::Receiver<About>,
    wiring: &Wiring,
) -> Member {
    let Wiring { cloud, cache, offline, kubelet, trust, store, election_tasks, tasks, .. } = wiring;
    let peers = Arc::new(Peers::load(&config.node, trust, store));
    let (asker, carrier, carried) = start_relay(config, &peers, wiring);
    let finder = config.auto.map(|own| Arc::new(Finder::new(config, own, trust, &peers, store, status)));
    let by_service = Arc::new(ServiceDialer {
        cache: Arc::clone(cache),
        trust: trust.clone(),
        namespace: config.namespace.clone(),
        status: status.subscribe(),
        last: Default::default(),
    });
    let (addresses, dialer): (_, Arc<dyn Dialer>) = match &finder {
        Some(finder) => (Vec::from_iter(Address::parse("first-member")), finder.clone()),
        None => (config.coordinators.clone(), by_service.clone()),
    };
    let client = Client::start("the coordinator", addresses, dialer, config, wiring);
    match &finder {
        Some(finder) => tasks.spawn(Arc::clone(finder).run(client.clone(), Arc::clone(cloud))),
        None => tasks.spawn(Arc::clone(&by_service).leave_failing_endpoints(Arc::clone(&client.link))),
    }
    let (uploaded, stopping) = (watch::Sender::default(), election_tasks.stopping());
    election_tasks.spawn_graceful(election::run(
        config.clone(),
        client.clone(),
        Arc::clone(cloud),
        status.clone(),
        stopping.clone(),
    ));
    let advertiser = Advertiser {
        address: config.advertised,
        relay: carried,
        about,
        client: client.clone(),
        cache: Arc::clone(cache),
        peers: Arc::clone(&peers),
        kubelet: Arc::clone(kubelet),
        status: status.subscribe(),
    };
    election_tasks.spawn_graceful(advertiser.run(stopping.clone()));
    election_tasks.spawn(mirror::run(config.node.clone(), client.clone(), Arc::clone(cache), status.subscribe()));
    let corrections = &offline.corrections;
    tasks.spawn(upload::run(client.clone(), Arc::clone(cache), Arc::clone(corrections), uploaded.clone()));
    tasks.spawn(liveness::run(Arc::clone(&peers), Arc::clone(corrections), status.subscribe()));
    let member =
        Member { client, cache: Arc::clone(cache), trust: trust.clone(), peers, finder, by_service, asker, carrier };
    let follower = StateFollower {
        member: member.clone(),
        node: config.node.clone(),
        address: config.advertised.0,
        corrections: Arc::clone(corrections),
        uploaded: uploaded.subscribe(),
        status: status.clone(),
    };
    tasks.spawn(follower.run());
    member
}

/// Also opens the port for peers, and returns what this hub carries for them: nothing, if it cannot listen.
fn start_relay(config: &PoolConfig, peers: &Arc<Peers>, wiring: &Wiring) -> (Arc<TunnelDialer>, Arc<Carrier>, Class) {
    let Wiring { cloud, cloud_config, events, manager, trust, round_trips, tasks, .. } = wiring;
    let asker = Arc::new(TunnelDialer {
        class: config.relay,
        peers: Arc::clone(peers),
        trust: trust.clone(),
        cloud: cloud.watch(),
        last: Default::default(),
    });
    let carrier = Arc::new(Carrier::new(config.relay, cloud, manager, trust, tasks));
    if config.relay != Class::Off {
        let timing = Timing { longest_pause: RELAY_RETRY, healthy_threshold: 1, ..config.timing };
        let through_a_peer = LinkConfig { dialer: asker.clone(), timing, ..cloud_config.clone() };
        cloud.add_relay(&through_a_peer, asker.clone(), round_trips, tasks);
        tasks.spawn(Arc::clone(&asker).seek_better(Arc::clone(cloud)));
        tasks.spawn(Arc::clone(&asker).announce(Arc::clone(cloud), Arc::clone(events)));
    }
    if !config.listens_for_peers() {
        return (asker, carrier, Class::Off);
    }
    let port =
        PeerPort { trust: trust.clone(), carrier: Arc::clone(&carrier), hands: Hands::new(config.site_access, wiring) };
    let listening = trust.server_config().map_err(io::Error::other).and_then(|tls| {
        listener::serve(listener::bind(config.peer_address)?, Some(tls), Arc::new(port), tasks);
        Ok(config.relay)
    });
    let carried =
        listening.inspect_err(|error| warn!(address = %config.peer_address, %error, "cannot listen for peers"));
    (asker, carrier, carried.unwrap_or(Class::Off))
}
