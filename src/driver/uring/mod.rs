//! The io_uring driver: one submission per turn for all sends, and receives into buffers that all connections share.
//!
//! A connection starts with a multishot receive into small buffers, which costs nothing per message. That gives no
//! control over how much is read, so one that streams is moved to single receives into large buffers: one per turn.

mod buffers;
mod file_ops;
mod host;
mod ring;
mod timestamps;

use std::collections::VecDeque;
use std::io;

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};

use self::buffers::Size;
use self::file_ops::{FILE_TAG, FileOps};
use self::host::{Executor, Signal};
use self::ring::{Completion, Received, Ring};
use super::files::Attempt;
use super::files::workers::RequestContext;
use super::mailbox::Waker;
use super::net::sends::{send_slices, sent};
use super::net::socket::Socket;
use super::turn::{Activity, Io, Sockets, Turns};
use crate::base::ids::ConnId;
use crate::shard::{Sent, Shard};
use crate::store::Request;

/// Parking in glommio takes several system calls and a `membarrier`, so a shard first waits this long on its own ring.
const PARK_AFTER: Duration = Duration::from_millis(10);
/// How long a shard with no timer at all stays parked.
const PARK_MAX: Duration = Duration::from_secs(3600);
/// A connection counts as streaming after it has filled this many small buffers in a row.
const FULL_READS_TO_GROW: u8 = 3;
/// A connection stops counting as streaming after this many reads in a row that would have fitted a small buffer.
const SHORT_READS_TO_SHRINK: u8 = 16;

/// A ring that is ready for its thread.
pub struct Prepared {
    ring: Ring,
    signal: OwnedFd,
    waker: RawFd,
}

impl Prepared {
    /// Fails if io_uring is missing or forbidden, where glommio would panic.
    ///
    /// An executor locks as much optional buffer memory as the limit lets it, which could leave later shards none for
    /// their rings. So each shard's need is reserved here, before any executor is made.
    pub fn new(waker: &Waker) -> io::Result<Self> {
        let (mut ring, signal) = (Ring::new()?, eventfd(0, EventfdFlags::CLOEXEC)?);
        ring.register_eventfd(signal.as_fd())?;
        ring.reserve_locked_memory(host::LOCKED_BYTES)?;
        Ok(Self { ring, signal, waker: waker.as_fd().as_raw_fd() })
    }

    /// Creates the executor, and returns the function that runs the shard. Call it on the shard's thread, for one shard
    /// at a time.
    pub fn host(mut self) -> io::Result<impl FnOnce(Turns)> {
        self.ring.release_locked_memory()?;
        let executor = Executor::new()?;
        Ok(move |turns: Turns| {
            executor.run(async {
                let mut uring = Uring::new(self);
                turns.run(&mut uring).await;
                uring.signal.close().await;
            });
        })
    }
}

struct Uring {
    ring: Ring,
    signal: Signal,
    waker: RawFd,
    sockets: Sockets<Watched>,
    last_epoch: u32,
    /// The sockets that need a new receive, by buffer size and longest-waiting first.
    unarmed: [VecDeque<Tag>; 2],
    file_ops: FileOps,
    completions: Vec<Completion>,
    send_results: Vec<(usize, io::Result<usize>)>,
}

struct Watched {
    socket: Socket,
    epoch: u32,
    reading: Reading,
    /// The buffer size for the socket's next receive. `streak` counts the reads in a row that suited the other size.
    size: Size,
    streak: u8,
    /// The socket's last receive asked for the kernel's timestamps.
    is_stamped: bool,
    awaits_writable: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reading {
    Paused,
    /// The socket is in `unarmed`.
    Queued,
    Armed(Size),
    Cancelling,
}

/// What a completion is about. The epoch tells a closed socket's late completions from its successor's.
#[derive(Clone, Copy)]
struct Tag {
    operation: Operation,
    epoch: u32,
    id: ConnId,
}

#[derive(Clone, Copy)]
enum Operation {
    Received(Size),
    Writable,
    Waker,
}

const WAKER: Tag = Tag { operation: Operation::Waker, epoch: 0, id: ConnId(0) };

impl Tag {
    fn pack(self) -> u64 {
        let operation = match self.operation {
            Operation::Received(size) => size as u64,
            Operation::Writable => 2,
            Operation::Waker => 3,
        };
        u64::from(self.id.0) << 34 | u64::from(self.epoch) << 2 | operation
    }

    fn unpack(bits: u64) -> Self {
        let operation =
            [Operation::Received(Size::Small), Operation::Received(Size::Large), Operation::Writable, Operation::Waker]
                [bits as usize & 3];
        Self { operation, epoch: (bits >> 2) as u32, id: ConnId((bits >> 34) as u32) }
    }
}

impl Watched {
    fn tag(&self, id: ConnId, operation: Operation) -> Tag {
        Tag { operation, epoch: self.epoch, id }
    }

    fn queue(&mut self, id: ConnId, unarmed: &mut [VecDeque<Tag>; 2]) {
        self.reading = Reading::Queued;
        unarmed[self.size as usize].push_back(self.tag(id, Operation::Received(self.size)));
    }

    /// `is_long` says whether the read filled a small buffer, or would have.
    fn note_read(&mut self, is_long: bool) {
        let (argues, enough, other) = match self.size {
            Size::Small => (is_long, FULL_READS_TO_GROW, Size::Large),
            Size::Large => (!is_long, SHORT_READS_TO_SHRINK, Size::Small),
        };
        self.streak = if argues { self.streak + 1 } else { 0 };
        if self.streak == enough {
            (self.size, self.streak) = (other, 0);
        }
    }
}

impl Uring {
    fn new(Prepared { mut ring, signal, waker }: Prepared) -> Self {
        ring.watch(waker, libc::POLLIN, WAKER.pack());
        Self {
            ring,
            signal: Signal::new(signal),
            waker,
            sockets: Sockets::new(),
            last_epoch: 0,
            unarmed: Default::default(),
            file_ops: FileOps::default(),
            completions: Vec::new(),
            send_results: Vec::new(),
        }
    }

    fn handle_received(&mut self, shard: &mut Shard, now: Instant, tag: Tag, size: Size, completion: &mut Completion) {
        let Some(watched) = self.sockets.get_mut(tag.id).filter(|watched| watched.epoch == tag.epoch) else {
            return self.ring.with_received(completion, (size, false), |_, _| {});
        };
        self.ring.with_received(completion, (size, watched.is_stamped), |received, time| match received {
            Received::Small([], _) => {}
            Received::Small(bytes, is_full) => {
                watched.note_read(is_full);
                shard.handle_kernel_time(time);
                shard.handle_input(now, tag.id, bytes);
            }
            Received::Large(bytes) => {
                watched.note_read(bytes.len() >= Size::Small.bytes());
                shard.handle_kernel_time(time);
                shard.handle_lent_input(now, tag.id, bytes);
            }
        });
        match completion.result().map_err(|error| error.raw_os_error()) {
            Ok(1..) | Err(Some(libc::ENOBUFS | libc::ECANCELED | libc::EINTR | libc::EAGAIN)) => {}
            Ok(0) | Err(_) => shard.handle_input_end(now, tag.id),
        }
        if completion.is_last() {
            watched.queue(tag.id, &mut self.unarmed);
        } else if watched.reading == Reading::Armed(size)
            && (watched.size != size
                || !shard.wants_input(tag.id)
                || watched.socket.follow_timestamps(shard.wants_kernel_time(tag.id)) != watched.is_stamped)
        {
            // A multishot receive cannot be paused, only cancelled. The shard buffers whatever it delivers in the
            // meantime.
            watched.reading = Reading::Cancelling;
            self.ring.cancel(tag.pack());
        }
    }

    /// Starts receives for queued sockets. It starts no more than there are buffers, so that sockets which found none
    /// do not all fail again.
    fn arm(&mut self, shard: &Shard) {
        for size in [Size::Small, Size::Large] {
            let queue = &mut self.unarmed[size as usize];
            for tag in queue.drain(..queue.len().min(size.count())) {
                let watched = self.sockets.get_mut(tag.id).filter(|watched| watched.epoch == tag.epoch);
                let Some(watched) = watched else { continue };
                watched.reading = if shard.wants_input(tag.id) {
                    watched.is_stamped = watched.socket.follow_timestamps(shard.wants_kernel_time(tag.id));
                    self.ring.receive(
                        watched.socket.stream.as_raw_fd(),
                        (size, watched.is_stamped),
                        shard.read_budget(),
                        tag.pack(),
                    );
                    Reading::Armed(size)
                } else {
                    Reading::Paused
                };
            }
        }
    }
}

impl Io for Uring {
    fn adopt(&mut self, _: &mut Shard, _: Instant, id: ConnId, socket: Socket) {
        self.last_epoch = self.last_epoch.wrapping_add(1);
        let (epoch, reading) = (self.last_epoch, Reading::Paused);
        self.sockets.insert(
            id,
            Watched { socket, epoch, reading, size: Size::Small, streak: 0, is_stamped: false, awaits_writable: false },
        );
        self.resume_input(id);
    }

    fn receive(&mut self, shard: &mut Shard, now: Instant) -> Activity {
        let mut activity = Activity::default();
        let mut completions = std::mem::take(&mut self.completions);
        self.ring.take_completions(&mut completions);
        for mut completion in completions.drain(..) {
            if completion.tag & FILE_TAG != 0 {
                self.file_ops.complete(completion.tag, completion.result());
                continue;
            }
            let tag = Tag::unpack(completion.tag);
            match tag.operation {
                Operation::Received(size) => {
                    activity.from_sockets = true;
                    self.handle_received(shard, now, tag, size, &mut completion);
                }
                Operation::Writable => {
                    if let Some(watched) = self.sockets.get_mut(tag.id).filter(|watched| watched.epoch == tag.epoch) {
                        watched.awaits_writable = !completion.is_last();
                        shard.handle_writable(tag.id);
                    }
                }
                Operation::Waker => {
                    activity.was_woken = true;
                    if completion.is_last() {
                        self.ring.watch(self.waker, libc::POLLIN, WAKER.pack());
                    }
                }
            }
        }
        self.completions = completions;
        activity
    }

    fn send(&mut self, shard: &mut Shard, now: Instant, due: &[ConnId]) {
        let sends = due.iter().map(|&id| (self.sockets.open(id).socket.stream.as_raw_fd(), send_slices(shard, id)));
        self.ring.send_all(sends, &mut self.send_results);
        for (&id, (offered, result)) in due.iter().zip(self.send_results.drain(..)) {
            let sent = sent(result, offered);
            let watched = self.sockets.open(id);
            if matches!(sent, Sent::Full(_)) && !std::mem::replace(&mut watched.awaits_writable, true) {
                self.ring.watch(
                    watched.socket.stream.as_raw_fd(),
                    libc::POLLOUT,
                    watched.tag(id, Operation::Writable).pack(),
                );
            }
            shard.handle_sent(now, id, sent);
        }
        // Receives start only now, once the shard has released the large buffers that it borrowed.
        self.arm(shard);
    }

    fn socket(&mut self, id: ConnId) -> &Socket {
        &self.sockets.open(id).socket
    }

    fn resume_input(&mut self, id: ConnId) {
        let watched = self.sockets.open(id);
        if watched.reading == Reading::Paused {
            watched.queue(id, &mut self.unarmed);
        }
    }

    fn close(&mut self, id: ConnId) {
        let watched = self.sockets.remove(id);
        // An operation in flight would keep the socket open.
        if let Reading::Armed(size) = watched.reading {
            self.ring.cancel(watched.tag(id, Operation::Received(size)).pack());
        }
        if watched.awaits_writable {
            self.ring.cancel(watched.tag(id, Operation::Writable).pack());
        }
        self.ring.close(watched.socket.stream.into());
    }

    fn start_on_file(&mut self, context: RequestContext, request: Request) -> Option<(RequestContext, Request)> {
        self.file_ops.start(&mut self.ring, context, request)
    }

    fn poll_file(&mut self) -> Option<(RequestContext, Attempt)> {
        self.file_ops.poll()
    }

    fn has_news(&self) -> bool {
        self.ring.has_completions() || self.unarmed.iter().any(|queue| !queue.is_empty())
    }

    async fn wait(&mut self, timeout: Option<Duration>) {
        if let Some(timeout) = timeout.filter(|&timeout| timeout <= PARK_AFTER) {
            self.ring.wait(timeout);
        } else if !self.ring.wait(PARK_AFTER) {
            if !self.ring.set_signalling(true) {
                self.signal.wait(timeout.map_or(PARK_MAX, |timeout| timeout - PARK_AFTER)).await;
            }
            self.ring.set_signalling(false);
        }
    }
}
