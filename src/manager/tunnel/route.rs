//! Where a CONNECT of the API server's leads. No I/O.

use crate::manager::node::NodeView;

/// The way to a target.
#[derive(Debug, PartialEq)]
pub enum Route {
    /// Through the hub of the node of that name.
    Tunnel,
    /// From the manager's own network, to this host.
    Direct(String),
    /// The node is reached by a tunnel, which leads only to this other port.
    OnlyKubelet(u16),
}

/// `node` is the Node whose name is `host`. No address that a node gives itself makes it the target of a stream.
pub fn route(host: &str, port: u16, node: Option<&NodeView>, has_a_tunnel_here: bool) -> Route {
    let Some(node) = node else { return Route::Direct(host.trim_matches(['[', ']']).into()) };
    match has_a_tunnel_here || node.valid_report().is_some_and(|report| report.tunnel) {
        true if port == node.kubelet_port => Route::Tunnel,
        true => Route::OnlyKubelet(node.kubelet_port),
        // Node names are often not in the DNS.
        false => Route::Direct(node.internal_ips.first().map_or(host.into(), ToString::to_string)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::fleet::Report;

    #[test]
    fn only_a_nodes_name_leads_into_its_tunnel() {
        let plain =
            NodeView { internal_ips: vec![[10, 0, 0, 1].into()], kubelet_port: 10250, ..NodeView::member("n1", &[]) };
        let reporting = NodeView { report: Some(Ok(Report { tunnel: true, ..Report::default() })), ..plain.clone() };
        for (host, port, node, is_here, expected) in [
            ("n1", 10250, Some(&reporting), false, Route::Tunnel),
            ("n1", 10250, Some(&plain), true, Route::Tunnel),
            ("n1", 22, Some(&reporting), true, Route::OnlyKubelet(10250)),
            ("n1", 9100, Some(&plain), false, Route::Direct("10.0.0.1".into())),
            ("deleted", 10250, None, true, Route::Direct("deleted".into())),
            ("[fd00::1]", 443, None, false, Route::Direct("fd00::1".into())),
        ] {
            assert_eq!(route(host, port, node, is_here), expected);
        }
    }
}
