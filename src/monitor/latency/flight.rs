//! What all the shards' flight recorders hold, with each slow message set beside the slow turns that it lived through.

use serde::Serialize;

use crate::base::ids::ShardId;
use crate::metrics::{SampledMessage, SlowTurn, Stage};
use crate::monitor::Observer;
use crate::monitor::clock::Time;
use crate::shard::FlightRecording;

/// The turns that one message names.
const TURNS_PER_MESSAGE_MAX: usize = 3;

#[derive(Serialize)]
pub struct TurnEntry {
    pub time: Time,
    pub shard: u8,
    /// Its longest phase.
    pub mostly: &'static str,
    pub off_cpu_ns: u64,
    #[serde(flatten)]
    pub turn: SlowTurn,
}

#[derive(Serialize)]
pub struct MessageEntry {
    pub time: Time,
    /// Its longest stage.
    pub mostly: Option<Stage>,
    #[serde(flatten)]
    pub message: SampledMessage,
    /// The recorded turns of its publisher's and receiver's shards that overlap it most.
    pub during: Vec<TurnEntry>,
}

/// By shard.
pub struct FlightRecordings<'a> {
    observer: &'a Observer,
    flights: Vec<FlightRecording>,
}

impl<'a> FlightRecordings<'a> {
    pub fn take(observer: &'a Observer, since_ns: u64) -> Self {
        let mut flights: Vec<_> =
            (0..observer.remote.shared.rings.shards()).map(|_| FlightRecording::default()).collect();
        for (id, flight) in observer.remote.ask(|id| move |shard, now| Some((id, shard.flight(now, since_ns)))) {
            flights[id.index()] = flight;
        }
        for FlightRecording { turns, messages } in &mut flights {
            turns.sort_unstable_by_key(|turn| std::cmp::Reverse(turn.wall_ns));
            messages.sort_unstable_by_key(|timing| std::cmp::Reverse(timing.total_ns()));
        }
        Self { observer, flights }
    }

    /// Slowest first.
    pub fn turns(&self, shard: ShardId) -> impl Iterator<Item = TurnEntry> {
        self.flights[shard.index()].turns.iter().map(move |turn| self.turn_entry(shard.0, turn))
    }

    /// Slowest first.
    pub fn messages(&self, shard: ShardId) -> impl Iterator<Item = MessageEntry> {
        self.flights[shard.index()].messages.iter().map(move |timing| {
            let message = timing.report(shard);
            let mostly = message.stages_ns.iter().max_by_key(|(_, ns)| **ns).map(|(&stage, _)| stage);
            MessageEntry { time: self.time_of(message.start_ns), mostly, during: self.during(&message), message }
        })
    }

    fn during(&self, message: &SampledMessage) -> Vec<TurnEntry> {
        let overlap_ns = |turn: &SlowTurn| {
            let end_ns = (turn.start_ns + turn.wall_ns).min(message.start_ns + message.total_ns);
            end_ns.saturating_sub(turn.start_ns.max(message.start_ns))
        };
        let shards = [message.shard].into_iter().chain(Some(message.from_shard).filter(|&it| it != message.shard));
        let turns = shards.flat_map(|shard| self.flights[usize::from(shard)].turns.iter().map(move |it| (shard, it)));
        let mut turns: Vec<_> = turns.filter(|(_, turn)| overlap_ns(turn) > 0).collect();
        turns.sort_unstable_by_key(|(_, turn)| std::cmp::Reverse(overlap_ns(turn)));
        turns.into_iter().take(TURNS_PER_MESSAGE_MAX).map(|(shard, turn)| self.turn_entry(shard, turn)).collect()
    }

    fn turn_entry(&self, shard: u8, turn: &SlowTurn) -> TurnEntry {
        let (time, mostly) = (self.time_of(turn.start_ns), turn.phases_ns.longest());
        TurnEntry { time, shard, mostly, off_cpu_ns: turn.off_cpu_ns(), turn: *turn }
    }

    fn time_of(&self, ns: u64) -> Time {
        self.observer.clock.now().time_of(crate::driver::stopwatch().instant_of(ns))
    }
}
