//! A WAN link that carries packets: a tun device with a rate, a round trip and a drop-tail queue.
//! The kernel's TCP runs at both ends. It needs root, and a network namespace of the test's own.
//!
//! Both ends are in that namespace. So each sends to a made-up address that is routed into the
//! device, and the link writes the real one in.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex, mpsc},
    thread,
    time::{Duration, Instant},
};

use tappers::{Interface, Tun};

use super::{Lab, hub::Hub, process};

pub const SERVER: Ipv4Addr = Ipv4Addr::new(10, 88, 0, 1);

/// The same each way.
#[derive(Clone, Copy)]
pub struct Shape {
    pub bytes_per_second: u64,
    pub round_trip: Duration,
    pub queue_bytes: u64,
}

/// 64 kbit/s, behind a queue that takes 32 s to drain.
pub const THIN: Shape = Shape { bytes_per_second: 8_000, round_trip: Duration::from_millis(600), queue_bytes: 256_000 };
/// 20 Mbit/s.
pub const FAST: Shape = Shape { bytes_per_second: 2_500_000, round_trip: Duration::from_millis(50), ..THIN };

/// The bytes that a link had delivered at some time, headers included.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub at: Instant,
    pub up: u64,
    pub down: u64,
}

impl Reading {
    /// In the busier direction.
    pub fn bytes_since(&self, earlier: &Self) -> u64 {
        self.up.saturating_sub(earlier.up).max(self.down.saturating_sub(earlier.down))
    }
}

struct State {
    shape: Shape,
    /// Up, then down.
    delivered: [u64; 2],
}

/// It lasts as long as the test's process.
#[derive(Clone)]
pub struct TunLink {
    /// The API server, as a hub reaches it over this link.
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
}

/// A lab whose API server these links can reach.
pub async fn lab() -> Lab {
    ip(&format!("address add {SERVER}/32 dev lo")).await;
    let lab = Lab::stock(Some(SERVER.into())).await;
    lab.apply_rbac().await;
    lab
}

async fn ip(arguments: &str) {
    let mut ip = process::command("ip");
    ip.args(arguments.split(' '));
    process::output(ip).await.unwrap();
}

impl TunLink {
    /// `index` is from 1 to 100, and differs for each link.
    pub async fn open(index: u8, shape: Shape) -> Self {
        let (name, node) = (format!("wan{index}"), Ipv4Addr::new(10, 88, index, 1));
        // A packet's two addresses add up to the same before and after, so its checksums stay right.
        let (far_server, far_node) = (Ipv4Addr::new(10, 88, 0, 100 + index), Ipv4Addr::new(10, 88, index, 100 + index));
        let device = Arc::new(Tun::new_named(Interface::new(&name).unwrap()).unwrap());
        ip(&format!("address add {node}/32 dev {name}")).await;
        ip(&format!("link set {name} txqueuelen 4096 up")).await;
        // CUBIC is Linux's usual choice, and fills any queue.
        ip(&format!("route add {far_server} dev {name} src {node} congctl cubic")).await;
        ip(&format!("route add {far_node} dev {name} src {SERVER} congctl cubic")).await;

        let state = Arc::new(Mutex::new(State { shape, delivered: [0; 2] }));
        let mut lanes =
            [Lane::new(0, [far_node, SERVER], &device, &state), Lane::new(1, [far_server, node], &device, &state)];
        let shared = Arc::clone(&state);
        thread::spawn(move || {
            let mut buffer = [0; 2048];
            while let Ok(length) = device.recv(&mut buffer) {
                let is_for = |address: Ipv4Addr| buffer[0] >> 4 == 4 && buffer[16..20] == address.octets();
                if let Some(direction) = [far_server, far_node].into_iter().position(is_for) {
                    let shape = shared.lock().unwrap().shape;
                    lanes[direction].enqueue(buffer[..length].to_vec(), shape);
                }
            }
        });
        Self { address: (far_server, 6443).into(), state }
    }

    /// Makes a hub that has not started use this link.
    pub fn attach(&self, lab: &Lab, hub: &mut Hub) {
        let path = lab.path(&format!("{}.conf", hub.name));
        let mut config: serde_json::Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        let cluster = &mut config["clusters"][0]["cluster"];
        cluster["server"] = format!("https://{}", self.address).into();
        cluster["tls-server-name"] = SERVER.to_string().into();
        std::fs::write(path, config.to_string()).unwrap();
    }

    /// Packets in the queue keep their times.
    pub fn reshape(&self, shape: Shape) {
        self.state.lock().unwrap().shape = shape;
    }

    pub fn read(&self) -> Reading {
        let [up, down] = self.state.lock().unwrap().delivered;
        Reading { at: Instant::now(), up, down }
    }
}

/// One direction.
struct Lane {
    /// The source and destination that its packets arrive with.
    addresses: [Ipv4Addr; 2],
    /// When the queue will be empty.
    free_at: Instant,
    in_flight: mpsc::Sender<(Instant, Vec<u8>)>,
}

impl Lane {
    fn new(direction: usize, addresses: [Ipv4Addr; 2], device: &Arc<Tun>, state: &Arc<Mutex<State>>) -> Self {
        let (in_flight, arriving) = mpsc::channel::<(Instant, Vec<u8>)>();
        let (device, state) = (Arc::clone(device), Arc::clone(state));
        thread::spawn(move || {
            for (at, packet) in arriving {
                thread::sleep(at.saturating_duration_since(Instant::now()));
                state.lock().unwrap().delivered[direction] += packet.len() as u64;
                let _ = device.send(&packet);
            }
        });
        Self { addresses, free_at: Instant::now(), in_flight }
    }

    fn enqueue(&mut self, mut packet: Vec<u8>, shape: Shape) {
        let time_for = |bytes: u64| Duration::from_secs_f64(bytes as f64 / shape.bytes_per_second as f64);
        let now = Instant::now();
        let sent_at = self.free_at.max(now) + time_for(packet.len() as u64);
        if sent_at > now + time_for(shape.queue_bytes) {
            return;
        }
        self.free_at = sent_at;
        packet[12..20].copy_from_slice(self.addresses.map(|address| address.octets()).as_flattened());
        let _ = self.in_flight.send((sent_at + shape.round_trip / 2, packet));
    }
}
