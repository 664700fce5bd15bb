//! One core's broker. It does no I/O and reads no clock: a driver brings it bytes and the time, and does what it asks.
//! A driver may also lend it a [`Stopwatch`] to time sampled messages, on which none of its decisions depends.
//!
//! A driver's turn goes like this:
//! 1. report what happened, through the `handle_*` methods;
//! 2. call [`Shard::advance`], wake the shards that [`Shard::poll_wake`] names, and start [`Shard::poll_disk`] and
//!    [`Shard::poll_job`];
//! 3. try once to send the [`Shard::output`] of each connection in [`Shard::take_flushes`], and report each result to
//!    [`Shard::handle_sent`] before anything else;
//! 4. carry out [`Shard::poll_action`];
//! 5. if [`Shard::try_sleep`] allows, sleep until an event, a wake or [`Shard::deadline`].

mod client_tasks;
mod conn;
mod dispatch;
pub mod observe;
mod peer;
mod reload;
mod shared;
mod sourcing;
mod streams;
mod subscriptions;
mod tasks;
mod wall_clock;
mod work;

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

pub(crate) use self::client_tasks::{
    ClientHandle, DisconnectCause, announce_cluster, announce_lame_duck, disconnect, list_clients,
};
use self::conn::connections::Connections;
use self::dispatch::Dispatcher;
pub(crate) use self::dispatch::import_budget::STACK_BYTES;
pub(crate) use self::observe::events::Event;
pub(crate) use self::observe::facts::{ClosedConnection, ConnFacts, SubFacts};
pub(crate) use self::observe::probe::{FlightRecording, LogPage, Stopwatch};
pub(crate) use self::reload::{Reload, Update};
pub(crate) use self::shared::Settings;
pub use self::shared::Shared;
use self::streams::Streams;
pub use self::tasks::{Cost, Job, ShardTask};
use self::work::WorkBudget;
use crate::base::ids::{ClientId, ConnId, ShardId};
use crate::base::permits::ConnectionPermit;
use crate::jetstream::{Engine, Service};
use crate::protocol::{CloseReason, Scratch};
use crate::rings::Port;
use crate::sublist::{Resolver, ResolverStats};
use crate::transport::ListenerKind;

/// Batches from other shards that one turn delivers.
const BATCHES_PER_TURN_MAX: usize = 32;

/// What the batches of the present turn have used. A turn delivers some before its reads, and the rest after them.
#[derive(Default)]
struct Received {
    batches: usize,
    work: usize,
}

/// What the broker's own client may publish at once, whatever `max_payload` says.
pub(crate) const INTERNAL_BYTES_MAX: usize = 64 << 20;

/// A connection that has just been accepted.
#[derive(Debug)]
pub struct NewConnection {
    pub client: ClientId,
    pub address: SocketAddr,
    pub listener_kind: ListenerKind,
    /// `None` beyond the server's `max_connections`: the client is greeted, told so and closed.
    pub permit: Option<ConnectionPermit>,
}

/// What the driver must do to a socket.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    /// Read again, if [`Shard::wants_input`].
    ResumeInput,
    /// Shut down the reading side. The bytes that have arrived can still be read.
    EndInput,
    /// Shut down the sending side.
    EndOutput,
    /// Tell [`Shard::handle_unacknowledged`] how many bytes the kernel has yet to get across.
    CountUnacknowledged,
    /// Close it, and report nothing more about it. Its id may be reused at once.
    Close,
}

/// How a send went.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sent {
    /// The socket took all the bytes that it was offered.
    All(usize),
    /// The socket took only these, and the driver will report when it is writable.
    Full(usize),
    Failed(io::ErrorKind),
}

pub struct Shard {
    dispatcher: Dispatcher,
    resolver: Resolver,
    /// Connections whose input is paused, each once, longest-waiting first.
    paused: Vec<ConnId>,
    /// Empty between turns; it only keeps its memory.
    paused_before: Vec<ConnId>,
    received: Received,
    scratch: Scratch,
    /// The protocol's bytes in the read being handled, if that came through a codec.
    unwrapped: Vec<u8>,
    tasks: VecDeque<ShardTask>,
    is_stopping: bool,
}

impl Shard {
    /// `seed` drives the choice of queue members.
    pub fn new(id: ShardId, shared: Arc<Shared>, seed: u64, now: Instant) -> Self {
        let resolver = Resolver::new(id, Arc::clone(&shared.sublist));
        let engine = shared.jetstream.get().map(|service| Engine::new(id, Arc::clone(service), !seed));
        let streams = engine.map(|engine| Box::new(Streams::new(engine, now)));
        let port = Port::new(id, Arc::clone(&shared.rings));
        let dispatcher = Dispatcher::new(Connections::new(id, shared, now), port, streams, seed);
        Self {
            dispatcher,
            resolver,
            paused: Vec::new(),
            paused_before: Vec::new(),
            received: Received::default(),
            scratch: Scratch::default(),
            unwrapped: Vec::new(),
            tasks: VecDeque::new(),
            is_stopping: false,
        }
    }

    /// Gives an engine to a shard that started without JetStream. Nothing may have subscribed for `service` yet.
    pub(crate) fn add_jetstream(&mut self, now: Instant, service: Arc<Service>) {
        let engine = Engine::new(self.dispatcher.connections.id, service, self.dispatcher.rng.u64(..));
        self.dispatcher.streams = Some(Box::new(Streams::new(engine, now)));
    }

    pub fn handle_open(&mut self, now: Instant, new_connection: NewConnection) -> ConnId {
        self.connections_at(now).open(new_connection)
    }

    pub fn handle_writable(&mut self, id: ConnId) {
        self.dispatcher.connections.flush_soon(id);
    }

    pub fn handle_sent(&mut self, now: Instant, id: ConnId, sent: Sent) {
        self.connections_at(now).handle_sent(id, sent);
        let Dispatcher { connections, payloads, .. } = &mut self.dispatcher;
        connections.table[id].socket.output.return_loans(|tail| payloads.share(tail));
    }

    pub fn handle_unacknowledged(&mut self, now: Instant, id: ConnId, bytes: usize) {
        self.connections_at(now).handle_unacknowledged(id, bytes);
    }

    /// Does the work that no socket prompts: rings, paused connections and timers. Returns whether messages moved.
    pub fn advance(&mut self, now: Instant) -> bool {
        self.dispatcher.connections.now = now;
        self.receive_batches();
        let mut has_moved = std::mem::take(&mut self.received).batches > 0;
        if self.dispatcher.port.reclaim() {
            has_moved = true;
            self.dispatcher.port.flush();
        }
        self.dispatcher.connections.fire_timers();
        if !self.tasks.is_empty() {
            self.run_tasks(now);
        }
        if self.dispatcher.requests_deadline().is_some_and(|at| at <= now) {
            self.dispatcher.expire_requests(&mut self.resolver);
        }
        has_moved |= self.resume_paused();
        self.dispatcher.connections.remove_orphans();
        if self.dispatcher.streams.is_some() {
            has_moved |= self.dispatcher.advance_streams(&mut self.resolver);
        }
        let Dispatcher { connections, port, .. } = &mut self.dispatcher;
        connections.advance_links();
        if connections.shared.sublist.changes.needs_wakes() {
            connections.shared.sublist.changes.take_wakes().for_each(|shard| port.wake(shard));
        }
        port.flush();
        connections.post_events();
        has_moved
    }

    /// Delivers the batches that are next in order, as far as this turn's budget goes.
    fn receive_batches(&mut self) {
        let Self { dispatcher, resolver, received, .. } = self;
        dispatcher.port.collect_batches();
        let mut budget = WorkBudget::resume(dispatcher.connections.work, received.work);
        while received.batches < BATCHES_PER_TURN_MAX
            && !budget.is_spent(dispatcher.connections.work, dispatcher.connections.flush_due.len())
            && let Some((from, batch)) = dispatcher.port.receive()
        {
            let last_message = dispatcher.port.last_message();
            dispatcher.receive_batch(resolver, &batch);
            if dispatcher.port.last_message() != last_message {
                // The return lets the sender's barrier pass, so what the batch has sent further must be numbered first.
                dispatcher.port.flush();
            }
            dispatcher.port.send_back(from, batch);
            received.batches += 1;
        }
        received.work = budget.used(dispatcher.connections.work);
    }

    /// A sleeping shard that must be woken.
    pub fn poll_wake(&mut self) -> Option<ShardId> {
        self.dispatcher.port.poll_wake()
    }

    /// Replaces the contents of `due` with the connections that have output to send.
    pub fn take_flushes(&mut self, due: &mut Vec<ConnId>) {
        self.dispatcher.connections.take_flushes(due);
    }

    pub fn output(&self, id: ConnId) -> impl Iterator<Item = &[u8]> {
        self.dispatcher.connections.table[id].socket.sendable()
    }

    pub fn poll_action(&mut self) -> Option<(ConnId, Action)> {
        let connections = &mut self.dispatcher.connections;
        let (id, action) = connections.actions.pop_front()?;
        if action == Action::Close {
            let conn = connections.table.remove(id);
            if conn.socket.input.pause().is_some() {
                self.paused.retain(|&paused| paused != id);
            }
        }
        Some((id, action))
    }

    /// Whether nothing is left to do until an event, a wake or the deadline. If so, other shards now count this one as
    /// asleep, until [`Shard::handle_wake`].
    pub fn try_sleep(&mut self) -> bool {
        let connections = &self.dispatcher.connections;
        connections.flush_due.is_empty()
            && connections.actions.is_empty()
            && !connections.has_orphans()
            && !connections.has_link_work()
            && connections.notices.is_empty()
            && !connections.events.has_unposted()
            && self.tasks.is_empty()
            && !self.dispatcher.streams.as_ref().is_some_and(|streams| streams.is_busy(&self.dispatcher.port))
            && !self.paused.iter().any(|&id| self.may_resume(id))
            && self.dispatcher.port.try_sleep(self.is_stopping || !self.paused.is_empty())
    }

    pub fn handle_wake(&mut self) {
        self.dispatcher.port.mark_awake();
    }

    pub fn deadline(&self) -> Option<Instant> {
        let streams = self.dispatcher.streams.as_ref().and_then(|streams| streams.deadline());
        let (timer, requests) = (self.dispatcher.connections.next_timer(), self.dispatcher.requests_deadline());
        [timer, requests, self.next_stall_check(), streams].into_iter().flatten().min()
    }

    /// The first step of a shutdown: discards input from now on. What has been read is still carried out.
    pub fn stop_reading(&mut self) {
        self.is_stopping = true;
        self.dispatcher.streams.iter_mut().for_each(|streams| streams.engine.stop());
    }

    /// Whether every message that this shard has read is in its subscribers' output.
    pub fn has_delivered_all(&self) -> bool {
        self.paused.is_empty()
            && self.dispatcher.port.is_drained()
            && self.dispatcher.streams.as_ref().is_none_or(|streams| streams.engine.has_answered_all())
    }

    /// The second step, once every shard has delivered all: closes each connection after its output.
    pub fn close_all(&mut self, now: Instant) {
        let connections = self.connections_at(now);
        connections.table.ids().into_iter().for_each(|id| connections.close(id, CloseReason::ServerShutdown));
    }

    /// After `close_all`: whether the last connection has closed, and the streams are on disk.
    pub fn has_stopped(&self) -> bool {
        self.dispatcher.connections.table.is_empty()
            && self.dispatcher.streams.as_ref().is_none_or(|streams| streams.engine.has_stopped())
    }

    pub fn resolver_stats(&self) -> ResolverStats {
        self.resolver.stats()
    }

    fn connections_at(&mut self, now: Instant) -> &mut Connections {
        self.dispatcher.connections.now = now;
        &mut self.dispatcher.connections
    }
}
