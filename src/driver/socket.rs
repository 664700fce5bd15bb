//! A client's socket, and what both drivers do to it directly.
#![allow(unsafe_code)]

use std::net::Shutdown;
use std::os::fd::AsRawFd;

use super::census::Seat;

pub struct Socket {
    pub stream: socket2::Socket,
    /// `None` for the broker's own client.
    pub _seat: Option<Seat>,
}

impl Socket {
    /// This fails only if the client has gone, which reading finds out.
    pub fn end_output(&self) {
        _ = self.stream.shutdown(Shutdown::Write);
    }

    /// What has been sent and has not reached the client's machine; 0 if the kernel will not say.
    pub fn unacknowledged_bytes(&self) -> usize {
        let mut bytes: libc::c_int = 0;
        // SAFETY: the descriptor is open, and this request writes one `int`.
        unsafe { libc::ioctl(self.stream.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
        usize::try_from(bytes).unwrap_or(0)
    }
}
