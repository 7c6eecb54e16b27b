//! What `scripts/bench` runs. It measures and prints; it asserts no figure.

mod deltas;
mod fleet;
mod idle;
mod members;
mod node;
mod order;
mod pool;
mod report;
mod stampede;
mod stress;
mod tunnel;
mod usage;
mod wan;
mod workload;

use std::path::PathBuf;

/// A setting from `POOLHUB_BENCH_<name>`.
fn setting<T: std::str::FromStr>(name: &str, default: T) -> T {
    let given = std::env::var(format!("POOLHUB_BENCH_{name}")).ok();
    given.map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("POOLHUB_BENCH_{name} is malformed")))
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let mut arguments = std::env::args().skip(1);
    let which = arguments.next().unwrap_or_default();
    let yurthub = arguments.next().map(PathBuf::from);
    let earlier = std::env::var_os("POOLHUB_LAB_EARLIER").map(PathBuf::from);
    match &*which {
        "node" => workload::run(yurthub, earlier).await,
        "wan" => wan::run(yurthub, earlier).await,
        "stampede" => stampede::run(earlier).await,
        "idle" => idle::run(yurthub, earlier).await,
        "members" => members::run(earlier).await,
        "fleet" => fleet::run().await,
        "deltas" => deltas::run().await,
        "tunnel" => tunnel::run().await,
        "order" => order::run().await,
        "pool" => pool::run().await,
        "overload" => stress::overload().await,
        "soak" => stress::soak().await,
        _ => panic!("run scripts/bench"),
    }
}
