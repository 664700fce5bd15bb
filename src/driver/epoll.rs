//! The driver for machines where io_uring is missing or forbidden: edge-triggered epoll and plain system calls.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, Read};

use std::os::fd::{AsFd, AsRawFd};
use std::pin::pin;
use std::task::{self, Context};
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use socket2::SockRef;
use tracing::warn;

use super::clocks::time_of_day;
use super::mailbox::Waker;
use super::net::read_splitter::ReadSplitter;
use super::net::reads::{PADDING_BYTES_MAX, padding};
use super::net::sends::{SEND_SLICES_MAX, send_slices, sent};
use super::net::socket::Socket;
use super::turn::{Activity, Io, Sockets, Turns};
use crate::base::ids::ConnId;
use crate::config::Tuning;
use crate::shard::{Sent, Shard};

const WAKER: Token = Token(usize::MAX);
const EVENTS_PER_TURN_MAX: usize = 1024;
/// Once a turn has read this much, it reads no further connection. Those that are left go first in the next turn.
const TURN_BYTES_ENOUGH: usize = 1 << 20;

pub struct Epoll {
    poll: Poll,
    events: Events,
    sockets: Sockets<Watched>,
    /// The sockets that may have input, each listed once. epoll reports an edge only once, so a socket stays listed
    /// until a read drains it.
    readable: VecDeque<ConnId>,
    buffer: Box<[u8]>,
}

struct Watched {
    socket: Socket,
    is_listed: bool,
    /// The client has closed its side. The end of input follows any unread bytes, and no further edge will report it.
    is_ending: bool,
    splitter: ReadSplitter,
}

impl Epoll {
    pub fn new(waker: &Waker) -> io::Result<Self> {
        let poll = Poll::new()?;
        poll.registry().register(&mut SourceFd(&waker.as_fd().as_raw_fd()), WAKER, Interest::READABLE)?;
        Ok(Self {
            poll,
            events: Events::with_capacity(EVENTS_PER_TURN_MAX),
            sockets: Sockets::new(),
            readable: VecDeque::new(),
            buffer: vec![0; PADDING_BYTES_MAX + Tuning::READ_BUDGET_MAX].into(),
        })
    }

    pub fn run(mut self, turns: Turns) {
        let finished = pin!(turns.run(&mut self)).poll(&mut Context::from_waker(task::Waker::noop()));
        assert!(finished.is_ready(), "this driver waits by blocking");
    }

    fn poll(&mut self, timeout: Option<Duration>) {
        if let Err(error) = self.poll.poll(&mut self.events, timeout) {
            assert_eq!(error.kind(), ErrorKind::Interrupted, "epoll_wait failed: {error}");
        }
    }

    /// Returns how many bytes it read.
    fn read(&mut self, shard: &mut Shard, now: Instant, id: ConnId) -> usize {
        let watched = self.sockets.open(id);
        watched.is_listed = false;
        if !shard.wants_input(id) {
            return 0;
        }
        let start = padding(self.buffer.as_ptr());
        let is_stamped = watched.socket.follow_timestamps(shard.wants_kernel_time(id));
        let len_max = watched.splitter.next_len().filter(|_| is_stamped).unwrap_or(shard.read_budget());
        let buffer = &mut self.buffer[start..][..len_max];
        let read = if is_stamped {
            watched.socket.read_stamped(buffer)
        } else {
            watched.socket.stream.read(buffer).map(|len| (len, None))
        };
        match read {
            Ok((len @ 1.., received)) => {
                watched.splitter.note_read(len, || received.map(|at| time_of_day().saturating_sub(at)));
                shard.handle_kernel_time(received);
                shard.handle_input(now, id, &buffer[..len]);
                if len == buffer.len() || watched.is_ending {
                    watched.list(id, &mut self.readable);
                }
                return len;
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) if error.kind() == ErrorKind::Interrupted => watched.list(id, &mut self.readable),
            Ok((0, _)) | Err(_) => shard.handle_input_end(now, id),
        }
        0
    }
}

impl Watched {
    fn list(&mut self, id: ConnId, readable: &mut VecDeque<ConnId>) {
        if !std::mem::replace(&mut self.is_listed, true) {
            readable.push_back(id);
        }
    }
}

impl Io for Epoll {
    fn adopt(&mut self, shard: &mut Shard, now: Instant, id: ConnId, mut socket: Socket) {
        socket.follow_timestamps(shard.wants_kernel_time(id));
        let interest = Interest::READABLE | Interest::WRITABLE;
        let watch =
            self.poll.registry().register(&mut SourceFd(&socket.stream.as_raw_fd()), Token(id.index()), interest);
        self.sockets.insert(id, Watched { socket, is_listed: false, is_ending: false, splitter: ReadSplitter::new() });
        if let Err(error) = watch {
            warn!("Closing a new connection that epoll cannot watch: {error}");
            shard.handle_sent(now, id, Sent::Failed(error.kind()));
            shard.handle_input_end(now, id);
        }
    }

    fn receive(&mut self, shard: &mut Shard, now: Instant) -> Activity {
        if self.events.is_empty() {
            self.poll(Some(Duration::ZERO));
        }
        let mut activity = Activity::default();
        for event in &self.events {
            if event.token() == WAKER {
                activity.was_woken = true;
                continue;
            }
            let id = ConnId(event.token().0 as u32);
            // A descriptor that a forked child still holds can report after it was closed here.
            let Some(watched) = self.sockets.get_mut(id) else { continue };
            watched.is_ending |= event.is_read_closed() || event.is_error();
            if event.is_readable() || watched.is_ending {
                watched.list(id, &mut self.readable);
            }
            if event.is_writable() {
                shard.handle_writable(id);
            }
        }
        self.events.clear();
        let mut turn_bytes = 0;
        for _ in 0..self.readable.len() {
            let id = self.readable.pop_front().expect("counted above");
            activity.from_sockets = true;
            turn_bytes += self.read(shard, now, id);
            if turn_bytes >= TURN_BYTES_ENOUGH {
                break;
            }
        }
        activity
    }

    fn send(&mut self, shard: &mut Shard, now: Instant, due: &[ConnId]) {
        for &id in due {
            let mut slices = [IoSlice::new(&[]); SEND_SLICES_MAX];
            let count =
                slices.iter_mut().zip(send_slices(shard, id)).map(|(to, from)| *to = IoSlice::new(from)).count();
            let socket = SockRef::from(&self.sockets.open(id).socket.stream);
            let result = match &slices[..count] {
                [only] => socket.send_with_flags(only, libc::MSG_NOSIGNAL),
                several => socket.send_vectored_with_flags(several, libc::MSG_NOSIGNAL),
            };
            let offered = slices[..count].iter().map(|slice| slice.len()).sum();
            shard.handle_sent(now, id, sent(result, offered));
        }
    }

    fn socket(&mut self, id: ConnId) -> &Socket {
        &self.sockets.open(id).socket
    }

    fn resume_input(&mut self, id: ConnId) {
        self.sockets.open(id).list(id, &mut self.readable);
    }

    fn close(&mut self, id: ConnId) {
        if self.sockets.remove(id).is_listed {
            self.readable.retain(|&listed| listed != id);
        }
    }

    fn has_news(&self) -> bool {
        !self.readable.is_empty()
    }

    async fn wait(&mut self, timeout: Option<Duration>) {
        self.poll(timeout);
    }
}
