//! What a scenario is: a load to offer, how long to measure it, and optionally a sweep and a target.

mod builtin;
mod check;
mod file;
mod overrides;

use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize};

pub use builtin::{all, select};
pub use file::load;
pub use overrides::Overrides;

use super::units::{Bytes, Nanos, from_text};

/// One scenario file. `docs/benchmarking.md` describes each key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Scenario {
    #[serde(skip)]
    pub name: String,
    pub description: String,
    pub kind: Kind,
    #[serde(rename(serialize = "duration_ns"))]
    pub duration: Nanos,
    #[serde(rename(serialize = "warmup_ns"))]
    pub warmup: Nanos,
    pub size: Bytes,
    /// The first tokens of every subject.
    pub prefix: String,
    /// The CPUs that `compare` gives the server; all of `--server-cpus` if absent.
    pub shards: Option<usize>,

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

    pub sweep: Sweep,
    pub target: Target,
}

impl Default for Scenario {
    fn default() -> Self {
        Self {
            name: String::new(),
            description: String::new(),
            kind: Kind::PubSub,
            duration: Nanos::from_millis(1000),
            warmup: Nanos::from_millis(250),
            size: Bytes(128),
            prefix: "bench".into(),
            shards: None,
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
            sweep: Sweep::default(),
            target: Target::default(),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    PubSub,
    Request,
    Idle,
}

/// What a scenario's headline figure is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Measure {
    Throughput,
    Latency,
    Footprint,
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
    pub p99: Option<Nanos>,
    /// `publishers` is multiplied by each of these, so that the load grows with the server.
    pub shards: Vec<usize>,
}

/// Ratios to the peer, except for `cpu`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Target {
    /// At least this many times the messages per second of server CPU, without spinning.
    pub throughput: Option<f64>,
    /// At least this many times the wall-clock rate, on default settings.
    pub wall_clock: Option<f64>,
    pub p50: Option<f64>,
    pub p99: Option<f64>,
    pub memory: Option<f64>,
    /// At most this share of one core.
    pub cpu: Option<f64>,
}

impl Scenario {
    pub fn measure(&self) -> Measure {
        match self.kind {
            Kind::Idle => Measure::Footprint,
            Kind::PubSub if self.rate.is_some() || !self.sweep.rates.is_empty() => Measure::Latency,
            Kind::PubSub | Kind::Request => Measure::Throughput,
        }
    }

    /// Literal subscriptions for each subscriber: one per subject, unless wildcards cover them.
    pub fn literal_count(&self) -> usize {
        self.literals.unwrap_or(if self.wildcards == 0 { self.subjects } else { 0 })
    }

    /// The connections that one run opens.
    pub fn connection_count(&self) -> usize {
        match self.kind {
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

    /// Whether a relay that only copies one socket to others can carry this load.
    pub fn suits_relay(&self) -> bool {
        self.kind == Kind::PubSub
            && (self.publishers, self.subjects, self.wildcards, self.churn, self.frozen) == (1, 1, 0, 0, 0)
            && self.background.is_none()
            && self.shards.is_none()
    }
}

impl FromStr for Kind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "pubsub" => Ok(Self::PubSub),
            "request" => Ok(Self::Request),
            "idle" => Ok(Self::Idle),
            _ => Err(format!("{text:?} is not a kind of scenario; use pubsub, request or idle")),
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
