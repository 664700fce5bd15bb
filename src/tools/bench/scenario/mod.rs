//! What a scenario is: a load to offer, how long to measure it, and optionally a sweep and a target.

mod builtin;
mod check;
mod file;
mod headers;
mod kind;
mod link;
mod overrides;
mod permissions;
mod stored;
mod sync_interval;

use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize};

pub use builtin::{all, select, text};
pub use file::load;
pub use headers::Headers;
pub use kind::Kind;
pub use link::Link;
pub use overrides::Overrides;
pub use permissions::{PREFIX_MARK, Permissions, Rules};
pub use sync_interval::SyncInterval;

use super::units::{Bytes, TimeSpan, from_text};

/// One scenario file. `docs/reference/bench.md` describes each key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Scenario {
    #[serde(skip)]
    pub name: String,
    pub description: String,
    pub kind: Kind,
    #[serde(rename(serialize = "duration_ns"))]
    pub duration: TimeSpan,
    #[serde(rename(serialize = "warmup_ns"))]
    pub warmup: TimeSpan,
    pub size: Bytes,
    /// With this, payloads are spread from `size` up to it, evenly on a logarithmic scale.
    pub size_max: Option<Bytes>,
    pub headers: Headers,
    /// The first tokens of every subject.
    pub prefix: String,
    /// The CPUs that `compare` gives the server; all of `--server-cpus` if absent.
    pub shards: Option<usize>,
    /// Whether every connection uses TLS, which `compare` configures.
    pub tls: bool,
    /// Of the user that `compare` configures.
    pub permissions: Option<Permissions>,
    /// Puts subscribers and responders on a second server, which `compare` joins to the first in this way.
    pub link: Option<Link>,

    /// Each has subjects and subscribers of its own.
    pub publishers: usize,
    /// For each publisher, or the consumers of each stream.
    pub subscribers: usize,
    /// Makes each subscriber a queue group of this many connections. A consumer is pulled from by as many.
    pub queue_members: Option<usize>,
    /// How many of the responders, or of the receiving connections of each publisher or stream, are slow.
    pub slow_workers: usize,
    /// What a slow worker spends on each message.
    #[serde(rename(serialize = "work_time_ns"))]
    pub work_time: TimeSpan,
    pub subjects: usize,
    pub literals: Option<usize>,
    pub wildcards: usize,
    /// Bytes on their way to subscribers, at which publishers wait.
    pub window: Bytes,
    /// Messages a second over all publishers. With a rate the run is open loop and times every message.
    pub rate: Option<u64>,
    pub arrivals: Arrivals,
    pub burst: u64,
    pub seed: u64,
    /// Inbox SUB/UNSUB pairs a second.
    pub churn: u64,
    /// Further subscribers that never read.
    pub frozen: usize,
    pub background: Option<Background>,

    /// Requesters, idle connections, or those that publish, put or get, which are dealt out to the streams in turn.
    pub connections: usize,
    pub responders: usize,

    /// Streams, or buckets. Each has subjects and consumers of its own.
    pub streams: usize,
    pub storage: Storage,
    /// Publishes, puts or gets that await their answer, on each connection.
    pub in_flight: u64,
    /// Whether each publish has a `Nats-Msg-Id`.
    pub ids: bool,
    /// What the streams together are filled with, before they are consumed or their server restarted.
    pub messages: u64,
    /// Messages that one pull asks for.
    pub batch: u64,
    /// Pulls that a connection has open at once.
    pub pulls: u64,
    /// For the config file that `compare` writes; each server's default if absent.
    pub sync_interval: Option<SyncInterval>,
    /// The most that a run may store.
    pub store_max: Bytes,

    pub sweep: Sweep,
    pub target: Target,
}

impl Default for Scenario {
    fn default() -> Self {
        Self {
            name: String::new(),
            description: String::new(),
            kind: Kind::PubSub,
            duration: TimeSpan::from_millis(1000),
            warmup: TimeSpan::from_millis(250),
            size: Bytes(128),
            size_max: None,
            headers: Headers::default(),
            prefix: "bench".into(),
            shards: None,
            tls: false,
            permissions: None,
            link: None,
            publishers: 1,
            subscribers: 1,
            queue_members: None,
            slow_workers: 0,
            work_time: TimeSpan::from_millis(1),
            subjects: 1,
            literals: None,
            wildcards: 0,
            window: Bytes(2 << 20),
            rate: None,
            arrivals: Arrivals::Constant,
            burst: 100,
            seed: 1,
            churn: 0,
            frozen: 0,
            background: None,
            connections: 1,
            responders: 1,
            streams: 1,
            storage: Storage::File,
            in_flight: 4000,
            ids: false,
            messages: 500_000,
            batch: 1000,
            pulls: 1,
            sync_interval: None,
            store_max: Bytes(2 << 30),
            sweep: Sweep::default(),
            target: Target::default(),
        }
    }
}

/// What a scenario's headline figure is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Measure {
    Throughput,
    Latency,
    Footprint,
    /// Messages into or out of a stream.
    Stream,
    Restart,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Arrivals {
    #[default]
    Constant,
    Poisson,
    Burst,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Storage {
    File,
    Memory,
}

/// Open-loop traffic beside the measured load. It is verified, but neither counted nor timed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Background {
    pub rate: u64,
    /// Each has a literal subscription.
    pub subjects: Option<usize>,
    pub size: Option<Bytes>,
    #[serde(default)]
    pub arrivals: Arrivals,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Sweep {
    pub rates: Vec<u64>,
    /// The report names the highest rate whose p99 is at most this.
    #[serde(rename(serialize = "p99_ns"))]
    pub p99: Option<TimeSpan>,
    /// `publishers` is multiplied by each of these, so that the load grows with the server.
    pub shards: Vec<usize>,
}

/// Ratios to the peer, except for `kept` and `cpu`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Target {
    /// At least this many times the messages per second of server CPU, without spinning.
    pub throughput: Option<f64>,
    /// At least this many times the wall-clock rate, on default settings.
    pub wall_clock: Option<f64>,
    /// At least this share of both those rates that the same server has without TLS and permissions.
    pub kept: Option<f64>,
    pub p50: Option<f64>,
    pub p99: Option<f64>,
    pub memory: Option<f64>,
    /// At most this many times the time to recover.
    pub restart: Option<f64>,
    /// At most this share of one core.
    pub cpu: Option<f64>,
}

impl Scenario {
    pub fn measure(&self) -> Measure {
        match self.kind {
            Kind::Idle => Measure::Footprint,
            _ if self.rate.is_some() || !self.sweep.rates.is_empty() => Measure::Latency,
            Kind::PubSub | Kind::Request => Measure::Throughput,
            Kind::Publish | Kind::Deliver | Kind::Consume | Kind::Put | Kind::Get => Measure::Stream,
            Kind::Restart => Measure::Restart,
        }
    }

    pub fn largest_size(&self) -> usize {
        self.size_max.unwrap_or(self.size).0
    }

    /// The mean payload size, rounded up.
    pub fn mean_size(&self) -> usize {
        let (least, most) = (self.size.0 as f64, self.largest_size() as f64);
        if most > least { ((most - least) / (most / least).ln()).ceil() as usize } else { self.size.0 }
    }

    /// How many messages an open-loop run schedules on average, in its warm-up and its measured time.
    pub fn messages_scheduled(&self) -> f64 {
        self.rate.unwrap_or(0) as f64 * (self.warmup.duration() + self.duration.duration()).as_secs_f64()
    }

    /// The connections that share one subscriber's or consumer's messages.
    pub fn member_count(&self) -> usize {
        self.queue_members.unwrap_or(1)
    }

    /// The connections that receive from one publisher or stream, or the responders.
    pub fn receiver_count(&self) -> usize {
        match self.kind {
            Kind::Request => self.responders,
            Kind::Deliver | Kind::Consume => self.subscribers * self.member_count(),
            Kind::PubSub => {
                let per_subscriber = usize::from(self.literal_count() > 0) + usize::from(self.wildcards > 0);
                self.subscribers * per_subscriber * self.member_count()
            }
            Kind::Idle | Kind::Publish | Kind::Restart | Kind::Put | Kind::Get => 0,
        }
    }

    /// For a scenario whose user has chosen its streams, and not its connections.
    fn give_each_stream_a_connection(&mut self) {
        if self.kind.takes("connections") {
            self.connections = self.connections.max(self.streams);
        }
    }

    /// Literal subscriptions for each subscriber: one per subject, unless wildcards cover them.
    pub fn literal_count(&self) -> usize {
        self.literals.unwrap_or(if self.wildcards == 0 { self.subjects } else { 0 })
    }

    /// The connections that one run opens.
    pub fn connection_count(&self) -> usize {
        match self.kind {
            Kind::Idle | Kind::Publish | Kind::Put | Kind::Get => self.connections,
            Kind::Restart => self.streams,
            Kind::Consume => self.streams * self.receiver_count(),
            Kind::Deliver => self.streams * (1 + self.receiver_count()),
            Kind::Request => self.connections + self.responders,
            Kind::PubSub => {
                self.publishers * (1 + self.receiver_count())
                    + self.frozen
                    + usize::from(self.churn > 0)
                    + 2 * usize::from(self.background.is_some())
            }
        }
    }

    /// The loads to run: one for each step of a sweep, or else the scenario itself.
    pub fn points(&self) -> Vec<Scenario> {
        let plain = Self { sweep: Sweep::default(), ..self.clone() };
        let rates = self.sweep.rates.iter().map(|&rate| Self { rate: Some(rate), ..plain.clone() });
        let shards = self.sweep.shards.iter().map(|&shards| Self {
            shards: Some(shards),
            publishers: self.publishers * shards,
            window: Bytes(self.window.0 * shards),
            ..plain.clone()
        });
        let points: Vec<_> = rates.chain(shards).collect();
        if points.is_empty() { vec![plain] } else { points }
    }

    pub fn is_secured(&self) -> bool {
        self.tls || self.permissions.is_some()
    }

    /// The same load without TLS and permissions.
    pub fn unsecured(&self) -> Self {
        Self { tls: false, permissions: None, ..self.clone() }
    }

    /// Whether `compare` writes its servers a config file.
    pub fn needs_config(&self) -> bool {
        self.kind.is_jetstream() || self.is_secured() || self.link.is_some()
    }

    /// Whether a relay that only copies one socket to others can carry this load.
    pub fn suits_relay(&self) -> bool {
        self.kind == Kind::PubSub
            && (self.publishers, self.subjects, self.wildcards, self.churn, self.frozen) == (1, 1, 0, 0, 0)
            && (self.size_max, self.queue_members, self.slow_workers) == (None, None, 0)
            && self.headers.is_empty()
            && self.background.is_none()
            && self.shards.is_none()
            && self.link.is_none()
            && !self.is_secured()
    }
}

impl FromStr for Storage {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "file" => Ok(Self::File),
            "memory" => Ok(Self::Memory),
            _ => Err(format!("{text:?} is not a kind of storage; use file or memory")),
        }
    }
}

impl FromStr for Arrivals {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "constant" => Ok(Self::Constant),
            "poisson" => Ok(Self::Poisson),
            "burst" => Ok(Self::Burst),
            _ => Err(format!("{text:?} is not a pattern of arrivals; use constant, poisson or burst")),
        }
    }
}

impl<'de> Deserialize<'de> for Storage {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        from_text(deserializer)
    }
}

impl<'de> Deserialize<'de> for Arrivals {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        from_text(deserializer)
    }
}
