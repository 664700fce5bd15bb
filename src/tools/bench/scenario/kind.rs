//! The kinds of load, and the keys that each takes.

use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::tools::bench::units::from_text;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    PubSub,
    Request,
    Idle,
    Publish,
    /// Publishes to a stream, while its consumers pull.
    Deliver,
    /// Pulls from a stream that was filled before.
    Consume,
    Restart,
    Put,
    Get,
}

impl Kind {
    const ALL: [Self; 9] = [
        Self::PubSub,
        Self::Request,
        Self::Idle,
        Self::Publish,
        Self::Deliver,
        Self::Consume,
        Self::Restart,
        Self::Put,
        Self::Get,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::PubSub => "pubsub",
            Self::Request => "request",
            Self::Idle => "idle",
            Self::Publish => "js-publish",
            Self::Deliver => "js-deliver",
            Self::Consume => "js-consume",
            Self::Restart => "js-restart",
            Self::Put => "kv-put",
            Self::Get => "kv-get",
        }
    }

    pub fn is_jetstream(self) -> bool {
        !matches!(self, Self::PubSub | Self::Request | Self::Idle)
    }

    pub fn is_key_value(self) -> bool {
        matches!(self, Self::Put | Self::Get)
    }

    pub fn has_consumers(self) -> bool {
        matches!(self, Self::Deliver | Self::Consume)
    }

    /// Whether a top-level key means anything to this kind.
    pub fn takes(self, key: &str) -> bool {
        let has_fixed_work = matches!(self, Self::Consume | Self::Restart);
        match key {
            "description" | "kind" | "prefix" | "shards" | "tls" | "permissions" | "target" => true,
            "duration" | "warmup" => !has_fixed_work,
            "messages" => has_fixed_work,
            "size" | "size_max" | "headers" | "seed" => self != Self::Idle,
            "rate" | "arrivals" | "burst" | "sweep" => self != Self::Idle && !has_fixed_work,
            "connections" => matches!(self, Self::Request | Self::Idle | Self::Publish | Self::Put | Self::Get),
            "subjects" => self == Self::PubSub || self.is_jetstream(),
            "subscribers" | "queue_members" => self == Self::PubSub || self.has_consumers(),
            "slow_workers" | "work_time" => matches!(self, Self::PubSub | Self::Request) || self.has_consumers(),
            "window" | "link" => matches!(self, Self::PubSub | Self::Request),
            "responders" => self == Self::Request,
            "streams" | "storage" | "sync_interval" | "store_max" => self.is_jetstream(),
            "in_flight" => self.is_jetstream() && !has_fixed_work,
            "ids" => self == Self::Publish,
            "batch" | "pulls" => self.has_consumers(),
            _ => self == Self::PubSub,
        }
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
