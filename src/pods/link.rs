//! The network link that carries the pod-facing address.

use std::{io, net::IpAddr};

use rustix::{io::Errno, net::AddressFamily};

use crate::sys::netlink::{self, attribute, octets};

const RTM_NEWLINK: u16 = 16;
const RTM_DELLINK: u16 = 17;
const RTM_GETLINK: u16 = 18;
const RTM_NEWADDR: u16 = 20;
const NLM_F_ACK: u16 = 0x4;
/// `NLM_F_CREATE`, `NLM_F_EXCL` and `NLM_F_ACK`.
const CREATE: u16 = 0x400 | 0x200 | NLM_F_ACK;
const IFF_UP: u32 = 1;
const IFLA_IFNAME: u16 = 3;
const IFLA_LINKINFO: u16 = 18;
const IFLA_INFO_KIND: u16 = 1;
const IFA_ADDRESS: u16 = 1;
const IFA_LOCAL: u16 = 2;
/// An IPv6 address is usable at once, even on a bridge without a carrier.
const IFA_F_NODAD: u8 = 0x02;

/// Makes whatever is missing of the link and its address. Blocks while the kernel's routing lock is held.
pub fn ensure(name: &str, ip: IpAddr) -> io::Result<()> {
    let named = named(name);
    let (index, flags) = match find(&named) {
        Err(Errno::NODEV) => create(&named).and_then(|()| find(&named)),
        found => found,
    }?;
    if flags & IFF_UP == 0 {
        netlink::ask(None, RTM_NEWLINK, NLM_F_ACK, &link_message(index, IFF_UP))?;
    }
    // A hub without the privilege can use a link that was made for it.
    if std::net::UdpSocket::bind((ip, 0)).and_then(|socket| socket.connect((ip, 9))).is_ok() {
        return Ok(());
    }
    let (family, prefix) = if ip.is_ipv4() { (AddressFamily::INET, 32) } else { (AddressFamily::INET6, 128) };
    let ifaddrmsg = [[family.as_raw() as u8, prefix, IFA_F_NODAD, 0], index.to_ne_bytes()].concat();
    let request = [ifaddrmsg, attribute(IFA_LOCAL, &octets(ip)), attribute(IFA_ADDRESS, &octets(ip))].concat();
    match netlink::ask(None, RTM_NEWADDR, CREATE, &request) {
        Ok(_) | Err(Errno::EXIST) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// A link that is not there is no error.
pub fn remove(name: &str) -> io::Result<()> {
    match netlink::ask(None, RTM_DELLINK, NLM_F_ACK, &[link_message(0, 0), named(name)].concat()) {
        Ok(_) | Err(Errno::NODEV) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

fn named(name: &str) -> Vec<u8> {
    attribute(IFLA_IFNAME, &[name.as_bytes(), &[0]].concat())
}

/// An `ifinfomsg` that sets these flags.
fn link_message(index: u32, flags: u32) -> Vec<u8> {
    [0, index, flags, flags].map(u32::to_ne_bytes).concat()
}

/// The link's index and flags.
fn find(named: &[u8]) -> Result<(u32, u32), Errno> {
    let reply = netlink::ask(None, RTM_GETLINK, 0, &[&link_message(0, 0), named].concat())?;
    netlink::word(&reply, 4).zip(netlink::word(&reply, 8)).ok_or(Errno::BADMSG)
}

/// A dummy link, or an empty bridge where the kernel has no such type.
fn create(named: &[u8]) -> Result<(), Errno> {
    let of_kind = |kind: &[u8]| {
        let info = attribute(IFLA_LINKINFO, &attribute(IFLA_INFO_KIND, kind));
        netlink::ask(None, RTM_NEWLINK, CREATE, &[&link_message(0, IFF_UP), named, &info].concat()).map(drop)
    };
    match of_kind(b"dummy") {
        Err(Errno::OPNOTSUPP) => of_kind(b"bridge"),
        outcome => outcome,
    }
}
