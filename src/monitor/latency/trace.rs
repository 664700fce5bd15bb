//! The flight recorder in the Trace Event Format, which Perfetto opens.
//!
//! Each shard is a process, with a track for its turns and as many as its overlapping messages need. Slices on a track
//! nest exactly, as the format requires.

use serde::Serialize;
use serde_json::{Value, json};

use super::flight::FlightRecordings;
use crate::base::ids::ShardId;
use crate::monitor::Observer;

/// Tracks of a shard are numbered from this times its process id. It has fewer messages than that.
const TRACKS_PER_SHARD: u64 = 1000;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Trace {
    display_time_unit: &'static str,
    trace_events: Vec<Event>,
}

/// Times are in microseconds.
#[derive(Serialize)]
struct Event {
    name: &'static str,
    ph: &'static str,
    pid: u64,
    tid: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    ts: Option<f64>,
    #[serde(skip_serializing_if = "Value::is_null")]
    args: Value,
}

#[derive(Clone, Copy)]
struct Track {
    pid: u64,
    tid: u64,
}

impl Track {
    fn new(shard: ShardId, number: usize) -> Self {
        let pid = u64::from(shard.0) + 1;
        Self { pid, tid: pid * TRACKS_PER_SHARD + number as u64 }
    }

    fn label(self, kind: &'static str, name: &str) -> Event {
        Event { name: kind, ph: "M", pid: self.pid, tid: self.tid, ts: None, args: json!({ "name": name }) }
    }

    /// A slice and the parts that fill it. With beginnings and ends in place of lengths, no rounding makes two overlap.
    fn draw(
        self,
        events: &mut Vec<Event>,
        (name, args): (&'static str, Value),
        start_ns: u64,
        parts: impl Iterator<Item = (&'static str, u64)>,
    ) {
        let mut push = |name, ph, ns: u64, args| {
            events.push(Event { name, ph, pid: self.pid, tid: self.tid, ts: Some(ns as f64 / 1000.0), args });
        };
        let mut at_ns = start_ns;
        push(name, "B", at_ns, args);
        for (part, ns) in parts.filter(|&(_, ns)| ns > 0) {
            push(part, "B", at_ns, Value::Null);
            at_ns += ns;
            push(part, "E", at_ns, Value::Null);
        }
        push(name, "E", at_ns, Value::Null);
    }
}

pub fn trace(observer: &Observer) -> Trace {
    let (flights, mut events) = (FlightRecordings::take(observer, 0), Vec::new());
    for shard in ShardId::all(observer.remote.shared.rings.shards()) {
        let track = Track::new(shard, 0);
        events.push(track.label("process_name", &format!("shard {}", shard.0)));
        events.push(track.label("thread_name", "slow turns"));
        let mut turns: Vec<_> = flights.turns(shard).collect();
        turns.sort_unstable_by_key(|entry| entry.turn.start_ns);
        for entry in turns {
            let phases = entry.turn.phases_ns.named().into_iter();
            track.draw(&mut events, ("turn", json!(entry)), entry.turn.start_ns, phases);
        }

        let mut messages: Vec<_> = flights.messages(shard).map(|entry| entry.message).collect();
        messages.sort_unstable_by_key(|message| message.start_ns);
        let mut free_from_ns: Vec<u64> = Vec::new();
        for message in messages {
            let lane = free_from_ns.iter().position(|&ns| ns < message.start_ns).unwrap_or(free_from_ns.len());
            let track = Track::new(shard, 1 + lane);
            if lane == free_from_ns.len() {
                free_from_ns.push(0);
                events.push(track.label("thread_name", "slow messages"));
            }
            free_from_ns[lane] = message.start_ns + message.total_ns;
            let stages = message.stages_ns.iter().map(|(stage, &ns)| (stage.name(), ns));
            track.draw(&mut events, ("message", json!(message)), message.start_ns, stages);
        }
    }
    Trace { display_time_unit: "ns", trace_events: events }
}
