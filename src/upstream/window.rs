//! Limits how much a server may have on its way over one HTTP/2 connection.
//!
//! Whatever the server has sent stands in line before the next heartbeat's reply, in its socket and in
//! the link's queues. With a small connection window the backlog waits in the server instead, where
//! streams take turns. hyper's windows are fixed, and are refilled only as each reply is read, so one
//! slow reader would stall the rest. So this layer takes over the connection's window, and refills it
//! as bytes arrive. hyper keeps the window of each stream.
//!
//! With many busy streams one turn is long too. So while much arrives, a ping measures the queue, and a
//! backlog is reported for those streams to move to another connection.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    sync::watch,
    time::Instant,
};

/// Where HTTP/2 starts. Credit cannot be taken back, so this is what a link that suddenly slows must
/// carry first: 8 s at 64 kbit/s.
const LARGEST: u32 = 65_535;
const SMALLEST: u32 = 12 << 10;
/// The window is what the connection has carried in about this time.
const HORIZON: Duration = Duration::from_secs(3);

/// A ping that takes this long has waited behind a backlog.
const BACKLOG_DELAY: Duration = Duration::from_millis(1800);
const PING_PAUSE: Duration = Duration::from_secs(3);
const PING_PAYLOAD: [u8; 8] = *b"backlog?";

const PREFACE_BYTES: usize = 24;
const HEADER_BYTES: usize = 9;
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const PING: u8 = 6;
const WINDOW_UPDATE: u8 = 8;
const CONTINUATION: u8 = 9;
const END_HEADERS: u8 = 4;

/// A state machine without I/O.
struct Window {
    /// What the server may still send, counting what is on its way.
    credit: u32,
    /// The bytes that have arrived, each fading over the horizon.
    recent: f32,
    at: Instant,
    pinged_at: Option<Instant>,
    awaits_pong: bool,
}

impl Window {
    fn new(now: Instant) -> Self {
        Self { credit: LARGEST, recent: 0.0, at: now, pinged_at: None, awaits_pong: false }
    }

    fn advance(&mut self, now: Instant) {
        self.recent *= (-(now - self.at).div_duration_f32(HORIZON)).exp();
        self.at = now;
    }

    fn handle_data(&mut self, now: Instant, bytes: u32) {
        self.advance(now);
        // More would keep the window wide, and the queue long, for many seconds after a fast link has slowed.
        self.recent = (self.recent + bytes as f32).min(LARGEST as f32);
        self.credit = self.credit.saturating_sub(bytes);
    }

    /// Whether to send a ping now.
    fn poll_ping(&mut self, now: Instant) -> bool {
        let is_due = self.pinged_at.is_none_or(|at| now >= at + PING_PAUSE);
        let pings = is_due && !self.awaits_pong && self.recent >= SMALLEST as f32;
        if pings {
            self.pinged_at = Some(now);
            self.awaits_pong = true;
        }
        pings
    }

    fn is_backlogged(&self, now: Instant) -> bool {
        self.awaits_pong && self.pinged_at.is_some_and(|at| now >= at + BACKLOG_DELAY)
    }

    /// The credit to give now. Less is worth giving in a packet that leaves anyway.
    fn poll_credit(&mut self, now: Instant, has_a_packet: bool) -> Option<u32> {
        self.advance(now);
        let size = (self.recent as u32).clamp(SMALLEST, LARGEST);
        let lacking = size.saturating_sub(self.credit);
        (lacking >= size / if has_a_packet { 8 } else { 4 }).then(|| {
            self.credit += lacking;
            lacking
        })
    }
}

/// Follows the frames of one direction, wherever reads and writes cut them.
#[derive(Default)]
struct Frames {
    header: [u8; HEADER_BYTES],
    header_filled: usize,
    payload_left: usize,
}

enum Piece<'a> {
    /// A frame begins. Its header is complete.
    Header,
    Payload(&'a [u8]),
}

impl Frames {
    fn next<'a>(&mut self, bytes: &mut &'a [u8]) -> Option<Piece<'a>> {
        if self.payload_left > 0 {
            let payload = bytes.split_off(..self.payload_left.min(bytes.len())).filter(|piece| !piece.is_empty())?;
            self.payload_left -= payload.len();
            return Some(Piece::Payload(payload));
        }
        while self.header_filled < HEADER_BYTES {
            self.header[self.header_filled] = *bytes.split_off_first()?;
            self.header_filled += 1;
        }
        self.header_filled = 0;
        self.payload_left = u32::from_be_bytes([0, self.header[0], self.header[1], self.header[2]]) as usize;
        Some(Piece::Header)
    }

    fn kind(&self) -> u8 {
        self.header[3]
    }

    fn is_connection_credit(&self) -> bool {
        self.kind() == WINDOW_UPDATE && self.header[5..] == [0; 4]
    }
}

/// A client's stream, between hyper and TLS.
pub struct Windowed<S> {
    stream: S,
    window: Window,
    incoming: Frames,
    outgoing: Frames,
    /// The frame being written is hyper's credit for the connection, which is left out.
    is_skipping: bool,
    /// No other frame may come between those of one block of headers, or before the first SETTINGS.
    must_continue: bool,
    unsent: Vec<u8>,
    must_flush: bool,
    /// Is told when a backlog was last seen.
    backlog: watch::Sender<Option<Instant>>,
}

impl<S: AsyncWrite + Unpin> Windowed<S> {
    pub fn new(stream: S, backlog: watch::Sender<Option<Instant>>) -> Self {
        Self {
            backlog,
            stream,
            window: Window::new(Instant::now()),
            incoming: Frames::default(),
            outgoing: Frames { payload_left: PREFACE_BYTES, ..Frames::default() },
            is_skipping: false,
            must_continue: true,
            unsent: Vec::new(),
            must_flush: false,
        }
    }

    fn give_credit(&mut self, has_a_packet: bool) {
        if self.outgoing.payload_left > 0 || self.must_continue {
            return;
        }
        let now = Instant::now();
        if let Some(credit) = self.window.poll_credit(now, has_a_packet) {
            self.unsent.extend_from_slice(&[0, 0, 4, WINDOW_UPDATE, 0, 0, 0, 0, 0]);
            self.unsent.extend_from_slice(&credit.to_be_bytes());
            self.must_flush = true;
        }
        // hyper ignores the answer to a ping that it has not sent.
        if self.window.poll_ping(now) {
            self.unsent.extend_from_slice(&[0, 0, 8, PING, 0, 0, 0, 0, 0]);
            self.unsent.extend_from_slice(&PING_PAYLOAD);
            self.must_flush = true;
        }
    }

    fn poll_drain(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, &self.unsent))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => drop(self.unsent.drain(..written)),
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for Windowed<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        let read = Pin::new(&mut self.stream).poll_read(cx, buf)?;
        let mut arrived = &buf.filled()[before..];
        while let Some(piece) = self.incoming.next(&mut arrived) {
            match (piece, self.incoming.kind()) {
                (Piece::Payload(payload), DATA) => self.window.handle_data(Instant::now(), payload.len() as u32),
                (Piece::Header, PING) => self.window.awaits_pong = false,
                _ => {}
            }
        }
        if buf.filled().len() > before && self.window.is_backlogged(Instant::now()) {
            self.backlog.send_replace(Some(Instant::now()));
        }
        // Once all that has arrived is read. hyper has nothing to write then, so it would not flush.
        if read.is_pending() {
            self.give_credit(false);
            if self.must_flush {
                let _ = self.poll_flush(cx)?;
            }
        }
        read.map(Ok)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Windowed<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.poll_drain(cx))?;
        let (this, mut rest) = (&mut *self, buf);
        while let Some(piece) = this.outgoing.next(&mut rest) {
            let bytes = match piece {
                Piece::Payload(payload) => payload,
                Piece::Header => {
                    let has_headers = [HEADERS, CONTINUATION].contains(&this.outgoing.kind());
                    this.must_continue = has_headers && this.outgoing.header[4] & END_HEADERS == 0;
                    this.is_skipping = this.outgoing.is_connection_credit();
                    &this.outgoing.header
                }
            };
            if !this.is_skipping {
                this.unsent.extend_from_slice(bytes);
            }
        }
        this.give_credit(true);
        Poll::Ready(Ok(buf.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_drain(cx))?;
        ready!(Pin::new(&mut self.stream).poll_flush(cx))?;
        self.must_flush = false;
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_drain(cx))?;
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use tokio::io::AsyncWriteExt;

    use super::*;

    /// A server with an endless backlog, behind a link. Gives the rate and the queue of the second minute.
    fn simulate(rate: u32, round_trip_ms: usize) -> (u32, u32) {
        let start = Instant::now();
        let mut window = Window::new(start);
        let mut credits = VecDeque::from(vec![0; round_trip_ms / 10]);
        let (mut queue, mut longest, mut carried) = (LARGEST, 0, 0);
        for tick in 0..12_000 {
            let now = start + Duration::from_millis(tick * 10);
            let arrived = queue.min(rate / 100);
            window.handle_data(now, arrived);
            credits.push_back(window.poll_credit(now, false).unwrap_or(0));
            queue = queue - arrived + credits.pop_front().unwrap();
            if tick >= 6000 {
                longest = longest.max(queue);
                carried += arrived;
            }
        }
        (carried / 60, longest)
    }

    #[test]
    fn a_thin_link_is_kept_full_with_a_queue_of_under_three_seconds() {
        for (rate, round_trip_ms) in [(8000, 600), (8000, 1500), (16_000, 100), (500_000, 50)] {
            let (carried, queue) = simulate(rate, round_trip_ms);
            assert!(carried >= rate * 95 / 100 && queue <= rate * 3, "{rate}: {carried} B/s, {queue} queued");
        }
    }

    #[test]
    fn the_queue_shrinks_at_once_when_a_fast_link_slows() {
        let start = Instant::now();
        let mut window = Window::new(start);
        for _ in 0..100 {
            window.handle_data(start, LARGEST);
            assert_eq!(window.poll_credit(start, false), Some(LARGEST));
        }
        // Five seconds at 64 kbit/s. What the server may send is then all in the queue.
        for tick in 1..=50 {
            let now = start + Duration::from_millis(tick * 100);
            window.handle_data(now, 800);
            window.poll_credit(now, false);
        }
        assert!(window.credit < 5 * 8000, "{}", window.credit);
    }

    #[test]
    fn only_a_slow_ping_behind_much_data_is_a_backlog() {
        let start = Instant::now();
        let at = |milliseconds| start + Duration::from_millis(milliseconds);
        let mut window = Window::new(start);
        window.handle_data(at(0), 1000);
        assert!(!window.poll_ping(at(0)) && !window.is_backlogged(at(9000)));
        window.handle_data(at(9000), 16_000);
        assert!(window.poll_ping(at(9000)) && !window.poll_ping(at(9001)));
        assert_eq!([window.is_backlogged(at(9600)), window.is_backlogged(at(11_000))], [false, true]);
    }

    #[tokio::test]
    async fn only_the_connections_credit_is_changed_and_never_inside_a_block_of_headers() {
        let frame = |kind: u8, flags: u8, stream: u8, payload: &[u8]| {
            [&[0, 0, payload.len() as u8, kind, flags, 0, 0, 0, stream], payload].concat()
        };
        let start = [vec![b'P'; PREFACE_BYTES], frame(4, 0, 0, b""), frame(HEADERS, 0, 1, b"head")].concat();
        let kept = [frame(CONTINUATION, END_HEADERS, 1, b"more"), frame(WINDOW_UPDATE, 0, 1, &[0, 0, 0, 9])].concat();
        let rest = [kept.clone(), frame(WINDOW_UPDATE, 0, 0, &[1, 0, 0, 0])].concat();
        let credit = frame(WINDOW_UPDATE, 0, 0, &SMALLEST.to_be_bytes());
        for cut in 1..30 {
            let mut windowed = Windowed::new(Vec::new(), watch::Sender::default());
            for (bytes, credit) in [(&start, LARGEST), (&rest, 0)] {
                windowed.window.credit = credit;
                for chunk in bytes.chunks(cut) {
                    windowed.write_all(chunk).await.unwrap();
                }
            }
            windowed.flush().await.unwrap();
            let after_start = windowed.stream.strip_prefix(&start[..]).unwrap();
            let at = after_start.windows(13).position(|window| window == credit).unwrap();
            assert!([13, 26].contains(&at), "cut {cut}");
            assert_eq!([&after_start[..at], &after_start[at + 13..]].concat(), kept, "cut {cut}");
        }
    }
}
