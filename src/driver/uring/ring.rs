//! A shard's own io_uring, behind an interface that is safe to use.
//!
//! The kernel may use two kinds of memory from here. Receive buffers live as long as the ring. Sends never wait for a
//! socket, so the kernel has finished with their bytes before [`Ring::send_all`] returns. For file operations, the
//! caller must keep the buffers alive.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::time::Duration;

use bytes::Bytes;
use io_uring::types::{CancelBuilder, Fd, SubmitArgs, Timespec};
use io_uring::{IoUring, Probe, cqueue, opcode, squeue};

use super::buffers::{LargeBuffers, Size, SmallBuffers};
use super::timestamps::ReceiveTimestamps;
use crate::driver::net::sends::SEND_SLICES_MAX;

const SUBMISSIONS_MAX: u32 = 128;
/// Completions beyond this wait in the kernel, and are not lost.
const COMPLETIONS_MAX: u32 = 1024;
/// The most slices in all the sends of one submission.
const SLICES_MAX: usize = 1024;
/// A large receive may take at least this much, however many connections are streaming.
const SHARED_READ_BYTES_MIN: usize = 128 << 10;
/// Marks a send's completion; the rest of its tag is its place among the sends.
const SEND_TAG: u64 = 1 << 63;
/// Marks a completion that can be ignored.
const IGNORED_TAG: u64 = 1 << 62;

/// The bytes of one receive.
pub enum Received<'a> {
    /// The flag says whether the bytes filled their buffer.
    Small(&'a [u8], bool),
    /// References may be kept until the next [`Ring::receive`]. Keeping one longer costs an allocation.
    Large(&'a Bytes),
}

pub struct Completion {
    /// The tag that the operation was submitted with. It is below 2^62.
    pub tag: u64,
    result: i32,
    flags: u32,
}

impl Completion {
    pub fn result(&self) -> io::Result<usize> {
        usize::try_from(self.result).map_err(|_| io::Error::from_raw_os_error(-self.result))
    }

    /// Whether this is the operation's last completion.
    pub fn is_last(&self) -> bool {
        !cqueue::more(self.flags)
    }
}

pub struct Ring {
    uring: IoUring,
    small: SmallBuffers,
    large: LargeBuffers,
    timestamps: ReceiveTimestamps,
    /// The number of receives into large buffers whose completions `with_received` has not handled yet.
    large_receives: usize,
    /// Completions that have been taken from the kernel and not yet handed on.
    completed: Vec<Completion>,
    slices: Vec<libc::iovec>,
    headers: Vec<libc::msghdr>,
}

// SAFETY: the pointers in `slices` and `headers` mean nothing between calls, those in `timestamps` lead into its own heap
// memory, and the ring is not tied to a thread.
unsafe impl Send for Ring {}

impl Ring {
    pub fn new() -> io::Result<Self> {
        // With DEFER_TASKRUN, completions would not be posted, nor the eventfd signalled, while glommio waits.
        let mut builder = IoUring::builder();
        builder.setup_coop_taskrun().setup_taskrun_flag().setup_submit_all().setup_cqsize(COMPLETIONS_MAX);
        let uring = builder.build(SUBMISSIONS_MAX).map_err(|error| match error.raw_os_error() {
            Some(libc::EINVAL) => too_old(),
            _ => error,
        })?;
        // Multishot receive has no probe of its own, but came in the same release as zero-copy send.
        let mut probe = Probe::new();
        uring.submitter().register_probe(&mut probe)?;
        if !probe.is_supported(opcode::SendZc::CODE) {
            return Err(too_old());
        }
        Ok(Self {
            small: SmallBuffers::register(&uring)?,
            large: LargeBuffers::register(&uring)?,
            timestamps: ReceiveTimestamps::new(),
            large_receives: 0,
            uring,
            completed: Vec::with_capacity(COMPLETIONS_MAX as usize),
            slices: Vec::with_capacity(SLICES_MAX),
            headers: Vec::with_capacity(SUBMISSIONS_MAX as usize),
        })
    }

    /// Starts a receive. With small buffers it continues until cancelled. With a large one it reads once, up to
    /// `budget` bytes.
    pub fn receive(&mut self, socket: RawFd, (size, is_stamped): (Size, bool), budget: usize, tag: u64) {
        let entry = match size {
            Size::Small if is_stamped => {
                opcode::RecvMsgMulti::new(Fd(socket), self.timestamps.multishot_header(), size as u16).build()
            }
            Size::Small => opcode::RecvMulti::new(Fd(socket), size as u16).build(),
            Size::Large => {
                self.large_receives += 1;
                self.large.offer_up_to(self.large_receives);
                // Long reads cost the kernel less per byte, but several at once would make a turn long.
                let len = (size.bytes() / self.large_receives).max(SHARED_READ_BYTES_MIN).min(budget) as u32;
                let receive = match is_stamped.then(|| self.timestamps.lend(tag, len as usize)).flatten() {
                    Some(header) => opcode::RecvMsg::new(Fd(socket), header).buf_group(size as u16).build(),
                    None => opcode::Recv::new(Fd(socket), std::ptr::null_mut(), len).buf_group(size as u16).build(),
                };
                receive.flags(squeue::Flags::BUFFER_SELECT)
            }
        };
        // SAFETY: the kernel picks the buffer from a group that outlives the operation, as does the header.
        unsafe { self.push(&entry.user_data(tag)) }
    }

    /// Starts a poll that completes each time the descriptor becomes ready, until cancelled. A one-shot poll would
    /// complete at once every time on a half-closed socket, because io_uring always reports that state.
    pub fn watch(&mut self, descriptor: RawFd, events: libc::c_short, tag: u64) {
        // SAFETY: it refers to no memory.
        unsafe { self.push(&opcode::PollAdd::new(Fd(descriptor), events as u32).multi(true).build().user_data(tag)) }
    }

    pub fn cancel(&mut self, tag: u64) {
        // SAFETY: it refers to no memory.
        unsafe { self.push(&opcode::AsyncCancel::new(tag).build().user_data(IGNORED_TAG)) }
    }

    /// Closes a socket through the ring, so that its number cannot be reused while earlier operations on it are queued.
    pub fn close(&mut self, socket: OwnedFd) {
        // SAFETY: it refers to no memory, and the descriptor is ours to close.
        unsafe { self.push(&opcode::Close::new(Fd(socket.into_raw_fd())).build().user_data(IGNORED_TAG)) }
    }

    /// Sends each socket its slices without waiting for room, and appends each send's size and result to `results`.
    pub fn send_all<'a>(
        &mut self,
        sends: impl Iterator<Item = (RawFd, impl Iterator<Item = &'a [u8]>)>,
        results: &mut Vec<(usize, io::Result<usize>)>,
    ) {
        const FLAGS: i32 = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
        let mut outstanding = 0;
        for (socket, slices) in sends {
            if self.slices.len() + SEND_SLICES_MAX > SLICES_MAX || self.headers.len() == self.headers.capacity() {
                self.finish_sends(std::mem::take(&mut outstanding), results);
            }
            let first = self.slices.len();
            let as_iovec =
                |slice: &[u8]| libc::iovec { iov_base: slice.as_ptr().cast_mut().cast(), iov_len: slice.len() };
            self.slices.extend(slices.take(SEND_SLICES_MAX).map(as_iovec));
            let offered = self.slices[first..].iter().map(|slice| slice.iov_len).sum();
            let entry = if let [only] = self.slices[first..] {
                opcode::Send::new(Fd(socket), only.iov_base.cast(), only.iov_len as u32).flags(FLAGS).build()
            } else {
                // SAFETY: all zeroes is a header with no address and no control data.
                let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
                header.msg_iov = self.slices.as_mut_ptr().wrapping_add(first);
                header.msg_iovlen = (self.slices.len() - first) as _;
                self.headers.push(header);
                let header = self.headers.as_ptr().wrapping_add(self.headers.len() - 1);
                opcode::SendMsg::new(Fd(socket), header).flags(FLAGS as u32).build()
            };
            // SAFETY: the bytes are borrowed for this whole call, neither vector grows beyond its capacity, and
            // `finish_sends` sees the send complete before they are cleared and before this returns.
            unsafe { self.push(&entry.user_data(SEND_TAG | results.len() as u64)) };
            results.push((offered, Ok(0)));
            outstanding += 1;
        }
        self.finish_sends(outstanding, results);
    }

    fn finish_sends(&mut self, mut outstanding: usize, results: &mut [(usize, io::Result<usize>)]) {
        let mut unseen_from = 0;
        while outstanding > 0 {
            self.submit();
            let mut kept = unseen_from;
            for index in unseen_from..self.completed.len() {
                let completion = &self.completed[index];
                if completion.tag & SEND_TAG == 0 {
                    self.completed.swap(kept, index);
                    kept += 1;
                } else {
                    results[(completion.tag & !SEND_TAG) as usize].1 = completion.result();
                    outstanding -= 1;
                }
            }
            self.completed.truncate(kept);
            unseen_from = kept;
        }
        self.slices.clear();
        self.headers.clear();
    }

    /// Swaps the empty `completions` for all that have arrived. It makes no system call if there is nothing to do.
    pub fn take_completions(&mut self, completions: &mut Vec<Completion>) {
        let queue = self.uring.submission();
        let needs_kernel = !queue.is_empty() || queue.taskrun() || queue.cq_overflow();
        drop(queue);
        if needs_kernel {
            self.submit()
        } else {
            self.reap()
        }
        std::mem::swap(&mut self.completed, completions);
    }

    pub fn has_completions(&self) -> bool {
        !self.completed.is_empty()
    }

    /// Passes a receive's bytes and timestamp to `read`, and then frees their buffer. The bytes are empty at the end of
    /// input. Call it once for each such completion, with the size and stamping that `receive` was given.
    #[inline]
    pub fn with_received(
        &mut self,
        completion: &mut Completion,
        (size, is_stamped): (Size, bool),
        read: impl FnOnce(Received<'_>, Option<Duration>),
    ) {
        self.large_receives -= usize::from(size == Size::Large);
        // SAFETY: a large receive is a single one, and this is its completion.
        let time = (size == Size::Large).then(|| unsafe { self.timestamps.take(completion.tag) }).flatten();
        let Some(buffer) = cqueue::buffer_select(completion.flags) else { return };
        completion.flags &= !1;
        let len = completion.result.max(0) as usize;
        if size == Size::Large {
            // SAFETY: the completion says that the kernel has filled this buffer of the group that `receive` named, and
            // has let go of it. Clearing the buffer flag above makes this the only use.
            return read(Received::Large(&unsafe { self.large.take(buffer, len) }), time);
        }
        let read_small = |bytes: &[u8]| {
            let (bytes, time) = if is_stamped { self.timestamps.unpack(bytes) } else { (bytes, None) };
            // The kernel's result includes the header that it put before the bytes.
            completion.result = completion.result.min(bytes.len() as i32);
            read(Received::Small(bytes, len == size.bytes()), time);
        };
        // SAFETY: as above.
        unsafe { self.small.read(buffer, len, read_small) }
    }

    /// Returns whether anything completed before the timeout.
    pub fn wait(&mut self, timeout: Duration) -> bool {
        let timeout = Timespec::from(timeout);
        check(self.uring.submitter().submit_with_args(1, &SubmitArgs::new().timespec(&timeout)));
        !self.uring.completion().is_empty()
    }

    /// Registers an eventfd for completions to signal. They do so only while `set_signalling` has turned that on.
    pub fn register_eventfd(&mut self, eventfd: BorrowedFd<'_>) -> io::Result<()> {
        self.uring.completion().disable_eventfd();
        self.uring.submitter().register_eventfd(eventfd.as_raw_fd())
    }

    /// Turns signalling on or off. Returns whether a completion is already waiting, since that one will not be
    /// signalled.
    pub fn set_signalling(&mut self, is_on: bool) -> bool {
        let queue = self.uring.completion();
        if is_on {
            queue.enable_eventfd()
        } else {
            queue.disable_eventfd()
        }
        drop(queue);
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        !self.uring.completion().is_empty()
    }

    /// Holds `bytes` of this user's allowance of locked memory, until `release_locked_memory`.
    pub fn reserve_locked_memory(&mut self, bytes: usize) -> io::Result<()> {
        // SAFETY: no operation uses registered buffers, and the group's memory outlives the registration.
        unsafe { self.uring.submitter().register_buffers(&[self.small.memory(bytes)]) }
    }

    pub fn release_locked_memory(&mut self) -> io::Result<()> {
        self.uring.submitter().unregister_buffers()
    }

    /// # Safety
    /// Whatever memory `entry` refers to must stay valid until it completes.
    unsafe fn push(&mut self, entry: &squeue::Entry) {
        // SAFETY: the caller's promise.
        while unsafe { self.uring.submission().push(entry) }.is_err() {
            self.submit();
        }
    }

    /// Puts the entries in one submission, which linked entries require.
    ///
    /// # Safety
    /// Whatever memory they refer to must stay valid until they complete.
    pub unsafe fn push_together(&mut self, entries: &[squeue::Entry]) {
        // SAFETY: the caller's promise.
        while unsafe { self.uring.submission().push_multiple(entries) }.is_err() {
            self.submit();
        }
    }

    fn submit(&mut self) {
        check(self.uring.submit());
        self.reap();
    }

    fn reap(&mut self) {
        let useful = self.uring.completion().filter(|entry| entry.user_data() != IGNORED_TAG);
        self.completed.extend(useful.map(|entry| Completion {
            tag: entry.user_data(),
            result: entry.result(),
            flags: entry.flags(),
        }));
    }
}

impl Drop for Ring {
    /// Cancels all operations and waits for that. Closing the ring would end them only later, after the receive buffers
    /// have been freed.
    fn drop(&mut self) {
        _ = self.uring.submit();
        _ = self.uring.submitter().register_sync_cancel(None, CancelBuilder::any());
        for size in [Size::Small, Size::Large] {
            _ = self.uring.submitter().unregister_buf_ring(size as u16);
        }
    }
}

/// Panics if `io_uring_enter` failed for any reason but a signal, a timeout or a momentary shortage, which only call
/// for a retry.
fn check(entered: io::Result<usize>) {
    if let Err(error) = entered {
        let passes =
            matches!(error.raw_os_error(), Some(libc::EINTR | libc::ETIME | libc::EBUSY | libc::EAGAIN | libc::ENOMEM));
        assert!(passes, "io_uring_enter failed: {error}");
    }
}

fn too_old() -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, "it needs Linux 6.0 or later")
}
