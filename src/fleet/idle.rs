//! Both ends of a tunnel that carries no stream.
//!
//! A hub upgrades an HTTP request, and then sends a byte now and then, which the manager echoes. When the API server wants
//! a stream, the manager sends another byte and the hub echoes that. From then on they speak HTTP/2, with the manager as the
//! client and one CONNECT for each stream. So an idle tunnel costs neither end the memory of HTTP/2.

use std::{
    io::{self, ErrorKind},
    pin::pin,
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::timeout,
};

use crate::upstream::Io;

/// Of the hub's request.
pub const PATH: &str = "/poolhub/v1/kubelet";
/// In its `Upgrade` header.
pub const PROTOCOL: &str = "poolhub-kubelet";
/// The silence after which a hub pings. It keeps a NAT's entry too. With the next, it bounds how long a lost tunnel goes unnoticed.
pub const PING_AFTER: Duration = Duration::from_secs(35);
/// How long an echo may take.
pub const ECHO_LIMIT: Duration = Duration::from_secs(15);

const PING: u8 = 0;
const WAKE: u8 = 1;

async fn send(stream: &mut impl Io, byte: u8) -> io::Result<()> {
    stream.write_u8(byte).await?;
    stream.flush().await
}

async fn receive(stream: &mut impl Io, within: Duration) -> io::Result<u8> {
    match timeout(within, stream.read_u8()).await? {
        Ok(byte @ (PING | WAKE)) => Ok(byte),
        Ok(_) => Err(io::Error::new(ErrorKind::InvalidData, "the other end does not speak the tunnel's protocol")),
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Err(io::Error::other("the other end has closed")),
        Err(error) => Err(error),
    }
}

/// The hub's end. It returns when HTTP/2 begins.
pub async fn wait_for_the_manager(stream: &mut impl Io) -> io::Result<()> {
    loop {
        let byte = match timeout(PING_AFTER, receive(stream, Duration::MAX)).await {
            Ok(unasked) => unasked?,
            Err(_) => {
                send(stream, PING).await?;
                receive(stream, ECHO_LIMIT).await?
            }
        };
        if byte == WAKE {
            return send(stream, WAKE).await;
        }
    }
}

/// The manager's end. It begins HTTP/2 once `wanted` has ended, and then returns.
pub async fn wake_the_hub_when(stream: &mut impl Io, wanted: impl Future<Output = ()>) -> io::Result<()> {
    let mut wanted = pin!(wanted);
    loop {
        tokio::select! {
            ping = receive(stream, PING_AFTER + ECHO_LIMIT * 2) => ping?,
            () = &mut wanted => break,
        };
        send(stream, PING).await?;
    }
    send(stream, WAKE).await?;
    // A ping may be on its way.
    for _ in 0..2 {
        if receive(stream, ECHO_LIMIT).await? == WAKE {
            return Ok(());
        }
    }
    Err(io::Error::new(ErrorKind::InvalidData, "the hub does not wake"))
}

#[cfg(test)]
mod tests {
    use tokio::{io::duplex, time::sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn both_ends_agree_on_where_http2_begins_whenever_that_is() {
        for seconds in [0, 34, 35, 36, 70, 1000] {
            let (mut hub, mut manager) = duplex(16);
            let wanted = sleep(Duration::from_secs(seconds));
            tokio::try_join!(wait_for_the_manager(&mut hub), wake_the_hub_when(&mut manager, wanted)).unwrap();
            tokio::try_join!(send(&mut hub, b'h'), send(&mut manager, b'm')).unwrap();
            assert_eq!((hub.read_u8().await.unwrap(), manager.read_u8().await.unwrap()), (b'm', b'h'));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn each_end_gives_up_on_silence_and_on_junk() {
        for (junk, kind) in [(&b""[..], ErrorKind::TimedOut), (b"GET", ErrorKind::InvalidData)] {
            let (mut near, mut far) = duplex(16);
            far.write_all(junk).await.unwrap();
            assert_eq!(wait_for_the_manager(&mut near).await.unwrap_err().kind(), kind);
            assert_eq!(wake_the_hub_when(&mut near, std::future::pending()).await.unwrap_err().kind(), kind);
        }
    }
}
