//! Carries out the client protocol's operations in one read, until they end or the connection has to pause.

use std::ops::ControlFlow;

use tracing::error;

use super::{Login, protocol_trace};
use crate::accounts::Mapped;
use crate::auth::Permissions;
use crate::base::ids::{ConnId, Via};
use crate::metrics::Volume;
use crate::protocol::{CloseReason, Handler, Message, Op, PONG, ProtocolError, Refusal, Run, Scratch, ServerInfo};
use crate::rings::{Barrier, Envelope, Origin, OriginKind};
use crate::shard::conn::connections::Connections;
use crate::shard::conn::{Connection, Pause};
use crate::shard::dispatch::{Backpressure, Dispatcher, Screened};
use crate::shard::work::WorkBudget;
use crate::subject;
use crate::sublist::Resolver;

/// nats-server keeps these for its own traffic, and clients must not be able to forge it.
pub const RESERVED_SUBJECTS: [&[u8]; 3] = [b"$NRG.", b"$GR.", b"_GR_."];
const RESERVED_REPLIES: [&[u8]; 4] = [b"$JS.ACK.", b"_R_.", b"$GR.", b"_GR_."];
const RESERVED_QUEUE: &[u8] = b"_sys_";
/// Fewer messages than this between two samples are not worth a run.
const UNSAMPLED_RUN_MIN: u64 = 16;

/// Parses a client's bytes and carries out their operations. Returns how many bytes it took.
#[inline]
pub(super) fn feed(
    dispatcher: &mut Dispatcher,
    resolver: &mut Resolver,
    scratch: &mut Scratch,
    id: ConnId,
    bytes: &[u8],
) -> usize {
    let connections = &mut dispatcher.connections;
    let limits = connections.parse_limits(id);
    let mut decoder = connections.take_decoder(id);
    let mut operations = Operations::begin(dispatcher, resolver, id);
    let outcome = decoder.feed(bytes, &limits, scratch, &mut operations);
    operations.end();
    dispatcher.connections.return_decoder(id, decoder, outcome).unwrap_or(bytes.len())
}

/// Handles what the decoder finds in one read.
struct Operations<'a> {
    dispatcher: &'a mut Dispatcher,
    resolver: &'a mut Resolver,
    id: ConnId,
    profile: Profile,
    backpressure: Backpressure,
    budget: WorkBudget,
    received: Volume,
    /// The message that brings `received` to this is sampled.
    sample_at: u64,
}

impl<'a> Operations<'a> {
    #[inline]
    fn begin(dispatcher: &'a mut Dispatcher, resolver: &'a mut Resolver, id: ConnId) -> Self {
        let connections = &dispatcher.connections;
        let profile = Profile::of(connections, id);
        let backpressure =
            Backpressure { barrier: connections.table[id].socket.input.barrier(), ..Backpressure::default() };
        let budget = WorkBudget::begin(connections.work.with_walks(resolver.walks()));
        let sample_at = connections.probe.sampler.countdown;
        Self { dispatcher, resolver, id, profile, backpressure, budget, received: Volume::default(), sample_at }
    }

    #[inline]
    fn end(self) {
        let connections = &mut self.dispatcher.connections;
        connections.table[self.id].socket.input.set_barrier(self.backpressure.barrier);
        connections.count_received(self.id, self.received);
        connections.probe.sampler.countdown = self.sample_at.saturating_sub(self.received.msgs).max(1);
        let work = connections.work.with_walks(self.resolver.walks());
        connections.probe.note_session(self.profile.origin.client.0, self.received.msgs, self.budget.used(work));
    }

    fn conn(&mut self) -> &mut Connection {
        &mut self.dispatcher.connections.table[self.id]
    }

    fn acknowledge(&mut self) {
        self.dispatcher.connections.acknowledge(self.id);
    }

    #[inline(always)]
    fn needs_checks(&self, subject: &[u8]) -> bool {
        self.profile.checks_all || self.is_suspect(subject)
    }

    #[inline(always)]
    fn is_suspect(&self, subject: &[u8]) -> bool {
        may_be_reserved(subject) || self.profile.is_pedantic && !subject::is_valid_literal(subject)
    }

    /// Whether every message to this subject that has no reply would be published unchanged, and with no answer.
    fn would_pass_as_it_is(&mut self, subject: &[u8]) -> bool {
        if self.profile.answers_each || self.is_suspect(subject) {
            return false;
        }
        let Connections { table, accounts, walk, shared, now, .. } = &mut self.dispatcher.connections;
        let conn = &table[self.id];
        conn.peer.permissions().is_none_or(|permissions| permissions.may_publish(subject, walk))
            && !accounts.get(conn.peer.account()).mappings.cover(subject, walk)
            && shared.cluster.replies.find(*now, conn.peer.account(), subject).is_none()
    }

    /// As in nats-server, a subject is mapped first, and permissions apply to what it becomes.
    #[inline(never)]
    fn map_and_publish(&mut self, message: &Message<'_>) {
        let Dispatcher { connections, rng, .. } = &mut *self.dispatcher;
        if self.profile.is_pedantic && !subject::is_valid_literal(message.subject) {
            connections.refuse(self.id, Refusal::InvalidPublishSubject);
        }
        let mappings = &connections.accounts.get(self.profile.origin.account).mappings;
        if mappings.is_empty() {
            return self.authorize_and_publish(message);
        }
        let mut subject = connections.buffers.take_vec();
        match mappings.apply(message.subject, &mut connections.walk, rng, &mut subject) {
            Mapped::No => self.authorize_and_publish(message),
            Mapped::Renamed => self.authorize_and_publish(&Message { subject: &subject, ..*message }),
            Mapped::Dropped => self.acknowledge(),
        }
        self.dispatcher.connections.buffers.give_vec(subject);
    }

    #[inline(never)]
    fn authorize_and_publish(&mut self, message: &Message<'_>) {
        let envelope = &Envelope::new(*message, self.profile.origin);
        if authorize_publish(&mut self.dispatcher.connections, self.id, message).is_ok()
            && !self.dispatcher.send_if_routed_reply(self.resolver, envelope, &mut self.backpressure)
        {
            self.dispatcher.publish(self.resolver, message, &self.profile.origin, &mut self.backpressure);
        }
    }

    #[inline(always)]
    fn publish(&mut self, message: &Message<'_>) -> ControlFlow<()> {
        self.received.add(1, message.shape.body_len as usize);
        if self.received.msgs >= self.sample_at {
            self.dispatch_sampled(message);
        } else {
            self.dispatch(message);
        }
        self.after_publish()
    }

    #[inline(always)]
    fn dispatch(&mut self, message: &Message<'_>) {
        if self.needs_checks(message.subject) || may_be_reserved(&message.tail[1..]) {
            self.map_and_publish(message);
        } else {
            self.dispatcher.publish(self.resolver, message, &self.profile.origin, &mut self.backpressure);
        }
    }

    #[cold]
    #[inline(never)]
    fn dispatch_sampled(&mut self, message: &Message<'_>) {
        let ordinal = self.conn().stats.received().msgs + self.received.msgs;
        self.dispatcher.follow_publish(self.id, ordinal, message);
        self.dispatch(message);
        self.dispatcher.stop_following();
        self.sample_at = self.received.msgs + self.dispatcher.connections.probe.sampler.countdown;
    }

    /// A sampled message goes alone, and the run is cut before it. That has the rest gathered again, so where the next
    /// sample is near, the messages up to it go singly.
    #[cold]
    #[inline(never)]
    fn handle_sampled_run(&mut self, run: Run<'_>) -> (usize, ControlFlow<()>) {
        let mut taken = 0;
        for (index, (message, len)) in run.messages().enumerate() {
            let unsampled = self.sample_at.saturating_sub(self.received.msgs + 1);
            if unsampled >= UNSAMPLED_RUN_MIN && index == 0 {
                let lens = &run.frame_lens[..unsampled as usize];
                return self.handle_run(run.truncated(lens.iter().copied().map(usize::from).sum()));
            } else if unsampled >= UNSAMPLED_RUN_MIN {
                break;
            }
            taken += len;
            if self.handle_pub(&message).is_break() {
                return (taken, ControlFlow::Break(()));
            }
        }
        (taken, ControlFlow::Continue(()))
    }

    #[inline(always)]
    fn after_publish(&mut self) -> ControlFlow<()> {
        if !(self.backpressure.has_filled_ring | self.backpressure.is_flush_due)
            && self.backpressure.slow_subscriber.is_none()
            && !self.budget.may_be_spent(self.dispatcher.connections.work.with_walks(self.resolver.walks()))
        {
            return ControlFlow::Continue(());
        }
        self.pause_if_needed()
    }

    #[inline(never)]
    fn pause_if_needed(&mut self) -> ControlFlow<()> {
        if std::mem::take(&mut self.backpressure.is_flush_due) {
            self.dispatcher.port.flush();
        }
        let awaits_relay = std::mem::take(&mut self.backpressure.awaits_relay);
        let connections = &self.dispatcher.connections;
        let work = connections.work.with_walks(self.resolver.walks());
        let (now, has_spent_budget) = (connections.now, self.budget.is_spent(work, connections.flush_due.len()));
        let (has_filled_ring, slow) =
            (std::mem::take(&mut self.backpressure.has_filled_ring), self.backpressure.slow_subscriber.take());
        let socket = &mut self.conn().socket;
        if awaits_relay {
            socket.input.await_relay();
        }
        let pause = (slow.and_then(|receiver| socket.input.pause_for(receiver, now)))
            .or(has_filled_ring.then_some(Pause::Room))
            .or((has_spent_budget || awaits_relay).then_some(Pause::Turn));
        if let Some(pause) = pause {
            socket.input.pause_unless_paused(pause);
        }
        let may_go_on = socket.input.pause().is_none() && socket.takes_input();
        if may_go_on { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }

    fn subscribe(&mut self, filter: &[u8], queue: Option<&[u8]>, sid: &[u8]) {
        let connections = &mut self.dispatcher.connections;
        let (conn, limits) = (&connections.table[self.id], &connections.limits);
        let maxima = [limits.max_subscriptions, connections.accounts.get(conn.peer.account()).limits.max_subscriptions];
        let refusal = if queue == Some(RESERVED_QUEUE)
            || conn.peer.permissions().is_some_and(|it| !it.may_subscribe(filter, queue, &mut connections.walk))
        {
            Refusal::Subscription(filter, queue)
        } else if conn.peer.is_client()
            && limits.max_subscription_tokens.is_some_and(|max| subject::tokens(filter).count() > max)
        {
            Refusal::TooManyTokens(filter)
        } else if conn.peer.is_client() && maxima.into_iter().flatten().any(|max| conn.peer.session().sids.len() >= max)
        {
            Refusal::TooManySubscriptions
        } else if !subject::is_valid_filter(filter) {
            Refusal::InvalidFilter
        } else {
            connections.subscribe(self.id, filter, queue, sid);
            return self.acknowledge();
        };
        connections.refuse(self.id, refusal);
    }

    fn ping(&mut self) {
        if self.dispatcher.port.has_passed(self.backpressure.barrier) {
            self.backpressure.barrier = Barrier::default();
            self.dispatcher.connections.pong(self.id);
        } else {
            self.conn().socket.input.set_pause(Pause::Barrier);
        }
    }

    fn connect(&mut self, json: &[u8]) -> Result<(), ProtocolError> {
        let Dispatcher { connections, rng, .. } = &mut *self.dispatcher;
        let Connection { socket, peer, .. } = &mut connections.table[self.id];
        let mut credentials = peer.login_mut().map(Login::take_credentials).unwrap_or_default();
        let has_headers = !connections.limits.no_header_support;
        let is_first = peer.session_mut().handle_connect(json, has_headers, &mut credentials)?;
        let stays_anonymous = peer.login().and_then(Login::user).is_none()
            && connections.settings.logins.timeout(socket.listener_kind()).is_none();
        if is_first {
            connections.schedule_first_ping(self.id, rng.f32());
        }
        if !(is_first && stays_anonymous) {
            // The client may become someone else, so it keeps nothing from before.
            connections.unsubscribe_all(self.id);
        }
        connections.log_in(self.id, credentials);
        self.profile = Profile::of(connections, self.id);
        // The rest of this read must be parsed under the account's limit.
        if connections.parse_limits(self.id).payload_bytes_max != connections.limits.max_payload {
            self.conn().socket.input.pause_unless_paused(Pause::Turn);
        }
        Ok(())
    }

    #[inline(never)]
    fn publish_maybe_traced(&mut self, message: &Message<'_>) {
        let (origin, mut tail) = (self.profile.origin, self.dispatcher.connections.buffers.take_vec());
        match self.dispatcher.screen_for_trace(message, &origin, &mut tail) {
            Screened::Untraced(message) => _ = self.publish(&message),
            Screened::Traced(mut report) => {
                self.received.add(1, message.shape.body_len as usize);
                self.dispatcher.publish_traced(self.resolver, message, &origin, &mut report, &mut self.backpressure);
                self.dispatcher.finish_trace(self.resolver, report, &mut self.backpressure);
            }
            Screened::Dropped => self.received.add(1, message.shape.body_len as usize),
        }
        self.dispatcher.connections.buffers.give_vec(tail);
    }

    fn carry_out(&mut self, op: Op<'_>) -> Result<(), ProtocolError> {
        match op {
            Op::HPub(_) if !self.conn().peer.session().options().headers => {
                return Err(ProtocolError::HeadersNotSupported);
            }
            // Another server would take it for a blank, and read other subjects than those that are checked here.
            Op::Pub(message) | Op::HPub(message)
                if self.dispatcher.connections.settings.config.links.has_any()
                    && [message.subject, message.reply()].iter().any(|subject| subject.contains(&b'\r')) =>
            {
                return Err(ProtocolError::WrongArguments("PUB"));
            }
            Op::HPub(message) if self.dispatcher.may_trace(&message, self.profile.origin.account) => {
                self.publish_maybe_traced(&message);
            }
            Op::Pub(message) | Op::HPub(message) => _ = self.publish(&message),
            Op::Sub { filter, queue, sid } => self.subscribe(filter, queue, sid),
            Op::Unsub { sid, max } => {
                self.dispatcher.connections.unsubscribe_after(self.id, sid, max);
                self.acknowledge();
            }
            Op::Ping => self.ping(),
            Op::Pong => {
                let now = self.dispatcher.connections.now;
                self.conn().socket.keepalive.note_pong();
                self.conn().stats.note_pong(now);
            }
            Op::Connect(json) => self.connect(json)?,
            Op::Info(json) => ServerInfo::check_from_client(json)?,
            Op::Ok => {}
            Op::Err(words) => {
                error!("{} - Client Error {}", self.conn(), String::from_utf8_lossy(words));
                self.dispatcher.connections.close(self.id, CloseReason::ParseError);
            }
        }
        Ok(())
    }

    fn trace(&self, op: &Op<'_>) {
        let connections = &self.dispatcher.connections;
        if connections.is_tracing {
            protocol_trace::operation(&connections.table[self.id], op, &connections.settings.config.logging);
        }
    }
}

impl Handler for Operations<'_> {
    #[inline(never)]
    fn handle(&mut self, op: Op<'_>) -> ControlFlow<()> {
        self.trace(&op);
        if let Err(error) = self.carry_out(op) {
            self.dispatcher.connections.fail(self.id, error);
        }
        self.pause_if_needed()
    }

    #[inline(always)]
    fn handle_pub(&mut self, message: &Message<'_>) -> ControlFlow<()> {
        if self.profile.answers_each { self.handle(Op::Pub(*message)) } else { self.publish(message) }
    }

    #[inline(never)]
    fn handle_run(&mut self, run: Run<'_>) -> (usize, ControlFlow<()>) {
        if self.received.msgs + run.frame_lens.len() as u64 >= self.sample_at {
            return self.handle_sampled_run(run);
        }
        if (!self.needs_checks(run.subject()) || self.would_pass_as_it_is(run.subject()))
            && let Some(taken) =
                self.dispatcher.publish_run(self.resolver, run, (&self.profile.origin, b""), &mut self.backpressure)
        {
            self.received.add(taken.frame_lens.len(), taken.payload_bytes);
            return (taken.frames.len(), self.after_publish());
        }
        self.handle_singly(run)
    }
}

impl Connections {
    pub fn pong(&mut self, id: ConnId) {
        self.write(id, PONG);
        if self.table[id].peer.session_mut().note_pong_sent() {
            self.write_info(id);
        }
    }
}

/// What the fast path needs to know about the client. Within one read, only `CONNECT` changes it.
struct Profile {
    origin: Origin,
    /// Each message needs `+OK` or a line in the protocol trace.
    answers_each: bool,
    /// Each message needs that, a permission, or a look at the mappings or at the replies that other clusters wait for.
    checks_all: bool,
    is_pedantic: bool,
}

impl Profile {
    #[inline]
    fn of(connections: &Connections, id: ConnId) -> Self {
        let conn = &connections.table[id];
        let (client, account, options) = (conn.client(), conn.peer.account(), conn.peer.session().options());
        let (echo, wants_status) = (options.echo, options.no_responders);
        let answers_each = options.verbose || connections.is_tracing;
        let checks_all = answers_each
            || conn.peer.permissions().is_some_and(Permissions::restricts_publishing)
            || connections.accounts.get(account).mappings.reach_plain_subjects()
            || connections.shared.cluster.replies.has_any(connections.now);
        let origin = Origin {
            kind: OriginKind::Client,
            via: Via::Local,
            client,
            conn: connections.address(id),
            account,
            echo,
            wants_status,
        };
        Self { origin, answers_each, checks_all, is_pedantic: options.pedantic }
    }
}

/// Decides whether a client's message, which has been mapped, may be published, and tells the client.
#[inline(always)]
pub fn authorize_publish<'m>(
    connections: &mut Connections,
    id: ConnId,
    message: &Message<'m>,
) -> Result<(), Refusal<'m>> {
    let login = connections.table[id].peer.login_mut();
    let refusal = if is_under(message.subject, &RESERVED_SUBJECTS)
        || login.is_some_and(|login| !login.may_publish(message.subject, connections.now, &mut connections.walk))
    {
        Refusal::Publish(message.subject)
    } else if is_under(message.reply(), &RESERVED_REPLIES) {
        Refusal::ReservedReply(message.reply())
    } else {
        connections.acknowledge(id);
        return Ok(());
    };
    connections.refuse(id, refusal);
    Err(refusal)
}

/// A test on two bytes that every reserved prefix passes, and `_INBOX` does not.
#[inline(always)]
fn may_be_reserved(subject: &[u8]) -> bool {
    matches!(subject, [b'$', ..] | [b'_', b'G' | b'R', ..])
}

pub fn is_under(subject: &[u8], prefixes: &[&[u8]]) -> bool {
    prefixes.iter().any(|prefix| subject.starts_with(prefix))
}
