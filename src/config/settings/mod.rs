//! The settings themselves, with nats-server's names and defaults.

pub mod access;
pub mod jetstream;
pub mod link_url;
pub mod links;
pub mod listeners;
pub mod tuning;
pub mod validate;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use self::access::Access;
use self::jetstream::JetStream;
use self::links::Links;
use self::listeners::Listeners;

/// As a host, this is the loopback address of both families, whatever a resolver says.
pub(crate) const LOOPBACK_HOST: &str = "localhost";
/// As a host, this is every address of both families.
pub(super) const ANY_HOST: &str = "0.0.0.0";

/// Everything that a broker needs to start.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// The address or host name to listen on. The default is `localhost`, which is the loopback address of both IPv4
    /// and IPv6, and `0.0.0.0` is every address. A config file that names no host gives `0.0.0.0`.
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
    pub(crate) links: Links,
    /// The time in which lame duck mode closes every connection, the grace period included.
    pub(crate) lame_duck_duration: Duration,
    /// The time before it closes the first.
    pub(crate) lame_duck_grace_period: Duration,
    /// Where the `corelay` binary writes the addresses that it listens on.
    pub(crate) ports_file_dir: Option<PathBuf>,
    /// In lower case, each once.
    pub(crate) server_tags: Vec<String>,
    pub(crate) server_metadata: BTreeMap<String, String>,
    /// The file that these settings were read from.
    pub(crate) file: Option<ConfigFile>,
    /// Lines to log as warnings when these settings take effect.
    pub(crate) warnings: Vec<String>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            host: LOOPBACK_HOST.into(),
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
            links: Links::default(),
            lame_duck_duration: Duration::from_secs(120),
            lame_duck_grace_period: Duration::from_secs(10),
            ports_file_dir: None,
            server_tags: Vec::new(),
            server_metadata: BTreeMap::new(),
            file: None,
            warnings: Vec::new(),
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct ConfigFile {
    /// As it was given.
    pub path: PathBuf,
    /// `sha256:` and the hash of what it says, with includes and variables resolved and comments left out.
    pub digest: String,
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
    /// What becomes of a connection that misses `write_deadline`.
    pub(crate) write_timeout: WriteTimeout,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum WriteTimeout {
    /// It goes once it has taken nothing for that long.
    #[default]
    Default,
    /// It goes unless all that waited has left by then.
    Close,
    /// It stays for as long as it takes some output within each deadline, and keeps within `max_pending`.
    Retry,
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
            write_timeout: WriteTimeout::Default,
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
    /// The sizes inside a shard.
    pub tuning: super::Tuning,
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
    /// Traces the system account's traffic too.
    pub(crate) trace_verbose: bool,
    /// The size at which `file` is renamed and begun anew.
    pub(crate) file_bytes_max: Option<u64>,
    /// How many files are kept then, the current one included; all unless given.
    pub(crate) files_max: Option<usize>,
    /// Logs to the local syslog, unless `file` or `remote_syslog` is given.
    pub(crate) syslog: bool,
    /// Logs to this one, unless `file` is given.
    pub(crate) remote_syslog: Option<RemoteSyslog>,
    pub(crate) format: LogFormat,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum RemoteSyslog {
    /// At `host:port`.
    Udp(String),
    Tcp(String),
    Unix(PathBuf),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum LogFormat {
    #[default]
    Text,
    /// One object on each line.
    Json,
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
            trace_verbose: false,
            file_bytes_max: None,
            files_max: None,
            syslog: false,
            remote_syslog: None,
            format: LogFormat::Text,
        }
    }
}
