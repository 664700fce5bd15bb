//! Accepts connections on a thread of its own, and gives each to the shard that has the fewest.
//!
//! When descriptors or memory run out, it pauses: clients wait in the listener's backlog and nothing spins.

use std::io::{self, ErrorKind};
use std::net::TcpListener;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tracing::warn;

use super::census::Census;
use super::fleet::Fleet;
use super::mailbox::{Bell, Command, Mailbox};
use super::socket::Socket;
use crate::ids::ClientId;
use crate::shard::Arrival;
use crate::transport::Entrance;

const PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// Dropping it closes the listener.
pub struct Acceptor {
    stop: Arc<Bell>,
    thread: Option<JoinHandle<()>>,
}

struct Dealer {
    listener: TcpListener,
    mailboxes: Arc<[Mailbox]>,
    census: Arc<Census>,
    last_client: u64,
}

impl Acceptor {
    pub fn start(listener: TcpListener, fleet: &Fleet, max_connections: usize) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let mailboxes = fleet.mailboxes();
        let census = Census::new(mailboxes.len(), max_connections);
        let dealer = Dealer { listener, mailboxes, census, last_client: 0 };
        let stop = Arc::new(Bell::new()?);
        let stopped = Arc::clone(&stop);
        let thread = thread::Builder::new().name("corelay-accept".into()).spawn(move || dealer.run(&stopped))?;
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        self.stop.ring();
        self.thread.take().map(JoinHandle::join);
    }
}

impl Dealer {
    fn run(mut self, stop: &Bell) {
        let mut warned_at: Option<Instant> = None;
        let mut is_paused = false;
        loop {
            let mut watched = [PollFd::new(stop, PollFlags::IN), PollFd::new(&self.listener, PollFlags::IN)];
            // An interrupted wait is as good as a finished one: the listener does not block.
            _ = if is_paused { poll(&mut watched[..1], Some(&PAUSE)) } else { poll(&mut watched, None) };
            if !watched[0].revents().is_empty() {
                return;
            }
            let failure = self.accept().err().filter(|error| !is_routine(error));
            is_paused = failure.is_some();
            if let Some(error) = failure
                && warned_at.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL)
            {
                warn!("Accepting connections is paused until it works again: {error}");
                warned_at = Some(Instant::now());
            }
        }
    }

    fn accept(&mut self) -> io::Result<()> {
        let shard = self.census.emptiest().ok_or_else(|| io::Error::other("every shard is full"))?;
        let (stream, peer) = self.listener.accept()?;
        // This fails only for a client that has already gone, which the shard finds out by itself.
        _ = stream.set_nodelay(true);
        stream.set_nonblocking(true)?;
        self.last_client += 1;
        let seat = self.census.seat(shard);
        let arrival = Arrival {
            client: ClientId(self.last_client),
            peer,
            entrance: Entrance::Tcp,
            is_admitted: seat.is_admitted,
        };
        self.mailboxes[shard.index()]
            .send(Command::Adopt(Socket { stream: stream.into(), _seat: Some(seat) }, arrival));
        Ok(())
    }
}

fn is_routine(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted | ErrorKind::ConnectionAborted)
}
