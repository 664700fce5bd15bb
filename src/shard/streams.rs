//! Joins a shard to its streams: messages go in as they do to any subscriber, and outputs come out as publishes.

use std::time::{Duration, Instant};

use super::Shard;
use super::dispatch::forecast::Readers;
use super::dispatch::imports::ImportPath;
use super::dispatch::requester::{self, Requester};
use super::dispatch::{Backpressure, Deliver, Dispatcher};
use super::wall_clock::WallClock;
use crate::base::ids::{AccountId, SubId};
use crate::base::short_bytes;
use crate::jetstream::{ConsumerInfoJob, DiskUser, Engine, Handled, ImportedInbox, Output, OutputKind};
use crate::protocol::Message;
use crate::rings::{Barrier, Envelope, Origin, OriginKind, Port, Recipient};
use crate::store::{Completion, Request};
use crate::sublist::{Resolver, Target};

/// What a message for a stream is charged besides its bytes, and what an API request is.
const MESSAGE_WORK: usize = 256;
const REQUEST_WORK: usize = 32 << 10;
/// What one turn does of each.
const STREAMS_PER_TURN_MAX: usize = 64;
const FULL_SLICES_PER_TURN_MAX: usize = 2;
const OUTPUT_BATCHES_PER_TURN_MAX: usize = 16;
const RESUMED_REQUESTS_PER_TURN_MAX: usize = 32;
const NO_RESPONDERS: &[u8] = b"NATS/1.0 503\r\n\r\n";

pub struct Streams {
    pub engine: Engine,
    pub clock: WallClock,
    /// Covers the outputs that went to other shards.
    barrier: Barrier,
}

impl Streams {
    pub fn new(engine: Engine, now: Instant) -> Self {
        Self { engine, clock: WallClock::new(now), barrier: Barrier::default() }
    }

    #[inline]
    fn engine_at(&mut self, now: Instant) -> &mut Engine {
        self.engine.set_time(self.clock.read(now));
        &mut self.engine
    }

    /// Whether it has work that waits for nothing.
    pub fn is_busy(&self, port: &Port) -> bool {
        self.engine.has_work() || self.engine.has_outputs() && port.has_room(self.barrier)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.engine.deadline().map(|at| self.clock.instant_of(at))
    }
}

impl Dispatcher {
    /// Gives the current message to a stream, or to the API.
    #[inline(never)]
    pub fn serve(&mut self, target: Target, envelope: &Envelope<'_>, backpressure: &mut Backpressure) {
        match Engine::is_pull(target.sub).then(|| self.true_inbox(envelope)).flatten() {
            None if Engine::is_everywhere(target.sub) => self.serve_request(target, envelope, backpressure),
            None => self.hand_over(target, envelope, backpressure),
            Some((account, inbox)) => self.serve_imported_pull(target, envelope, (account, &inbox), backpressure),
        }
    }

    /// Does the same for a message that the walk has matched, and which may show another subject than its destination.
    ///
    /// Only a stream that stores the message sees that subject. An import admits a message by its destination, so a
    /// command must act on nothing else. A mirror or a source needs both, and gets them with a space between.
    #[inline]
    pub fn serve_matched(&mut self, target: Target, envelope: &Envelope<'_>, backpressure: &mut Backpressure) {
        let Some(destination) = envelope.forwarded_to().filter(|_| !Engine::is_publish(target.sub)) else {
            return self.serve(target, envelope, backpressure);
        };
        if !Engine::is_copy(target.sub) {
            return self.serve_rewritten(target, &envelope.showing(destination), backpressure);
        }
        let mut both = self.connections.buffers.take_vec();
        [destination, b" ", envelope.message.subject].into_iter().for_each(|part| both.extend_from_slice(part));
        self.serve_rewritten(target, &envelope.showing(&both), backpressure);
        self.connections.buffers.give_vec(both);
    }

    /// Serves a changed form of the current message. A ring carries it apart from the form that other recipients get.
    pub fn serve_rewritten(&mut self, target: Target, envelope: &Envelope<'_>, backpressure: &mut Backpressure) {
        self.port.begin_message();
        self.serve(target, envelope, backpressure);
        self.port.begin_message();
    }

    /// Only this shard knows who a client is, and advisories must say. An import has done the same for its requests.
    #[inline(never)]
    fn serve_request(&mut self, api: Target, envelope: &Envelope<'_>, backpressure: &mut Backpressure) {
        let Envelope { message, origin, .. } = envelope;
        let conn = self.connections.table.find(origin.conn.conn(), origin.client);
        if conn.is_none_or(|conn| conn.peer.account() != origin.account) {
            return self.hand_over(api, envelope, backpressure);
        }
        let [mut headers, mut tail] = [(); 2].map(|()| self.connections.buffers.take_vec());
        requester::write_headers(message.headers(), &Requester::of(&self.connections, origin, true), &mut headers);
        let message = Message::compose(message.subject, message.reply(), &headers, message.payload(), &mut tail);
        self.port.begin_message();
        self.hand_over(api, &envelope.with_message(message), backpressure);
        self.port.begin_message();
        [tail, headers].into_iter().for_each(|buffer| self.connections.buffers.give_vec(buffer));
    }

    /// Only this shard knows who is behind the reply subject, and the stream must know when they have gone.
    #[cold]
    fn serve_imported_pull(
        &mut self,
        target: Target,
        envelope: &Envelope<'_>,
        (account, inbox): (AccountId, &[u8]),
        backpressure: &mut Backpressure,
    ) {
        let mut subject = self.connections.buffers.take_vec();
        ImportedInbox::write(&mut subject, envelope.message.subject, account, inbox);
        self.port.begin_message();
        self.hand_over(target, &envelope.showing(&subject), backpressure);
        self.port.begin_message();
        self.connections.buffers.give_vec(subject);
    }

    #[inline(always)]
    fn hand_over(&mut self, mut target: Target, envelope: &Envelope<'_>, backpressure: &mut Backpressure) {
        if target.conn.shard() == self.connections.id || Engine::is_everywhere(target.sub) {
            match self.serve_here(target.sub, envelope) {
                Handled::Forward(stream) => return self.serve(stream, envelope, backpressure),
                _ if Engine::is_everywhere(target.sub) => target = self.streams().engine.api(),
                _ => {}
            }
            if self.connections.shared.rings.is_congested(target.conn) {
                backpressure.slow_subscriber = Some(target.conn);
            }
        } else {
            self.port.send(target.conn.shard(), envelope, Recipient::JetStream(target.sub));
            self.note_sent(target.conn, backpressure);
        }
    }

    #[inline]
    pub fn serve_here(&mut self, sub: SubId, Envelope { message, origin, .. }: &Envelope<'_>) -> Handled {
        if self.connections.probe.is_following {
            self.follow_into_stream(sub, message);
        }
        let now = self.connections.now;
        let handled = self.streams().engine_at(now).handle_message(sub, message, origin);
        let work = if matches!(handled, Handled::Answered) { REQUEST_WORK } else { MESSAGE_WORK };
        self.connections.work.add(work + message.tail.len());
        handled
    }

    #[inline]
    fn streams(&mut self) -> &mut Streams {
        self.streams.as_mut().expect("JetStream's entries exist only once every shard has an engine")
    }

    /// Returns whether anything moved.
    pub fn advance_streams(&mut self, resolver: &mut Resolver) -> bool {
        self.send_notices();
        self.resume_requests();
        let now = self.connections.now;
        let runnable = self.streams().engine_at(now).fire_timers();
        let (mut batches, mut full_slices) = (0, 0);
        self.send_outputs(resolver, &mut batches);
        for _ in 0..runnable.min(STREAMS_PER_TURN_MAX) {
            self.connections.probe.turn.stream_slices += 1;
            // A forecast needs the rest of the dispatcher, and hands nothing to a stream.
            let Some(mut streams) = self.streams.take() else { break };
            full_slices += usize::from(streams.engine.run_next(&mut Readers { dispatcher: self, resolver }));
            self.streams = Some(streams);
            self.send_outputs(resolver, &mut batches);
            if full_slices == FULL_SLICES_PER_TURN_MAX {
                break;
            }
        }
        self.streams().engine.advance_journal();
        batches > 0
    }

    /// Hands the API the requests that have waited for the catalog.
    fn resume_requests(&mut self) {
        let now = self.connections.now;
        for _ in 0..RESUMED_REQUESTS_PER_TURN_MAX {
            let Some(request) = self.streams().engine_at(now).poll_resumed_request() else { return };
            let api = self.streams().engine.api();
            self.port.begin_message();
            self.hand_over(api, &Envelope::new(request.message(), request.origin), &mut Backpressure::default());
        }
    }

    /// Tells streams of the subscriptions that they watch for.
    fn send_notices(&mut self) {
        while let Some((watcher, subject)) = self.connections.notices.pop() {
            // A notice has no answer, so its account does not matter.
            let (mut tail, origin) =
                (Vec::new(), self.connections.own_origin(OriginKind::JetStream, AccountId::GLOBAL));
            let envelope = Envelope::new(Message::compose(&subject, b"", b"", b"", &mut tail), origin);
            self.port.begin_message();
            self.serve(watcher, &envelope, &mut Backpressure::default());
        }
    }

    fn send_outputs(&mut self, resolver: &mut Resolver, batches: &mut usize) {
        let mut backpressure = Backpressure { barrier: self.streams().barrier, ..Backpressure::default() };
        while *batches < OUTPUT_BATCHES_PER_TURN_MAX
            && self.port.has_room(backpressure.barrier)
            && let Some(batch) = self.streams().engine.poll_outputs()
        {
            let origin =
                Origin { conn: batch.sender, ..self.connections.own_origin(OriginKind::JetStream, batch.account) };
            let mut last = None;
            for output in batch.outputs() {
                if let Some((timing, waits)) = batch.timing(&output) {
                    self.follow_from_stream(timing, waits);
                }
                match last {
                    _ if matches!(output.kind, OutputKind::Request | OutputKind::ToOrigin) => {
                        self.send_request_output(resolver, &output, &origin, &mut backpressure)
                    }
                    Some((destination, only)) if short_bytes::equal(destination, output.destination) => {
                        self.deliver_here(only, (&output.message, Some(destination)), None, &mut backpressure);
                    }
                    _ => {
                        last = self
                            .send_output(resolver, &output, &origin, &mut backpressure)
                            .map(|only| (output.destination, only))
                    }
                }
                self.stop_following();
            }
            self.streams().engine.recycle(batch);
            *batches += 1;
            if std::mem::take(&mut backpressure.is_flush_due) {
                self.port.flush();
            }
        }
        self.streams().barrier = backpressure.barrier;
    }

    #[inline(never)]
    fn send_request_output(
        &mut self,
        resolver: &mut Resolver,
        output: &Output<'_>,
        origin: &Origin,
        backpressure: &mut Backpressure,
    ) {
        let (reply, path) = (output.message.reply(), ImportPath::default());
        let is_heard = match output.kind {
            OutputKind::ToOrigin => self.send_sourcing_request(resolver, &output.message, origin, backpressure),
            _ => self.deliver_all(resolver, &envelope_of(output, origin), path, backpressure),
        };
        if !is_heard && !reply.is_empty() {
            let mut tail = self.connections.buffers.take_vec();
            let status = Message::compose(reply, b"", NO_RESPONDERS, b"", &mut tail);
            self.deliver_all(resolver, &Envelope::new(status, *origin), path, backpressure);
            self.connections.buffers.give_vec(tail);
        }
    }

    /// Returns the output's subscriber, if that is one client on this shard.
    #[inline]
    fn send_output(
        &mut self,
        resolver: &mut Resolver,
        output: &Output<'_>,
        origin: &Origin,
        backpressure: &mut Backpressure,
    ) -> Option<Target> {
        let Output { kind, destination, message } = output;
        if matches!(kind, OutputKind::Resubmit | OutputKind::Trace) {
            if *kind == OutputKind::Trace {
                self.receive_stream_trace(resolver, output, origin, backpressure);
                return None;
            }
            let api = self.streams().engine.api();
            self.port.begin_message();
            self.serve(api, &Envelope::new(*message, *origin), backpressure);
            return None;
        }
        // Most clients use a reply subject once, and a look in the cache would cost more than the walk.
        let matches = match kind {
            OutputKind::Answer => resolver.resolve_uncached(origin.account, destination),
            _ => resolver.resolve(origin.account, destination),
        };
        let only = matches.only().filter(|&only| self.is_subscription_here(only));
        if let Some(only) = only {
            self.deliver_here(only, (message, Some(destination)), None, backpressure);
        } else {
            let (envelope, deliver) = (&envelope_of(output, origin), &mut Deliver(backpressure));
            if self.connections.shared.cluster.replies.has_any(self.connections.now) {
                self.deliver_all(resolver, envelope, ImportPath::default(), deliver.0);
                return None;
            }
            let visited = self.visit_matches(matches, envelope, deliver);
            self.finish_walk(resolver, visited, envelope, ImportPath::default(), deliver);
        }
        only
    }
}

#[inline]
fn envelope_of<'a>(output: &Output<'a>, origin: &Origin) -> Envelope<'a> {
    Envelope { destination: output.destination, ..Envelope::new(output.message, *origin) }
}

impl Shard {
    /// Call before anything else, and then every few milliseconds while it is awake.
    pub fn handle_wall_clock(&mut self, now: Instant, since_epoch: Duration) {
        if let Some(streams) = &mut self.dispatcher.streams
            && let Some(step) = streams.clock.compare(now, since_epoch)
        {
            streams.engine_at(now).handle_clock_step(step);
        }
    }

    /// Starts the streams from the disk that are this shard's.
    pub fn open_streams(&mut self) {
        self.dispatcher.streams.iter_mut().for_each(|streams| streams.engine.open_streams());
    }

    /// A step of a reload. Returns whether every stream has started or stopped as its account requires.
    pub(crate) fn follow_accounts(&mut self) -> bool {
        self.dispatcher.streams.as_mut().is_none_or(|streams| streams.engine.follow_accounts())
    }

    /// Takes a short step, and hands the job back once it is done.
    pub(crate) fn collect_consumer_infos(
        &mut self,
        now: Instant,
        info_job: &mut ConsumerInfoJob,
    ) -> Option<ConsumerInfoJob> {
        self.dispatcher.streams().engine_at(now).collect_consumer_infos(info_job).then(|| std::mem::take(info_job))
    }

    /// Each must be answered through [`Shard::handle_disk`], unless it has no completion.
    pub fn poll_disk(&mut self) -> Option<(DiskUser, Request)> {
        self.dispatcher.streams.as_mut()?.engine.poll_request()
    }

    pub fn handle_disk(&mut self, now: Instant, user: DiskUser, completion: Completion) {
        self.dispatcher.streams().engine_at(now).handle_completion(user, completion);
    }
}
