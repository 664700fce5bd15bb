//! What operators can see and ask for: the HTTP endpoints, and the system account's events and requests.
//!
//! None of it stalls a shard. Shards only copy out counters and facts, a slice in each turn; sorting, JSON and sockets
//! are the work of this module's threads, which sleep while nobody asks or listens.

mod clock;
mod http;
mod latency;
mod observer;
mod process;
mod prometheus;
mod reports;
mod system;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

#[cfg(feature = "fuzzing")]
pub use self::http::assert_requests_are_read_soundly;
use self::observer::Observer;
use self::system::System;
use crate::driver::{self, Remote};

/// Dropping it announces the shutdown, and waits until a shard has read that. So it must go before the shards do.
pub struct Monitor {
    observer: Arc<Observer>,
    _http: Option<http::Server>,
    /// `None` without a system account.
    system: Option<System>,
}

impl Monitor {
    /// The system account takes requests once this returns, and so do `listeners`, which share one port.
    pub fn start(remote: Remote, listeners: Vec<TcpListener>, websocket_port: Option<u16>) -> io::Result<Self> {
        let address = listeners.first().map(TcpListener::local_addr).transpose()?;
        let observer = Arc::new(Observer::new(remote, address, websocket_port));
        let system = observer.system_account().map(|_| System::start(&observer)).transpose()?;
        let http = address.map(|_| http::Server::start(&observer, listeners)).transpose()?;
        let monitor = Self { observer, _http: http, system };
        monitor.system.iter().for_each(System::follow_settings);
        Ok(monitor)
    }

    /// Where the HTTP endpoints are.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.observer.http_address
    }

    /// Call once new settings are in force everywhere: those who wait for a reload watch `config_load_time`.
    pub fn note_reload(&self) {
        self.system.iter().for_each(System::follow_settings);
        self.observer.note_reload();
    }

    /// Tells the system account, and fails health checks from now on.
    pub fn announce_lame_duck(&self) {
        self.observer.note_lame_duck();
        self.system.iter().for_each(System::announce_lame_duck);
    }

    /// Says what a `RELOAD` request does; without this it gets an error. `reload` runs on a thread that nothing
    /// waits for, and its error goes to the requester.
    pub fn on_reload_request(&self, reload: impl Fn() -> Result<(), String> + Send + 'static) {
        if let Some(system) = &self.system {
            system.on_reload_request(reload);
        }
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name(name.into()).spawn(|| driver::or_abort(work))
}
