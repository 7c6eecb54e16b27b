//! A WAN link in user space: a TCP relay that can be cut, delayed and counted without privilege.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpSocket, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::{mpsc, watch},
    task::JoinSet,
    time::{Instant, sleep_until},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cut {
    /// Open connections are reset, and new ones refused.
    Refused,
    /// Nothing passes. A connection that loses bytes stays silent for good, as behind a NAT that has
    /// forgotten it.
    BlackHole,
}

#[derive(Clone, Copy, Default)]
struct Conditions {
    cut: Option<Cut>,
    /// Nothing arrives, and nothing is lost.
    paused: bool,
    one_way_delay: Duration,
    /// The share of writes that are held up, with all behind them, as for a retransmission.
    loss: f32,
    /// A connection that tries to carry more than this at once falls silent, as with too large an MTU.
    largest_burst: Option<usize>,
    /// Connections from an earlier era are silent.
    era: u64,
}

pub struct Link {
    pub address: SocketAddr,
    target: SocketAddr,
    conditions: watch::Sender<Conditions>,
    bytes: Arc<AtomicU64>,
    relay: JoinSet<()>,
}

impl Link {
    pub fn open(address: SocketAddr, target: SocketAddr) -> Self {
        let mut link = Self {
            address,
            target,
            conditions: watch::Sender::default(),
            bytes: Arc::default(),
            relay: JoinSet::new(),
        };
        link.heal();
        link
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.address)
    }

    pub async fn cut(&mut self, cut: Cut) {
        self.set(Some(cut));
        if cut == Cut::Refused {
            self.relay.shutdown().await;
        }
    }

    pub fn heal(&mut self) {
        self.set(None);
    }

    pub fn set_round_trip(&self, round_trip: Duration) {
        self.conditions.send_modify(|conditions| conditions.one_way_delay = round_trip / 2);
    }

    pub fn set_paused(&self, paused: bool) {
        self.conditions.send_modify(|conditions| conditions.paused = paused);
    }

    pub fn set_loss(&self, loss: f32) {
        self.conditions.send_modify(|conditions| conditions.loss = loss);
    }

    pub fn set_largest_burst(&self, bytes: Option<usize>) {
        self.conditions.send_modify(|conditions| conditions.largest_burst = bytes);
    }

    /// Black-holes the open connections. New ones work.
    pub fn forget_flows(&self) {
        self.conditions.send_modify(|conditions| conditions.era += 1);
    }

    /// TCP payload carried so far, both ways.
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    fn set(&mut self, cut: Option<Cut>) {
        self.conditions.send_modify(|conditions| conditions.cut = cut);
        if cut != Some(Cut::Refused) && self.relay.is_empty() {
            let socket = TcpSocket::new_v4().unwrap();
            socket.set_reuseaddr(true).unwrap();
            socket.bind(self.address).unwrap();
            self.relay.spawn(relay(
                socket.listen(128).unwrap(),
                self.target,
                self.conditions.subscribe(),
                Arc::clone(&self.bytes),
            ));
        }
    }
}

async fn relay(
    listener: TcpListener,
    target: SocketAddr,
    conditions: watch::Receiver<Conditions>,
    bytes: Arc<AtomicU64>,
) {
    let mut connections = JoinSet::new();
    while let Ok((mut near, _)) = listener.accept().await {
        let (conditions, bytes) = (conditions.clone(), Arc::clone(&bytes));
        connections.spawn(async move {
            let Ok(mut far) = TcpStream::connect(target).await else { return };
            for stream in [&near, &far] {
                let _ = (stream.set_nodelay(true), stream.set_zero_linger());
            }
            let ((near_in, near_out), (far_in, far_out)) = (near.split(), far.split());
            tokio::join!(carry(near_in, far_out, &conditions, &bytes), carry(far_in, near_out, &conditions, &bytes));
        });
    }
}

async fn carry(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    conditions: &watch::Receiver<Conditions>,
    bytes: &AtomicU64,
) {
    let (in_flight, mut arriving) = mpsc::channel::<(Instant, Vec<u8>)>(64);
    let depart = async move {
        let (mut buffer, mut lost, own_era) = (vec![0; 32 << 10], false, conditions.borrow().era);
        let mut rng = fastrand::Rng::with_seed(own_era);
        loop {
            let length = from.read(&mut buffer).await.unwrap_or(0);
            let Conditions { cut, one_way_delay, loss, largest_burst, era, .. } = *conditions.borrow();
            lost |= cut.is_some() || era != own_era || largest_burst.is_some_and(|largest| length > largest);
            let one_way_delay = one_way_delay * if rng.f32() < loss { 4 } else { 1 };
            if !lost {
                let _ = in_flight.send((Instant::now() + one_way_delay, buffer[..length].to_vec())).await;
            }
            if length == 0 {
                return;
            }
        }
    };
    let arrive = async {
        while let Some((at, chunk)) = arriving.recv().await {
            if at > Instant::now() {
                sleep_until(at).await;
            }
            let _ = conditions.clone().wait_for(|conditions| !conditions.paused).await;
            bytes.fetch_add(chunk.len() as u64, Relaxed);
            let _ = if chunk.is_empty() { to.shutdown().await } else { to.write_all(&chunk).await };
        }
    };
    tokio::join!(depart, arrive);
}

/// A port that answers nothing, like a dead machine's. Loopback would refuse a connection, but a listener whose queue is
/// full ignores it.
pub struct SilentPort {
    _listener: TcpListener,
    /// Absent if a hub has filled the queue first.
    _filler: Option<std::net::TcpStream>,
}

impl SilentPort {
    pub fn new(address: SocketAddr) -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(address).unwrap();
        let listener = socket.listen(0).unwrap();
        let filler = std::net::TcpStream::connect_timeout(&address, Duration::from_millis(200));
        Self { _listener: listener, _filler: filler.ok() }
    }
}
