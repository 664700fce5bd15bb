//! Accepts connections on a thread of its own, and gives each to the shard that has the fewest.
//!
//! When memory or the descriptors for connections run out, it pauses: clients wait in the listener's backlog and nothing spins.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tracing::warn;

use super::connection_counts::ConnectionCounts;
use super::socket::Socket;
use crate::base::ids::ClientId;
use crate::base::log_throttle::LogThrottle;
use crate::base::permits::ConnectionPermits;
use crate::driver::descriptors::DescriptorBudget;
use crate::driver::mailbox::{Command, Waker};
use crate::driver::remote::Remote;
use crate::driver::shard_threads::ShardThreads;
use crate::shard::NewConnection;
use crate::transport::ListenerKind;

const PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
/// A client on a Unix socket has no address, and is on this machine.
const LOCAL_ADDRESS: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

pub struct Listener {
    pub socket: socket2::Socket,
    pub listener_kind: ListenerKind,
}

/// The thread that accepts connections. Dropping this closes the listeners.
pub struct Acceptor {
    stop: Arc<Waker>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

struct AcceptLoop {
    shards: Remote,
    counts: Arc<ConnectionCounts>,
    permits: ConnectionPermits,
    last_client: u64,
}

impl Acceptor {
    pub fn start(listeners: Vec<Listener>, shard_threads: &ShardThreads) -> io::Result<Self> {
        listeners.iter().try_for_each(|listener| listener.socket.set_nonblocking(true))?;
        let shards = shard_threads.remote();
        if let Some(listener) = listeners.iter().find(|listener| listener.listener_kind == ListenerKind::WebSocket)
            && let Some(address) = listener.socket.local_addr()?.as_socket()
        {
            _ = shards.shared.websocket_port.set(address.port());
        }
        let counts = ConnectionCounts::new(shards.mailboxes.len());
        let accept_loop = AcceptLoop { counts, shards, permits: ConnectionPermits::default(), last_client: 0 };
        let stop = Arc::new(Waker::new()?);
        let stopped = Arc::clone(&stop);
        let thread = thread::Builder::new()
            .name("corelay-accept".into())
            .spawn(move || accept_loop.run(&listeners, &stopped))?;
        Ok(Self { stop, thread: Mutex::new(Some(thread)) })
    }

    /// Closes the listeners, so that new clients are refused once this returns. Open connections carry on.
    pub fn stop(&self) {
        self.stop.wake();
        self.thread.lock().expect("a panic aborts").take().map(JoinHandle::join);
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        self.stop();
    }
}

impl AcceptLoop {
    fn run(mut self, listeners: &[Listener], stop: &Waker) {
        let mut watched = vec![PollFd::new(stop, PollFlags::IN)];
        watched.extend(listeners.iter().map(|listener| PollFd::new(&listener.socket, PollFlags::IN)));
        let mut warnings = LogThrottle::default();
        let mut is_paused = false;
        loop {
            // An interrupted wait can be treated as a finished one, since the listeners are non-blocking.
            _ = if is_paused { poll(&mut watched[..1], Some(&PAUSE)) } else { poll(&mut watched, None) };
            if !watched[0].revents().is_empty() {
                return;
            }
            let ready = listeners.iter().zip(&watched[1..]).filter(|(_, watch)| !watch.revents().is_empty());
            let failure =
                ready.filter_map(|(listener, _)| self.accept(listener).err()).find(|error| !is_routine(error));
            is_paused = failure.is_some();
            if let Some(error) = failure
                && warnings.allows(Instant::now())
            {
                warn!("Accepting connections is paused until it works again: {error}");
            }
        }
    }

    fn accept(&mut self, listener: &Listener) -> io::Result<()> {
        let shard = self.counts.emptiest().ok_or_else(|| io::Error::other("every shard is full"))?;
        let settings = self.shards.shared.settings();
        DescriptorBudget::now(settings.config.jetstream.is_some()).check_client_connection(&listener.socket)?;
        let (stream, address) = listener.socket.accept()?;
        if listener.listener_kind != ListenerKind::Unix {
            // This fails only for a client that has already gone, which the shard finds out by itself.
            _ = stream.set_tcp_nodelay(true);
        }
        stream.set_nonblocking(true)?;
        self.last_client += 1;
        let counted = self.counts.counted(shard);
        let new_connection = NewConnection {
            client: ClientId(self.last_client),
            address: address.as_socket().unwrap_or(LOCAL_ADDRESS),
            listener_kind: listener.listener_kind,
            permit: self.permits.take(settings.config.limits.max_connections),
        };
        self.shards.mailboxes[shard.index()].send(Command::Adopt(Socket::new(stream, Some(counted)), new_connection));
        Ok(())
    }
}

fn is_routine(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted | ErrorKind::ConnectionAborted)
}
