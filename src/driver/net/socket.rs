//! A client's socket, and what both drivers do to it directly.
#![allow(unsafe_code)]

use std::io;
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::time::Duration;

use super::connection_counts::CountedConnection;

pub struct Socket {
    pub stream: socket2::Socket,
    /// `None` for the broker's own client.
    _counted: Option<CountedConnection>,
    timestamps: Timestamps,
}

#[derive(Default)]
struct Timestamps {
    are_wanted: bool,
    are_on: bool,
}

impl Socket {
    pub fn new(stream: socket2::Socket, counted: Option<CountedConnection>) -> Self {
        Self { stream, _counted: counted, timestamps: Timestamps::default() }
    }

    /// Shuts down the sending side. That fails only if the client has gone, which the next read will show.
    pub fn end_output(&self) {
        _ = self.stream.shutdown(Shutdown::Write);
    }

    /// The shutdown fails only if the connection has ended, and then so has its input.
    pub fn end_input(&self) {
        _ = self.stream.shutdown(Shutdown::Read);
    }

    /// Turns the kernel's receive timestamps on or off, and returns whether they are on.
    ///
    /// Only TCP has such timestamps, and a Unix socket's control messages could bring descriptors instead.
    #[inline]
    pub fn follow_timestamps(&mut self, are_wanted: bool) -> bool {
        if std::mem::replace(&mut self.timestamps.are_wanted, are_wanted) != are_wanted {
            let is_tcp = self.stream.local_addr().is_ok_and(|address| address.as_socket().is_some());
            self.timestamps.are_on = is_tcp && self.set_timestamps(are_wanted) && are_wanted;
        }
        self.timestamps.are_on
    }

    #[cold]
    fn set_timestamps(&self, is_on: bool) -> bool {
        let (socket, value) = (self.stream.as_raw_fd(), libc::c_int::from(is_on));
        let len = size_of_val(&value) as libc::socklen_t;
        // SAFETY: the descriptor is open, and this option reads one `int`.
        unsafe { libc::setsockopt(socket, libc::SOL_SOCKET, libc::SO_TIMESTAMPNS, (&raw const value).cast(), len) == 0 }
    }

    /// Returns how many bytes it read, and the time of day at which the last of them arrived.
    pub fn read_stamped(&self, buffer: &mut [u8]) -> io::Result<(usize, Option<Duration>)> {
        let mut slice = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        let mut control = Control::new();
        // SAFETY: all zeroes is a header with no address and no data.
        let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
        (header.msg_iov, header.msg_iovlen) = (&raw mut slice, 1);
        (header.msg_control, header.msg_controllen) = ((&raw mut control).cast(), size_of::<Control>() as _);
        // SAFETY: the header gives the true lengths of the buffer and the control, which outlive the call.
        let len = unsafe { libc::recvmsg(self.stream.as_raw_fd(), &raw mut header, 0) };
        usize::try_from(len).map(|len| (len, control.timestamp())).map_err(|_| io::Error::last_os_error())
    }

    /// How many sent bytes have not reached the client's machine. 0 if the kernel does not report that.
    pub fn unacknowledged_bytes(&self) -> usize {
        let mut bytes: libc::c_int = 0;
        // SAFETY: the descriptor is open, and this request writes one `int`.
        unsafe { libc::ioctl(self.stream.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
        usize::try_from(bytes).unwrap_or(0)
    }
}

/// Room for the control message that holds a receive timestamp.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Control {
    header: libc::cmsghdr,
    time: libc::timespec,
}

impl Control {
    pub fn new() -> Self {
        // SAFETY: `Control` holds only integers.
        unsafe { std::mem::zeroed() }
    }

    #[inline]
    pub fn parse(bytes: &[u8]) -> Option<Duration> {
        let bytes = bytes.get(..size_of::<Self>())?;
        // SAFETY: there are enough bytes, and `Control` holds only integers.
        unsafe { bytes.as_ptr().cast::<Self>().read_unaligned() }.timestamp()
    }

    #[inline]
    pub fn timestamp(&self) -> Option<Duration> {
        let is_time = (self.header.cmsg_level, self.header.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_TIMESTAMPNS);
        is_time.then(|| Duration::new(self.time.tv_sec.max(0) as u64, self.time.tv_nsec as u32))
    }
}
