//! A running broker: a listener, and the shards behind it.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use rustix::process::Resource;
use tracing::{info, warn};

use super::advice;
use super::endpoints::endpoints;
use super::listener::{self, Addresses};
use super::machine::{Machine, Plan, raise_limit};
use super::storage::{Storage, Watcher};
use crate::base::cpu_list;
use crate::config::{Config, ConfigError, IoMode};
use crate::driver::{Acceptor, Adopter, Kind, Linker, Placement, Remote, ShardThreads, Workers};
use crate::monitor::Monitor;
use crate::protocol::ServerInfo;
use crate::rings::RingLimits;
use crate::shard::{self, ClientHandle, DisconnectCause, Shared};
use crate::transport::{ListenerKind, Transports};

/// Why a broker did not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// The settings contradict each other or are out of range.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The CPUs that were asked for cannot be had.
    #[error("{0}")]
    Cpus(String),
    /// The listener could not be opened.
    #[error("cannot listen on {0}: {1}")]
    Listen(String, io::Error),
    /// io_uring was demanded, and does not work here.
    #[error("cannot use io_uring: {}", uring_trouble(.0))]
    Uring(io::Error),
    /// JetStream's directory cannot be used, for the reason given.
    #[error("cannot use the store in {0}: {1}")]
    Store(String, String),
    /// A certificate or key cannot be used, for the reason given.
    #[error("{0}")]
    Tls(String),
    /// The threads could not be started.
    #[error("cannot start the shards: {0}")]
    Threads(io::Error),
}

/// A running broker. Dropping it stops it, as [`Broker::shutdown`] does.
pub struct Broker {
    // Fields drop in order: no connection may arrive once the shards are closing.
    pub(super) acceptor: Acceptor,
    /// For routes and gateways, which a lame duck still takes.
    _link_acceptor: Option<Acceptor>,
    _linker: Linker,
    pub(super) monitor: Monitor,
    /// Set once JetStream has been on.
    pub(super) watcher: OnceLock<Watcher>,
    _shard_threads: ShardThreads,
    pub(super) addresses: Addresses,
    pub(super) remote: Remote,
    /// Held for the whole of a reload.
    pub(super) reloading: Mutex<()>,
}

impl Broker {
    /// Starts a broker, which is listening when this returns. It logs through `tracing`, and raises the process's soft
    /// limits on open files and locked memory to the hard ones.
    pub fn start(config: &Config) -> Result<Self, StartError> {
        config.validate()?;
        let plan = Machine::detect().plan(&config.runtime).map_err(StartError::Cpus)?;
        let open_files_max = raise_limit(Resource::Nofile);
        raise_limit(Resource::Memlock);
        let (addresses, listeners) = Addresses::open(config)?;
        let monitor_port = listener::open_monitor_port(config)?;

        let transports = Transports::load(config).map_err(StartError::Tls)?;
        let info = server_info(config, nkeys::KeyPair::new_server().public_key(), addresses.tcp.port());
        let shards = plan.placement.cpus.len();
        let found = config.jetstream.as_ref().map(|settings| Storage::open(settings, config, shards));
        let (storage, opened) = found.transpose()?.unzip();
        let store = opened.zip(storage.as_ref().map(|storage| storage.capacity));
        let workers = storage.as_ref().map(|storage| Arc::clone(&storage.workers));
        let shared = Shared::with_streams(
            (config, info.clone(), transports),
            shards,
            RingLimits::for_max_pending(config.limits.max_pending),
            store,
        );
        let (shard_threads, kind) = start_shards(config.runtime.io, &plan.placement, &shared, workers)?;
        let websocket_port = addresses.websocket.map(|address| address.port());
        let monitor =
            Monitor::start(shard_threads.remote(), monitor_port, websocket_port).map_err(StartError::Threads)?;
        shared.cluster.change(|topology| topology.start(Instant::now(), endpoints(config, &addresses)));
        let adopter = Adopter::new(shard_threads.remote());
        let (link_listeners, listeners): (Vec<_>, _) = listeners
            .into_iter()
            .partition(|it| matches!(it.listener_kind, ListenerKind::Route | ListenerKind::Gateway));
        let acceptor = Acceptor::start(listeners, &adopter).map_err(StartError::Threads)?;
        let link_acceptor = (!link_listeners.is_empty()).then(|| Acceptor::start(link_listeners, &adopter));
        let link_acceptor = link_acceptor.transpose().map_err(StartError::Threads)?;

        info!("Starting corelay {}", env!("CARGO_PKG_VERSION"));
        info!("  Name:     {}", info.server_name);
        info!("  ID:       {}", info.server_id);
        config.links.cluster_name.iter().for_each(|name| info!("  Cluster:  {name}"));
        log_plan(&plan, kind);
        info!("  Files:    {} open at most", open_files_max.map_or("any number".into(), |max| max.to_string()));
        let mut watcher = OnceLock::new();
        if let (Some(storage), Some(settings), Some(service)) = (storage, &config.jetstream, shared.jetstream.get()) {
            storage.log(settings);
            watcher = storage.watch(Arc::clone(service), shard_threads.remote())?.into();
        }
        monitor.local_addr().inspect(|address| listener::log_monitor_port(config, address.port()));
        addresses.log(config);
        advice::log(&shared.settings(), &addresses);
        let linker = Linker::start(adopter).map_err(StartError::Threads)?;
        info!("Server is ready");
        Ok(Self {
            acceptor,
            _link_acceptor: link_acceptor,
            _linker: linker,
            monitor,
            remote: shard_threads.remote(),
            watcher,
            _shard_threads: shard_threads,
            addresses,
            reloading: Mutex::default(),
        })
    }

    /// Where clients connect.
    pub fn local_addr(&self) -> SocketAddr {
        self.addresses.tcp
    }

    /// Where the HTTP endpoints are, if the config asks for them.
    pub fn monitor_addr(&self) -> Option<SocketAddr> {
        self.monitor.local_addr()
    }

    /// Delivers what has been read, flushes output, closes every connection and waits for the broker's threads.
    pub fn shutdown(self) {}

    pub(super) fn clients(&self) -> Vec<ClientHandle> {
        self.remote.ask(|_| shard::list_clients()).concat()
    }

    pub(super) fn disconnect(&self, clients: &[ClientHandle], why: DisconnectCause) {
        self.remote.ask(|id| shard::disconnect(clients.iter().filter(|one| one.shard == id).copied().collect(), why));
    }
}

pub(super) fn server_info(config: &Config, server_id: String, port: u16) -> ServerInfo {
    let (host, advertised_port) = config.client_advertise.clone().unwrap_or_else(|| (config.host.clone(), None));
    ServerInfo {
        server_name: config.server_name.clone().unwrap_or_else(|| server_id.clone()),
        server_id,
        host,
        port: advertised_port.unwrap_or(port),
        headers: !config.limits.no_header_support,
        max_payload: config.limits.max_payload,
        jetstream: config.jetstream.is_some(),
        domain: config.jetstream.as_ref().and_then(|settings| settings.domain.clone()),
    }
}

fn start_shards(
    mode: IoMode,
    placement: &Placement,
    shared: &Arc<Shared>,
    workers: Option<Arc<Workers>>,
) -> Result<(ShardThreads, Kind), StartError> {
    if mode != IoMode::Epoll {
        match ShardThreads::start(Kind::Uring, placement, shared, workers.clone()) {
            Ok(shard_threads) => return Ok((shard_threads, Kind::Uring)),
            Err(error) if mode == IoMode::Uring => return Err(StartError::Uring(error)),
            Err(error) => warn!("Using epoll, because io_uring cannot be used: {}", uring_trouble(&error)),
        }
    }
    Ok((ShardThreads::start(Kind::Epoll, placement, shared, workers).map_err(StartError::Threads)?, Kind::Epoll))
}

fn uring_trouble(error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => {
            format!("{error}; a seccomp filter, kernel.io_uring_disabled or the kernel's build forbids it")
        }
        Some(libc::ENOMEM) => format!("{error}; raise the limit on locked memory (ulimit -l), or run fewer shards"),
        _ => error.to_string(),
    }
}

fn log_plan(Plan { placement, no_spin_because }: &Plan, kind: Kind) {
    info!("  Shards:   {} on CPUs {}", placement.cpus.len(), cpu_list::format(&placement.cpus));
    info!("  I/O:      {}", if kind == Kind::Uring { "uring" } else { "epoll" });
    match no_spin_because {
        Some(reason) => info!("  Spin:     off, because {reason}"),
        None if placement.spin.is_zero() => info!("  Spin:     off"),
        None => info!("  Spin:     {:?}", placement.spin),
    }
}
