//! Which user owns the other end of a loopback connection.

use std::{
    fs::File,
    io::{self, BufRead, BufReader},
    net::{IpAddr, SocketAddr},
};

use rustix::net::{AddressFamily, netlink};

use crate::sys::netlink::{ask, octets, word};

/// The uid, and the socket's inode. `None` if no process holds that socket any more: the kernel reports an orphan as root's.
pub fn socket_owner(client: SocketAddr, server: SocketAddr) -> Option<(u32, u64)> {
    let canonical = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
    let (client, server) = (canonical(client), canonical(server));
    let found = ask_kernel(client, server).or_else(|_| search_proc(client, server)).ok()?;
    (found.inode != 0 && found.state != LISTENING).then_some((found.uid, found.inode))
}

const LISTENING: u8 = 10;

#[derive(Debug, PartialEq)]
struct Found {
    uid: u32,
    inode: u64,
    state: u8,
}

/// One exact lookup with sock_diag(7).
fn ask_kernel(client: SocketAddr, server: SocketAddr) -> io::Result<Found> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;

    const IPPROTO_TCP: u8 = 6;
    let padded = |address: SocketAddr| [octets(address.ip()), vec![0; 12]].concat()[..16].to_vec();
    let family = if client.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let (any_state, no_cookie) = ([0xff; 4], [0xff; 8]);
    let request = [
        // inet_diag_req_v2
        &[family.as_raw() as u8, IPPROTO_TCP, 0, 0][..],
        &any_state,
        &client.port().to_be_bytes(),
        &server.port().to_be_bytes(),
        &padded(client),
        &padded(server),
        &[0; 4],
        &no_cookie,
    ];
    let reply = ask(Some(netlink::SOCK_DIAG), SOCK_DIAG_BY_FAMILY, 0, &request.concat())?;
    // An inet_diag_msg ends with the uid and the inode.
    let (uid, inode) = word(&reply, 64).zip(word(&reply, 68)).ok_or(io::ErrorKind::NotFound)?;
    Ok(Found { uid, inode: inode.into(), state: reply[1] })
}

/// For kernels without sock_diag. Slower: the kernel walks every socket.
fn search_proc(client: SocketAddr, server: SocketAddr) -> io::Result<Found> {
    let mapped = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => SocketAddr::new(ip.to_ipv6_mapped().into(), address.port()),
        IpAddr::V6(_) => address,
    };
    let spelt = |address: SocketAddr| {
        let words = String::from_iter(
            octets(address.ip()).as_chunks().0.iter().map(|word| format!("{:08X}", u32::from_ne_bytes(*word))),
        );
        format!("{words}:{:04X}", address.port())
    };
    for (table, ends) in [("/proc/net/tcp", [client, server]), ("/proc/net/tcp6", [client, server].map(mapped))] {
        let ends = ends.map(spelt);
        for line in BufReader::new(File::open(table)?).lines() {
            if let [_, local, remote, state, _, _, _, uid, _, inode, ..] = Vec::from_iter(line?.split_whitespace())[..]
                && [local, remote] == ends
                && let (Ok(uid), Ok(inode), Ok(state)) = (uid.parse(), inode.parse(), u8::from_str_radix(state, 16))
            {
                return Ok(Found { uid, inode, state });
            }
        }
    }
    Err(io::ErrorKind::NotFound.into())
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn the_owner_is_found_while_it_holds_the_socket_and_not_after() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = listener.local_addr().unwrap();
        let stream = TcpStream::connect(server).unwrap();
        let (_accepted, client) = listener.accept().unwrap();
        let me = rustix::process::geteuid().as_raw();
        assert_eq!(socket_owner(client, server).unwrap().0, me);
        assert_eq!(search_proc(client, server).unwrap().uid, me);
        drop(stream);
        assert_eq!(socket_owner(client, server), None);
    }
}
