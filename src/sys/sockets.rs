//! The one option of a socket that no crate in use sets.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd},
};

/// Has Linux wake no reader until so many bytes wait, or the connection ends.
#[expect(unsafe_code, reason = "neither rustix nor tokio has SO_RCVLOWAT")]
pub fn set_low_water_mark(socket: BorrowedFd<'_>, bytes: u16) -> io::Result<()> {
    let value = libc::c_int::from(bytes);
    let (pointer, size) = ((&raw const value).cast(), size_of_val(&value) as libc::socklen_t);
    // SAFETY: the descriptor is open, and the kernel only reads `value`, which outlives the call.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_RCVLOWAT, pointer, size) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
