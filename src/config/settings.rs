//! The settings themselves, with nats-server's names and defaults.

use std::path::PathBuf;
use std::time::Duration;

use super::access::Access;
use super::jetstream::JetStream;
use super::listeners::Listeners;

/// Everything that a broker needs to start.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// The address or host name to listen on.
    pub host: String,
    /// The port to listen on; 0 takes any free one.
    pub port: u16,
    /// The name in INFO; the server's id stands in for a missing one.
    pub server_name: Option<String>,
    /// The host, and optionally the port, that INFO names in place of the listener's.
    pub client_advertise: Option<(String, Option<u16>)>,
    /// Where the `corelay` binary writes its process id.
    pub pid_file: Option<PathBuf>,
    /// What one connection, or all of them together, may use.
    pub limits: Limits,
    /// Streams and consumers, which are off unless this is given.
    pub jetstream: Option<JetStream>,
    /// Threads and I/O.
    pub runtime: Runtime,
    /// What is logged, and where.
    pub logging: Logging,
    pub(crate) access: Access,
    pub(crate) listeners: Listeners,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            host: "0.0.0.0".into(),
            port: 4222,
            server_name: None,
            client_advertise: None,
            pid_file: None,
            limits: Limits::default(),
            jetstream: None,
            runtime: Runtime::default(),
            logging: Logging::default(),
            access: Access::default(),
            listeners: Listeners::default(),
        }
    }
}

/// What clients may use.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Limits {
    /// Bytes in one message, headers included.
    pub max_payload: usize,
    /// Bytes of arguments on one control line.
    pub max_control_line: usize,
    /// Bytes that may wait for one connection before it is cut off as a slow consumer.
    pub max_pending: usize,
    /// How long a connection may leave waiting output untaken.
    pub write_deadline: Duration,
    /// Connections at once; 0 refuses every client.
    pub max_connections: usize,
    /// Subscriptions on one connection.
    pub max_subscriptions: Option<usize>,
    /// Tokens in a subscription's subject.
    pub max_subscription_tokens: Option<usize>,
    /// The time between PINGs to a quiet client.
    pub ping_interval: Duration,
    /// Unanswered PINGs after which a client is stale.
    pub ping_max: u32,
    /// Withholds header support from clients.
    pub no_header_support: bool,
    /// Never pauses publishers for a subscriber that falls behind.
    pub no_fast_producer_stall: bool,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_payload: 1 << 20,
            max_control_line: 4096,
            max_pending: 64 << 20,
            write_deadline: Duration::from_secs(10),
            max_connections: 64 << 10,
            max_subscriptions: None,
            max_subscription_tokens: None,
            ping_interval: Duration::from_secs(120),
            ping_max: 2,
            no_header_support: false,
            no_fast_producer_stall: false,
        }
    }
}

/// corelay's own settings. Whatever is `None` is chosen at start-up to suit the machine.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Runtime {
    /// How many shards run; one per CPU unless given.
    pub shards: Option<usize>,
    /// The CPUs that shards are pinned to, in turn; the affinity mask unless given.
    pub cpus: Option<Vec<usize>>,
    /// Which driver does the I/O.
    pub io: IoMode,
    /// How long a shard polls after activity before it sleeps.
    pub spin: Option<Duration>,
}

impl Runtime {
    /// Each pair of shards has two rings, so their memory grows with the square of this.
    pub const SHARDS_MAX: usize = 256;
}

/// Which driver does the I/O.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum IoMode {
    /// io_uring where it works, and epoll elsewhere.
    #[default]
    Auto,
    /// io_uring, or no start.
    Uring,
    /// epoll.
    Epoll,
}

/// What is logged, and where.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Logging {
    /// Logs connections as they come and go.
    pub debug: bool,
    /// Logs every operation.
    pub trace: bool,
    /// Traces messages' headers but not their payloads.
    pub trace_headers: bool,
    /// Bytes of each message that a trace shows; all of them unless given.
    pub max_traced_msg_len: Option<usize>,
    /// Starts each line with the time.
    pub logtime: bool,
    /// Gives that time in UTC.
    pub logtime_utc: bool,
    /// The file to append to in place of standard error.
    pub file: Option<PathBuf>,
}

impl Default for Logging {
    fn default() -> Self {
        Self {
            debug: false,
            trace: false,
            trace_headers: false,
            max_traced_msg_len: None,
            logtime: true,
            logtime_utc: false,
            file: None,
        }
    }
}
