//! What a scenario is: a load to offer, how long to measure it, and optionally a sweep and a target.

mod builtin;
mod check;
mod file;
mod overrides;
mod permissions;
mod sync_interval;

use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub use builtin::{all, select};
pub use file::load;
pub use overrides::Overrides;
pub use permissions::{PREFIX_MARK, Permissions, Rules};
pub use sync_interval::SyncInterval;

use super::units::{Bytes, TimeSpan, from_text};

/// What a stored message is taken to need beside its payload and the prefix: the rest of its subject, and its record.
const RECORD_OVERHEAD_BYTES: usize = 64;
/// What stands in place of the prefix in a bucket's subjects.
const BUCKET_PREFIX_BYTES: usize = "$KV.bench".len();
/// What its id adds to that.
const ID_OVERHEAD_BYTES: usize = 56;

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
    /// The first tokens of every subject.
    pub prefix: String,
    /// The CPUs that `compare` gives the server; all of `--server-cpus` if absent.
    pub shards: Option<usize>,
    /// Whether every connection uses TLS, which `compare` configures.
    pub tls: bool,
    /// Of the user that `compare` configures.
    pub permissions: Option<Permissions>,

    /// Each has subjects and subscribers of its own.
    pub publishers: usize,
    /// For each publisher.
    pub subscribers: usize,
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

    /// Requesters, or idle connections.
    pub connections: usize,
    pub responders: usize,

    /// Publishes, puts or gets that await their answer.
    pub in_flight: u64,
    /// Whether each publish has a `Nats-Msg-Id`.
    pub ids: bool,
    /// What a stream is filled with, before it is consumed or its server restarted.
    pub messages: u64,
    /// Messages that one pull asks for.
    pub batch: u64,
    /// Pulls that are open at once.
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
            prefix: "bench".into(),
            shards: None,
            tls: false,
            permissions: None,
            publishers: 1,
            subscribers: 1,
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

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    PubSub,
    Request,
    Idle,
    Publish,
    Consume,
    Restart,
    Put,
    Get,
}

impl Kind {
    const ALL: [Self; 8] =
        [Self::PubSub, Self::Request, Self::Idle, Self::Publish, Self::Consume, Self::Restart, Self::Put, Self::Get];

    pub fn name(self) -> &'static str {
        match self {
            Self::PubSub => "pubsub",
            Self::Request => "request",
            Self::Idle => "idle",
            Self::Publish => "js-publish",
            Self::Consume => "js-consume",
            Self::Restart => "js-restart",
            Self::Put => "kv-put",
            Self::Get => "kv-get",
        }
    }

    pub fn is_jetstream(self) -> bool {
        matches!(self, Self::Publish | Self::Consume | Self::Restart) || self.is_key_value()
    }

    pub fn is_key_value(self) -> bool {
        matches!(self, Self::Put | Self::Get)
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
            Kind::PubSub if self.rate.is_some() || !self.sweep.rates.is_empty() => Measure::Latency,
            Kind::PubSub | Kind::Request => Measure::Throughput,
            Kind::Publish | Kind::Consume | Kind::Put | Kind::Get => Measure::Stream,
            Kind::Restart => Measure::Restart,
        }
    }

    /// An estimate, on the high side, of the disk space that one message takes.
    fn record_bytes(&self) -> u64 {
        let prefix_bytes = if self.kind.is_key_value() { BUCKET_PREFIX_BYTES } else { self.prefix.len() };
        (self.size.0 + prefix_bytes + RECORD_OVERHEAD_BYTES + usize::from(self.ids) * ID_OVERHEAD_BYTES) as u64
    }

    /// How many messages fit in `store_max`. Reply subjects and ids number them in 32 bits.
    pub fn messages_max(&self) -> u64 {
        (self.store_max.0 as u64 / self.record_bytes()).min(u32::MAX.into())
    }

    /// What a stream is filled with, where that comes before the measurement.
    pub fn messages_filled(&self) -> u64 {
        if self.kind.is_key_value() { self.subjects as u64 } else { self.messages }
    }

    /// The disk space that one run may need.
    pub fn stored_bytes_max(&self) -> u64 {
        match self.kind {
            Kind::PubSub | Kind::Request | Kind::Idle => 0,
            Kind::Publish | Kind::Put => self.store_max.0 as u64,
            Kind::Consume | Kind::Restart | Kind::Get => self.messages_filled() * self.record_bytes(),
        }
    }

    /// Literal subscriptions for each subscriber: one per subject, unless wildcards cover them.
    pub fn literal_count(&self) -> usize {
        self.literals.unwrap_or(if self.wildcards == 0 { self.subjects } else { 0 })
    }

    /// The connections that one run opens.
    pub fn connection_count(&self) -> usize {
        match self.kind {
            Kind::Publish | Kind::Consume | Kind::Restart | Kind::Put | Kind::Get => 1,
            Kind::Idle => self.connections,
            Kind::Request => self.connections + self.responders,
            Kind::PubSub => {
                let per_subscriber = usize::from(self.literal_count() > 0) + usize::from(self.wildcards > 0);
                self.publishers * (1 + self.subscribers * per_subscriber)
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
        self.kind.is_jetstream() || self.is_secured()
    }

    /// Whether a relay that only copies one socket to others can carry this load.
    pub fn suits_relay(&self) -> bool {
        self.kind == Kind::PubSub
            && (self.publishers, self.subjects, self.wildcards, self.churn, self.frozen) == (1, 1, 0, 0, 0)
            && self.background.is_none()
            && self.shards.is_none()
            && !self.is_secured()
    }
}

impl FromStr for Kind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        (Self::ALL.into_iter().find(|kind| kind.name().eq_ignore_ascii_case(text.trim()))).ok_or_else(|| {
            format!("{text:?} is not a kind of scenario; use one of {}", Self::ALL.map(Self::name).join(", "))
        })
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

impl Serialize for Kind {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

impl<'de> Deserialize<'de> for Kind {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        from_text(deserializer)
    }
}

impl<'de> Deserialize<'de> for Arrivals {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        from_text(deserializer)
    }
}
