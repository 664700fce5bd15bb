//! Carries out the operations in one read from one connection, until they end or the connection has to pause.

use std::ops::ControlFlow;

use tracing::error;

use super::clients::Clients;
use super::connection::{Connection, Handshake, Pause, Volume};
use super::dispatch::{Dispatcher, Trail};
use super::share::Share;
use super::trace;
use crate::ids::ConnId;
use crate::mesh::{Barrier, Origin};
use crate::protocol::{Handler, Message, OK, Op, PONG, Parting, ProtocolError, Refusal, Run, ServerInfo};
use crate::routing::Resolver;
use crate::subject;

/// nats-server keeps these for its own traffic, and clients must not be able to forge it.
const RESERVED_SUBJECTS: [&[u8]; 3] = [b"$NRG.", b"$GR.", b"_GR_."];
const RESERVED_REPLIES: [&[u8]; 4] = [b"$JS.ACK.", b"_R_.", b"$GR.", b"_GR_."];
const RESERVED_QUEUE: &[u8] = b"_sys_";

pub struct Session<'a> {
    dispatcher: &'a mut Dispatcher,
    resolver: &'a mut Resolver,
    id: ConnId,
    origin: Origin,
    trail: Trail,
    /// Each message needs `+OK` or a trace.
    is_talkative: bool,
    is_pedantic: bool,
    share: Share,
    received: Volume,
}

impl<'a> Session<'a> {
    #[inline]
    pub fn begin(dispatcher: &'a mut Dispatcher, resolver: &'a mut Resolver, id: ConnId) -> Self {
        let clients = &dispatcher.clients;
        let (origin, is_talkative, is_pedantic) = profile(clients, id);
        let trail = Trail { barrier: clients.conns[id.index()].barrier, ..Trail::default() };
        let share = Share::begin(clients.work);
        Self { dispatcher, resolver, id, origin, trail, is_talkative, is_pedantic, share, received: Volume::default() }
    }

    #[inline]
    pub fn end(mut self) {
        self.conn().barrier = self.trail.barrier;
        let received = self.received;
        self.conn().received += received;
    }

    fn conn(&mut self) -> &mut Connection {
        &mut self.dispatcher.clients.conns[self.id.index()]
    }

    fn acknowledge(&mut self) {
        if self.conn().options.verbose {
            self.dispatcher.clients.write(self.id, OK);
        }
    }

    #[inline(always)]
    fn needs_vetting(&self, subject: &[u8]) -> bool {
        self.is_talkative || may_be_reserved(subject) || self.is_pedantic && !subject::is_valid_literal(subject)
    }

    /// The checks and answers that few messages need. Returns whether to publish this one.
    #[inline(never)]
    fn vet(&mut self, message: &Message<'_>) -> bool {
        let clients = &mut self.dispatcher.clients;
        if self.is_pedantic && !subject::is_valid_literal(message.subject) {
            clients.refuse(self.id, Refusal::InvalidPublishSubject);
        }
        if is_under(message.subject, &RESERVED_SUBJECTS) {
            clients.refuse(self.id, Refusal::ReservedSubject(message.subject));
        } else if is_under(message.reply(), &RESERVED_REPLIES) {
            clients.refuse(self.id, Refusal::ReservedReply(message.reply()));
        } else {
            self.acknowledge();
            return true;
        }
        false
    }

    #[inline(always)]
    fn publish(&mut self, message: &Message<'_>) -> ControlFlow<()> {
        self.received.add(1, message.shape.body_len as usize);
        let needs_vetting = self.needs_vetting(message.subject) || may_be_reserved(&message.tail[1..]);
        if !needs_vetting || self.vet(message) {
            self.dispatcher.publish(self.resolver, message, &self.origin, &mut self.trail);
        }
        self.after_publish()
    }

    #[inline(always)]
    fn after_publish(&mut self) -> ControlFlow<()> {
        if !self.trail.has_filled_ring
            && self.trail.slow_subscriber.is_none()
            && !self.share.may_be_spent(self.dispatcher.clients.work)
        {
            return ControlFlow::Continue(());
        }
        self.pause_if_needed()
    }

    #[inline(never)]
    fn pause_if_needed(&mut self) -> ControlFlow<()> {
        let clients = &self.dispatcher.clients;
        let (now, has_had_share) = (clients.now, self.share.is_spent(clients.work, clients.flush_due.len()));
        let (has_filled_ring, slow) =
            (std::mem::take(&mut self.trail.has_filled_ring), self.trail.slow_subscriber.take());
        let conn = self.conn();
        let input = &mut conn.input;
        input.pause = input.pause.or(match slow {
            Some(stream) if stream.conn().is_service() => Some(Pause::Stream(stream)),
            Some(subscriber) if !input.stall_left.is_zero() => {
                Some(Pause::Stall { subscriber, until: now + input.stall_left })
            }
            _ if has_filled_ring => Some(Pause::Room),
            _ => has_had_share.then_some(Pause::Turn),
        });
        if input.pause.is_none() && conn.takes_input() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }

    fn subscribe(&mut self, filter: &[u8], queue: Option<&[u8]>, sid: &[u8]) {
        let (count, limits) = (self.conn().sids.len(), &self.dispatcher.clients.limits);
        let refusal = if queue == Some(RESERVED_QUEUE) {
            Refusal::ReservedQueue(filter, RESERVED_QUEUE)
        } else if limits.max_subscription_tokens.is_some_and(|max| subject::tokens(filter).count() > max) {
            Refusal::TooManyTokens(filter)
        } else if limits.max_subscriptions.is_some_and(|max| count >= max) {
            Refusal::TooManySubscriptions
        } else if !subject::is_valid_filter(filter) {
            Refusal::InvalidFilter
        } else {
            self.dispatcher.clients.subscribe(self.id, filter, queue, sid);
            return self.acknowledge();
        };
        self.dispatcher.clients.refuse(self.id, refusal);
    }

    fn ping(&mut self) {
        if self.dispatcher.port.has_passed(self.trail.barrier) {
            self.trail.barrier = Barrier::default();
            self.dispatcher.clients.pong(self.id);
        } else {
            self.conn().input.pause = Some(Pause::Barrier);
        }
    }

    fn connect(&mut self, json: &[u8]) -> Result<(), ProtocolError> {
        let has_headers = !self.dispatcher.clients.limits.no_header_support;
        let conn = self.conn();
        conn.options = conn.options.updated(json, has_headers)?;
        if conn.handshake == Handshake::Greeted {
            conn.handshake = Handshake::Connected;
            let jitter = self.dispatcher.rng.f32();
            self.dispatcher.clients.schedule_first_ping(self.id, jitter);
        } else {
            // A later CONNECT may log in as someone else, so it keeps nothing of the earlier one's.
            self.dispatcher.clients.unsubscribe_all(self.id);
        }
        (self.origin, self.is_talkative, self.is_pedantic) = profile(&self.dispatcher.clients, self.id);
        self.acknowledge();
        Ok(())
    }

    fn carry_out(&mut self, op: Op<'_>) -> Result<(), ProtocolError> {
        match op {
            Op::HPub(_) if !self.conn().options.headers => return Err(ProtocolError::HeadersNotSupported),
            Op::Pub(message) | Op::HPub(message) => _ = self.publish(&message),
            Op::Sub { filter, queue, sid } => self.subscribe(filter, queue, sid),
            Op::Unsub { sid, max } => {
                self.dispatcher.clients.unsubscribe_after(self.id, sid, max);
                self.acknowledge();
            }
            Op::Ping => self.ping(),
            Op::Pong => self.conn().keepalive.answered(),
            Op::Connect(json) => self.connect(json)?,
            Op::Info(json) => ServerInfo::check_from_client(json)?,
            Op::Ok => {}
            Op::Err(words) => {
                error!("{} - Client Error {}", self.conn(), String::from_utf8_lossy(words));
                self.dispatcher.clients.close(self.id, Parting::ParseError);
            }
        }
        Ok(())
    }

    fn trace(&self, op: &Op<'_>) {
        let clients = &self.dispatcher.clients;
        if clients.is_tracing {
            trace::operation(&clients.conns[self.id.index()], op, &clients.live.config.logging);
        }
    }
}

impl Handler for Session<'_> {
    #[inline(never)]
    fn handle(&mut self, op: Op<'_>) -> ControlFlow<()> {
        self.trace(&op);
        if let Err(error) = self.carry_out(op) {
            self.dispatcher.clients.fail(self.id, error);
        }
        self.pause_if_needed()
    }

    #[inline(always)]
    fn handle_pub(&mut self, message: &Message<'_>) -> ControlFlow<()> {
        if self.is_talkative { self.handle(Op::Pub(*message)) } else { self.publish(message) }
    }

    #[inline(never)]
    fn handle_run(&mut self, run: Run<'_>) -> (usize, ControlFlow<()>) {
        if !self.needs_vetting(run.subject())
            && let Some(taken) = self.dispatcher.publish_run(self.resolver, run, &self.origin, &mut self.trail)
        {
            self.received.add(taken.frame_lens.len(), taken.payload_bytes);
            return (taken.frames.len(), self.after_publish());
        }
        self.handle_singly(run)
    }
}

impl Clients {
    pub fn pong(&mut self, id: ConnId) {
        self.write(id, PONG);
        let conn = &mut self.conns[id.index()];
        if conn.handshake == Handshake::Connected {
            conn.handshake = Handshake::Confirmed;
            if conn.options.takes_info_updates {
                self.write_info(id, Some("$G"));
            }
        }
    }
}

/// The session's `origin`, `is_talkative` and `is_pedantic`, which only `CONNECT` changes.
#[inline]
fn profile(clients: &Clients, id: ConnId) -> (Origin, bool, bool) {
    let Connection { client, account, options, .. } = clients.conns[id.index()];
    let origin =
        Origin { client, conn: clients.address(id), account, echo: options.echo, wants_status: options.no_responders };
    (origin, options.verbose || clients.is_tracing, options.pedantic)
}

/// A test on two bytes that every reserved prefix passes, and `_INBOX` does not.
#[inline(always)]
fn may_be_reserved(subject: &[u8]) -> bool {
    matches!(subject, [b'$', ..] | [b'_', b'G' | b'R', ..])
}

fn is_under(subject: &[u8], prefixes: &[&[u8]]) -> bool {
    prefixes.iter().any(|prefix| subject.starts_with(prefix))
}
