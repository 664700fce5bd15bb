//! Accepts connections on a thread of its own.
//!
//! When memory or the descriptors for connections run out, it pauses: clients wait in the listener's backlog and nothing spins.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tracing::warn;

use super::adopter::Adopter;
use crate::base::log_throttle::LogThrottle;
use crate::driver::descriptors::DescriptorBudget;
use crate::driver::mailbox::{Command, Waker};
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

struct AcceptLoop(Arc<Adopter>);

impl Acceptor {
    pub fn start(listeners: Vec<Listener>, adopter: &Arc<Adopter>) -> io::Result<Self> {
        listeners.iter().try_for_each(|listener| listener.socket.set_nonblocking(true))?;
        if let Some(listener) = listeners.iter().find(|listener| listener.listener_kind == ListenerKind::WebSocket)
            && let Some(address) = listener.socket.local_addr()?.as_socket()
        {
            _ = adopter.shards.shared.websocket_port.set(address.port());
        }
        let accept_loop = AcceptLoop(Arc::clone(adopter));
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
    fn run(self, listeners: &[Listener], stop: &Waker) {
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

    fn accept(&self, listener: &Listener) -> io::Result<()> {
        let shard = self.0.pick_shard()?;
        let settings = self.0.shards.shared.settings();
        DescriptorBudget::now(settings.config.jetstream.is_some()).check_client_connection(&listener.socket)?;
        let (stream, address) = listener.socket.accept()?;
        if listener.listener_kind != ListenerKind::Unix {
            // This fails only for a client that has already gone, which the shard finds out by itself.
            _ = stream.set_tcp_nodelay(true);
        }
        stream.set_nonblocking(true)?;
        let address = address.as_socket().unwrap_or(LOCAL_ADDRESS);
        self.0.hand_over(shard, (stream, address), listener.listener_kind, Command::Adopt);
        Ok(())
    }
}

fn is_routine(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted | ErrorKind::ConnectionAborted)
}
