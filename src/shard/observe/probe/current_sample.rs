//! Follows a sampled message while it is dispatched, by the same way as any other, and sends its timing after it: to one
//! of its receivers here, chosen at random, to each other shard that gets it, and to a stream that will answer or store it.

use super::Probe;
use super::read_times::Read;
use crate::base::ids::{ClientId, ConnId, SubId};
use crate::jetstream::StreamMark;
use crate::metrics::{Counter, Identity, Measure, Stage, StreamWaits, Timing};
use crate::protocol::Message;
use crate::rings::Batch;
use crate::shard::dispatch::Dispatcher;
use crate::sublist::Resolver;

pub struct CurrentSample {
    timing: Timing,
    deliveries: u32,
    /// The delivery that will take over as `receiver`.
    next_choice: u32,
    receiver: ConnId,
    /// The port's last message before this message.
    message_before: u64,
    /// A stream that got it, and where that stood before.
    stream: Option<(SubId, StreamMark)>,
    rng: fastrand::Rng,
}

impl CurrentSample {
    pub fn new(seed: u64) -> Self {
        let (timing, rng) = (Timing::default(), fastrand::Rng::with_seed(seed));
        Self { timing, deliveries: 0, next_choice: 1, receiver: ConnId(0), message_before: 0, stream: None, rng }
    }

    /// These skips give every delivery the same chance to be the last one chosen, without a draw for each.
    #[cold]
    fn choose(&mut self, id: ConnId) {
        self.receiver = id;
        self.next_choice = ((f64::from(self.deliveries) / (1.0 - self.rng.f64())) as u32).saturating_add(1);
    }
}

impl Probe {
    #[inline(always)]
    pub fn note_delivery(&mut self, id: ConnId) {
        if self.is_following {
            self.current_sample.deliveries += 1;
            if self.current_sample.deliveries == self.current_sample.next_choice {
                self.current_sample.choose(id);
            }
        }
    }

    /// What is delivered next is the broker's answer to the message.
    pub fn note_answer(&mut self) {
        self.current_sample.timing.is_answer = true;
    }

    /// Ends a stage of the followed message. A shard that has never sampled keeps no recordings, and ends none.
    fn lap(&mut self, stage: Stage, at_ns: u64) {
        self.recordings.iter_mut().for_each(|recordings| recordings.lap(&mut self.current_sample.timing, stage, at_ns));
    }
}

impl Dispatcher {
    fn follow(&mut self, timing: &Timing) {
        let Probe { is_following, current_sample, .. } = &mut self.connections.probe;
        (*is_following, current_sample.timing, current_sample.message_before) =
            (true, *timing, self.port.last_message());
        (current_sample.deliveries, current_sample.next_choice) = (0, 1);
    }

    /// Call for a message that has just been parsed, at the end of the sampler's countdown.
    pub fn follow_publish(&mut self, id: ConnId, ordinal: u64, message: &Message<'_>) {
        let (conn, now) = (&self.connections.table[id], self.connections.now);
        let probe = &mut self.connections.probe;
        let stopwatch = probe.stopwatch.expect("nothing is sampled without one");
        let Read { received, taken_at } = (probe.read_times.of(message, conn.socket.input.held_reads()))
            .unwrap_or(Read { received: None, taken_at: now });
        let (time_of_day, parsed_ns) = probe.read_times.compare_clocks(&stopwatch);
        let age = received.map(|received| time_of_day.saturating_sub(received));
        let weight = probe.sampler.take(parsed_ns);
        if conn.client() == ClientId::INTERNAL {
            return;
        }
        probe.counters[Counter::Samples] += 1;
        let taken_ns = stopwatch.ns_of(taken_at);
        let start_ns = age.map_or(taken_ns, |age| parsed_ns.saturating_sub(age.as_nanos() as u64));
        let identity =
            Identity { cid: conn.client().0, ordinal, shard: self.connections.id.0, bytes: message.shape.body_len };
        self.follow(&Timing::new(identity, weight, start_ns));
        let probe = &mut self.connections.probe;
        if age.is_some() {
            probe.lap(Stage::Socket, taken_ns);
        }
        if taken_at < now {
            probe.lap(Stage::Paused, stopwatch.ns_of(now));
        }
        probe.lap(Stage::Parse, parsed_ns);
    }

    /// Call before a stream's answer to a sampled message is sent, or a consumer's delivery of one.
    #[cold]
    pub fn follow_from_stream(&mut self, timing: &Timing, StreamWaits { inbox_ns, consumer_ns }: StreamWaits) {
        let Some(now_ns) = self.connections.probe.stopwatch.map(|it| it.now_ns()) else { return };
        self.follow(timing);
        let probe = &mut self.connections.probe;
        if inbox_ns > 0 {
            probe.lap(Stage::Stream, now_ns.min(timing.end_ns() + inbox_ns));
        }
        // A late delivery may wait for a later commit too. That counts as `sync`, though it came last.
        probe.lap(Stage::Sync, now_ns.saturating_sub(consumer_ns.unwrap_or(0)));
        match consumer_ns {
            Some(_) => probe.lap(Stage::Consumer, now_ns),
            None => probe.note_answer(),
        }
    }

    /// Call before the followed message is given to one of this shard's streams. It is followed through only one.
    #[cold]
    pub fn follow_into_stream(&mut self, sub: SubId, message: &Message<'_>) {
        let CurrentSample { timing, stream, .. } = &mut self.connections.probe.current_sample;
        if !timing.is_answer
            && !timing.has_visited(Stage::Consumer)
            && let Some(before) = self.streams.as_mut().and_then(|streams| streams.engine.mark(sub))
        {
            timing.has_reply = message.shape.reply_len != 0;
            *stream = Some((sub, before));
        }
    }

    /// Call once a message has been dispatched, whether or not it was followed.
    #[inline]
    pub fn stop_following(&mut self) {
        if self.connections.probe.is_following {
            self.pass_timing_on();
        }
    }

    #[cold]
    fn pass_timing_on(&mut self) {
        let probe = &mut self.connections.probe;
        probe.is_following = false;
        probe.lap(Stage::Route, probe.stopwatch.map_or(0, |it| it.now_ns()));
        let CurrentSample { timing, deliveries, receiver, message_before, .. } = probe.current_sample;
        self.port.attach(message_before, &timing);
        if let Some(((sub, before), streams)) = probe.current_sample.stream.take().zip(self.streams.as_mut()) {
            streams.engine.follow_command(sub, before, &timing);
        }
        if deliveries > 0 {
            self.connections.await_send(receiver, timing, deliveries);
        }
    }

    /// Delivers what another shard has sent.
    #[inline]
    pub fn receive_batch(&mut self, resolver: &mut Resolver, batch: &Batch) {
        let probe = &mut self.connections.probe;
        probe.turn.batches += 1;
        probe.record(Measure::BatchMessages, batch.messages() as u64);
        probe.record(Measure::RingDepth, batch.depth() as u64);
        if batch.timings().is_empty() {
            batch.for_each(|item| self.receive(resolver, item));
        } else {
            self.receive_sampled(resolver, batch);
        }
    }

    #[inline(never)]
    fn receive_sampled(&mut self, resolver: &mut Resolver, batch: &Batch) {
        let (mut timings, mut next_change) = (batch.timings(), 0);
        batch.for_each_numbered(|number, item| {
            if number >= next_change {
                self.stop_following();
                next_change = timings.first().map_or(usize::MAX, |&(sampled, _)| sampled);
                if let Some(((_, timing), rest)) = timings.split_first().filter(|_| number >= next_change) {
                    self.follow_from_ring(timing);
                    (timings, next_change) = (rest, number + 1);
                }
            }
            self.receive(resolver, item);
        });
        self.stop_following();
    }

    #[cold]
    fn follow_from_ring(&mut self, timing: &Timing) {
        if let Some(stopwatch) = self.connections.probe.stopwatch {
            self.follow(timing);
            self.connections.probe.lap(Stage::Ring, stopwatch.now_ns());
        }
    }
}
