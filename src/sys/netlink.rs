//! The little of netlink(7) that the hub needs: single requests, and notice of changes to the network.

use std::{io, net::IpAddr};

use rustix::{
    io::Errno,
    net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, netlink::SocketAddrNetlink},
};
use tokio::{net::UdpSocket, sync::watch};
use tracing::warn;

use super::tasks::Tasks;

/// `RTMGRP_LINK`, and `RTMGRP_IPV4_` and `RTMGRP_IPV6_` `IFADDR` and `ROUTE`.
const GROUPS: u32 = 0x1 | 0x10 | 0x40 | 0x100 | 0x400;

/// Marked after each change to the node's links, addresses or routes.
pub fn changes(tasks: &Tasks) -> watch::Receiver<()> {
    let (changed, changes) = watch::channel(());
    match subscribe() {
        Err(error) => warn!(%error, "cannot watch the node's routes; checking by timer only"),
        Ok(socket) => tasks.spawn(async move {
            loop {
                match socket.recv(&mut [0; 64]).await {
                    // An overflow means that there were many changes.
                    Err(error) if error.raw_os_error() != Some(Errno::NOBUFS.raw_os_error()) => return,
                    _ => changed.send_replace(()),
                }
            }
        }),
    }
    changes
}

/// A netlink socket, in the type that tokio has for reading datagrams.
fn subscribe() -> io::Result<UdpSocket> {
    let socket =
        net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC, None)?;
    net::bind(&socket, &SocketAddrNetlink::new(0, GROUPS))?;
    UdpSocket::from_std(socket.into())
}

/// Sends one request, and returns its first reply without the header. `None` is the routing family.
pub fn ask(family: Option<Protocol>, kind: u16, flags: u16, payload: &[u8]) -> Result<Vec<u8>, Errno> {
    const HEADER: usize = 16;
    const NLMSG_ERROR: u16 = 2;
    const NLM_F_REQUEST: u16 = 1;
    let length = ((HEADER + payload.len()) as u32).to_ne_bytes();
    let request = [&length[..], &kind.to_ne_bytes(), &(flags | NLM_F_REQUEST).to_ne_bytes(), &[0; 8], payload];
    let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, family)?;
    net::send(&socket, &request.concat(), SendFlags::empty())?;
    // The kernel has answered by now. Only the start of a reply is ever needed.
    let mut reply = [0; 128];
    let (length, _) = net::recv(&socket, &mut reply, RecvFlags::DONTWAIT)?;
    let body = reply.get(HEADER..length).ok_or(Errno::BADMSG)?;
    match word(body, 0).map(u32::cast_signed) {
        Some(code @ -4095..0) if reply[4..6] == NLMSG_ERROR.to_ne_bytes() => Err(Errno::from_raw_os_error(-code)),
        _ => Ok(body.into()),
    }
}

/// The 32 bits at an offset of a reply.
pub fn word(reply: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*reply.get(at..)?.first_chunk()?))
}

/// One attribute of a request, with its padding.
pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let padding = &[0; 3][..value.len().next_multiple_of(4) - value.len()];
    [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value, padding].concat()
}

/// An address as netlink takes it.
pub fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

/// The IPv4 address from which this node uses its default route. Nothing is sent.
pub fn default_route_address() -> Option<IpAddr> {
    // Connecting a UDP socket only looks up the route. The address is one reserved for documentation.
    let socket = std::net::UdpSocket::bind("0.0.0.0:0").ok()?;
    socket.connect("192.0.2.1:9").and_then(|()| socket.local_addr()).ok().map(|address| address.ip())
}
