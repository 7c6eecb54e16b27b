//! What the hub tells the cluster about its node, and what it learns from the cluster and from kubelet.

mod autonomy;
mod events;
mod heartbeat;
pub mod kubelet;
mod kubelet_tokens;
mod manager;
pub mod runtime;
mod settings;

pub use autonomy::AutonomyCondition;
pub use events::{EventRecorder, EventType};
pub use heartbeat::{KubeletHeartbeat, NODE_GRACE};
pub use kubelet_tokens::KubeletTokens;
pub use manager::{ManagerSettings, TunnelConfig, TunnelTarget};
pub use settings::LiveSettings;
