//! The parts into which a delivery's latency is divided.

use serde::{Serialize, Serializer};

use crate::metrics::Stage;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Part {
    /// From when it was due until the rig sent it.
    Late,
    /// From then until the broker's first stage.
    Inbound,
    Broker(Stage),
    /// From a request's last stage until the first of its reply.
    Responder,
    /// From the broker's last stage until the rig had read it.
    Outbound,
    /// Inbound and outbound together, which only a common clock can tell apart.
    Transit,
}

/// Where a part lies, as the broker sees it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    Before,
    Inside,
    Between,
    After,
    BeforeOrAfter,
}

impl Part {
    pub const COUNT: usize = Stage::ALL.len() + 5;

    /// In the order that a message goes through them.
    pub fn all() -> impl Iterator<Item = Self> {
        [Self::Late, Self::Inbound].into_iter().chain(Stage::ALL.map(Self::Broker)).chain([
            Self::Responder,
            Self::Outbound,
            Self::Transit,
        ])
    }

    /// Its place in [`Part::all`].
    pub fn index(self) -> usize {
        match self {
            Self::Late => 0,
            Self::Inbound => 1,
            Self::Broker(stage) => 2 + stage as usize,
            Self::Responder => Self::COUNT - 3,
            Self::Outbound => Self::COUNT - 2,
            Self::Transit => Self::COUNT - 1,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Late => "late",
            Self::Inbound => "inbound",
            Self::Broker(stage) => stage.name(),
            Self::Responder => "responder",
            Self::Outbound => "outbound",
            Self::Transit => "transit",
        }
    }

    pub fn side(self) -> Side {
        match self {
            Self::Late | Self::Inbound => Side::Before,
            Self::Broker(_) => Side::Inside,
            Self::Responder => Side::Between,
            Self::Outbound => Side::After,
            Self::Transit => Side::BeforeOrAfter,
        }
    }

    pub fn meaning(self) -> &'static str {
        match self {
            Self::Late => "the sender was behind its schedule, or its window was full",
            Self::Inbound => "in the kernel, on the way to the broker",
            Self::Broker(Stage::Socket) => "in the broker's socket, unread",
            Self::Broker(Stage::Paused) => "held while its publisher was paused",
            Self::Broker(Stage::Parse) => "being read, or behind other work of the same turn",
            Self::Broker(Stage::Route) => "finding its recipients, and being copied to them",
            Self::Broker(Stage::Ring) => "on the way to another shard",
            Self::Broker(Stage::Stream) => "in a stream's inbox",
            Self::Broker(Stage::Sync) => "waiting for a stream's commit",
            Self::Broker(Stage::Consumer) => "stored, and waiting for its consumer to have a pull and room for it",
            Self::Broker(Stage::Output) => "in its subscriber's output, behind the rest of the turn or a full socket",
            Self::Broker(Stage::Send) => "in the broker's send call",
            Self::Responder => "on the way to the responder, with it, or on the way back",
            Self::Outbound => "in the kernel, waiting for the subscriber to read it, or with a slow worker",
            Self::Transit => "on the way to the broker and back, which has another clock",
        }
    }
}

impl Serialize for Part {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

/// Nanoseconds in each part.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Times([u64; Part::COUNT]);

impl Times {
    pub fn get(&self, part: Part) -> u64 {
        self.0[part.index()]
    }

    pub fn add(&mut self, part: Part, time_ns: u64) {
        self.0[part.index()] += time_ns;
    }

    pub fn largest(&self) -> Part {
        Part::all().max_by_key(|&part| self.get(part)).expect("there are parts")
    }
}

impl Serialize for Times {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(Part::all().map(|part| (part, self.get(part))).filter(|&(_, time_ns)| time_ns > 0))
    }
}
