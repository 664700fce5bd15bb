//! A stream: a [`StreamState`] in a [`Role`], as one state machine that takes commands in order.
//!
//! A command that needs the disk, or more than a slice of the turn, returns [`Wait`] and is tried again from the head of
//! the inbox. It changes nothing before its last wait, unless it keeps a [`Stage`]; while it does, nothing else touches
//! the store.
//!
//! `Stream` itself keeps the decisions that need several of its parts: whether a message is stored (`ingest`), when one
//! goes (`retention`), and whose turn it is. Sourcing, restores, snapshots, batches, gets and the management of consumers
//! are types of their own. They borrow a [`StreamAccess`] or less, and hand back each message to store or remove.

mod access;
mod admin;
pub mod backup;
mod consumers;
mod error;
mod flow_control;
mod ingest;
mod observer;
mod offline;
mod origins;
mod outputs;
mod query;
mod recovered;
mod retention;
mod role;
mod sourcing;
mod stage;
pub mod standalone;
pub mod state;
mod subscriptions;
mod summaries;
#[cfg(test)]
mod tests;
mod timing;

use std::sync::Arc;

use self::access::StreamAccess;
use self::flow_control::congestion::Congestion;
use self::flow_control::inbox::Inbox;
pub use self::flow_control::pacing::PACING_POLL;
use self::ingest::Ingest;
use self::ingest::batches::Batches;
use self::ingest::lookahead::{key_to_warm, look_ahead};
pub use self::observer::EffectObserver;
pub use self::recovered::RecoveredStream;
use self::retention::Cleanup;
use self::role::Role;
use self::stage::Stage;
use self::state::{Change, StreamDefinition, StreamState};
use self::subscriptions::Subscriptions;
use self::summaries::Summaries;
pub use self::timing::StreamMark;
use super::address::{Address, CommandKind};
use super::api::advisory::{Action, Advisory};
use super::api::{PubAck, Storage, StreamConfig};
use super::catalog::account::JetStreamAccount;
use super::catalog::registry::Place;
use super::consumer::ConsumerId;
use super::context::{Command, Context, Subscribers};
use super::host::{Host, StreamUsage};
use super::output::Outbox;
use crate::base::ids::StreamSeq;
use crate::base::time::{Nanos, SteadyTime, Timestamp};
use crate::store::{Completion, Condition, Folder, Request, Store, Wait};

/// Consumers' progress and unconfirmed removals go to the log within this.
const FLUSH_AFTER: Nanos = Nanos::from_millis(200);
/// What a command from the inbox is charged, and what one that comes straight from a connection may use.
const COMMAND_COST: u32 = 100;
const COMMAND_GRANT: u32 = 400;

pub struct Stream {
    address: Address,
    js_account: Arc<JetStreamAccount>,
    /// All that outlives a restart. Every other field starts again from it.
    state: StreamState,
    role: Role,

    // What comes in.
    subscriptions: Subscriptions,
    inbox: Inbox,
    stage: Stage,
    congestion: Congestion,
    ingest: Ingest,
    batches: Batches,
    /// `None` unless the stream has ever had an origin.
    sourcing: Option<Box<sourcing::Sourcing>>,
    /// The consumers whose filters match the message that is being stored. It only keeps its memory between uses.
    matched: Vec<ConsumerId>,

    // What goes out.
    outbox: Outbox,
    pub_ack: PubAck,
    summaries: Summaries,
    transfers: backup::Transfers,
    /// What the quotas count for the stream.
    reported: StreamUsage,

    // What is yet to be done.
    cleanup: Cleanup,
    /// When consumers' progress and unconfirmed removals go to the log.
    flush_at: Option<SteadyTime>,
    /// When work that waits for no event is tried again.
    retry_at: Option<SteadyTime>,
    /// The server is shutting down, and the disk has everything.
    has_stopped: bool,
}

impl Stream {
    pub fn create(
        host: &dyn Host,
        place: Place,
        config: Arc<StreamConfig>,
        created: Timestamp,
        (folder, seed): (Folder, u64),
    ) -> Self {
        let account = place.js_account.name.to_string();
        let mut state = StreamState::in_memory(StreamDefinition { account, created, config: Arc::clone(&config) });
        state.store_mut().skip_until(StreamSeq(config.first_seq.saturating_sub(1)));
        if config.mirror.is_none() {
            state.change(Change::BeganEmpty);
        }
        if config.storage == Storage::File {
            state.create_files(folder, seed);
        }
        Self::new(host, place, state, Role::CREATED)
    }

    /// A stream from the disk, which lists show at once.
    pub fn open(host: &dyn Host, place: Place, recovered: RecoveredStream) -> Self {
        let mut stream = Self::new(host, place, recovered.state, Role::OPENED);
        stream.transfers = backup::Transfers::with_import_files(recovered.import_files);
        stream.show_at_once(host);
        stream
    }

    fn new(host: &dyn Host, Place { address, js_account, listing }: Place, mut state: StreamState, role: Role) -> Self {
        let config = Arc::clone(state.config());
        state.store_mut().set_durability(host.durability(&config));
        let summaries = Summaries::new(listing);
        summaries.list_consumers(&state);
        let mut stream = Self {
            address,
            js_account,
            role,
            subscriptions: Subscriptions::new(address),
            inbox: Inbox::default(),
            stage: Stage::Start,
            congestion: Congestion::default(),
            ingest: Ingest::new(host, &config, state.created().0 as u64),
            batches: Batches::default(),
            sourcing: None,
            matched: Vec::new(),
            outbox: Outbox::default(),
            pub_ack: PubAck::new(&config.name).in_domain(host.domain()),
            summaries,
            transfers: backup::Transfers::default(),
            reported: StreamUsage::default(),
            cleanup: Cleanup::new(&state),
            flush_at: None,
            retry_at: None,
            has_stopped: false,
            state,
        };
        stream.follow_origins(host);
        stream.follow_account(host);
        stream
    }

    #[inline]
    pub fn address(&self) -> Address {
        self.address
    }

    #[inline]
    fn access(&mut self) -> StreamAccess<'_> {
        let Self { address, js_account, state, outbox, subscriptions, .. } = self;
        StreamAccess { address: *address, account: js_account, state, outbox, subscriptions }
    }

    /// Subscribes or unsubscribes the stream, and moves its watches, as its account now requires.
    pub fn follow_account(&mut self, host: &dyn Host) {
        if self.role.is_leaving() {
            return;
        }
        let is_served = self.js_account.is_served() && !self.role.is_restoring();
        self.role.follow_account(is_served);
        let imports = self.js_account.outbound_imports();
        if is_served == self.subscriptions.is_suspended() {
            self.subscriptions.set_suspended(host, &self.state, self.role.captures_subjects(), !is_served);
            if is_served {
                self.reconnect_origins(host);
            }
            self.state.consumers_mut().forget_activity();
        }
        if self.subscriptions.follow_imports(host, self.state.consumers(), imports) {
            self.state.consumers_mut().forget_activity();
        }
    }

    /// Carries out a command now if it can, and otherwise in its turn. `run` must follow.
    #[inline]
    pub fn handle(&mut self, cx: &mut Context, command: &Command<'_>) {
        self.state.store().grant(COMMAND_GRANT);
        if !self.inbox.is_empty() || key_to_warm(&self.state, command).is_some() || self.attempt(cx, command).is_err() {
            self.inbox.push(command);
        }
        if self.congestion.is_congested() {
            self.count_sender(cx, command);
        }
        self.update_congestion(cx);
    }

    #[inline]
    fn attempt(&mut self, cx: &mut Context, command: &Command<'_>) -> Result<(), Wait> {
        if self.sourcing.is_some() && command.kind != CommandKind::Copy {
            self.pause_sourcing();
        }
        if self.role.is_restoring() {
            return self.attempt_restoring(cx, command);
        }
        if *self.state.store().condition() != Condition::Ready {
            return self.attempt_unready(cx, command);
        }
        if !self.is_storing_batch() {
            self.wait_for_output_room(cx)?;
        }
        if !self.is_midway() {
            self.catch_up(cx)?;
            if matches!(command.kind, CommandKind::Ack | CommandKind::Request) {
                self.state.store().pace_removals(cx.now)?;
            }
            if self.refuse_in_runaway_cycle(cx, command) {
                return Ok(());
            }
        }
        cx.client = command.client;
        match command.kind {
            CommandKind::Publish if self.is_batched(&command.message) => self.publish_batched(cx, &command.message)?,
            CommandKind::Traced if self.is_batched(&command.message) => {
                self.publish_batched_traced(cx, &command.message)?
            }
            CommandKind::Publish => self.publish(cx, &command.message)?,
            CommandKind::Traced => self.publish_traced(cx, &command.message)?,
            CommandKind::Ack => self.receive_ack(cx, command)?,
            CommandKind::Pull => self.receive_pull(cx, command)?,
            CommandKind::FlowControl => self.receive_flow_answer(cx, &command.message)?,
            CommandKind::DirectGet => self.get_directly(cx, &command.message)?,
            CommandKind::Interest => self.receive_interest(cx, command.message.subject),
            CommandKind::Request | CommandKind::Api => self.serve_request(cx, command)?,
            CommandKind::DeadLetter => self.receive_dead_letter_receipt(cx, command)?,
            CommandKind::Copy => self.receive_copy(cx, command)?,
            CommandKind::Transfer => self.receive_chunk_ack(command),
        }
        if self.is_midway() {
            self.stage = Stage::Start;
        }
        Ok(())
    }

    #[inline]
    fn is_midway(&self) -> bool {
        self.stage.is_midway()
    }

    /// Finishes what must come before any command or delivery.
    #[inline]
    fn catch_up(&mut self, cx: &mut Context) -> Result<(), Wait> {
        if self.role.poll_announcement() {
            self.advise(cx, &Advisory::Stream { stream: &self.state.config().name.clone(), action: Action::Create });
        }
        if self.state.consumers().is_rebuilding() {
            let (consumers, store, _) = self.state.split_consumers();
            consumers.continue_rebuild(store)?;
        }
        if self.state.store_mut().recount()? {
            self.state.consumers_mut().forget_cursors();
        }
        self.enforce_limits(cx)
    }

    pub fn handle_completion(&mut self, now: SteadyTime, completion: Completion) {
        self.state.store_mut().handle_completion(now, completion);
        self.state.consumers_mut().wake_stalled();
    }

    /// Does a slice of each kind of work, and returns whether any is left that waits for nothing.
    pub fn run(&mut self, cx: &mut Context, subscribers: &mut impl Subscribers, is_stopping: bool) -> bool {
        if self.retry_at.take_if(|at| *at <= cx.now).is_some() | self.state.store_mut().take_has_fetched() {
            self.state.consumers_mut().wake_stalled();
        }
        if self.failure().is_some() {
            self.release(cx);
        }
        self.state.store().reset_budget();
        self.drain_inbox(cx);
        self.expire_batches(cx);
        self.pause_sourcing();
        let mut has_more = self.state.store().is_spent() | self.run_transfers(cx, subscribers, is_stopping);
        if *self.state.store().condition() == Condition::Ready && !self.role.is_leader() {
            self.persist(cx, is_stopping);
        } else if *self.state.store().condition() == Condition::Ready {
            self.state.store().reset_budget();
            self.fire_consumer_timers(cx);
            let is_caught_up = !self.is_midway() && self.catch_up(cx).is_ok();
            let is_caught_up = self.run_sourcing(cx, is_caught_up && !is_stopping);
            if is_caught_up && !is_stopping {
                self.serve_consumers(cx, subscribers);
                _ = self.fire_schedules(cx);
            }
            if !self.is_midway() {
                self.expire(cx.clock());
            }
            if is_stopping {
                self.end_all_pulls(cx);
            }
            has_more |=
                self.state.store().is_spent() || is_caught_up && !is_stopping && self.state.consumers().has_awake();
            self.persist(cx, is_stopping);
        }
        self.has_stopped = is_stopping && self.state.store_mut().sync_all(cx.now);
        self.state.store_mut().advance(cx.now);
        has_more |= self.state.store().has_fetched();
        self.release(cx);
        if self.role.is_leaving() {
            self.finish_leaving(cx);
        } else if matches!(self.state.store().condition(), Condition::Destroyed | Condition::NotCreated(_)) {
            self.unregister(cx);
        }
        self.report_usage(&*cx.host);
        self.update_congestion(cx);
        has_more
    }

    fn drain_inbox(&mut self, cx: &mut Context) {
        let mut inbox = std::mem::take(&mut self.inbox);
        while let Some(command) = inbox.front()
            && let before = self.mark(command.kind)
            && self.state.store().spend(COMMAND_COST).is_ok()
        {
            look_ahead(&self.state, &inbox);
            if self.attempt(cx, &command).is_err() {
                break;
            }
            if let Some((came, timing)) = inbox.pop() {
                self.follow_effects(before, &timing, (cx.now - came).0 as u64);
            }
        }
        self.inbox = inbox;
    }

    /// Logs what is due, and notes what lists are to say once it is durable.
    fn persist(&mut self, cx: &Context, is_stopping: bool) {
        if self.state.consumers().has_dirty() || self.state.store().has_staged() {
            self.flush_at.get_or_insert(cx.now + FLUSH_AFTER);
        }
        if self.flush_at.take_if(|at| *at <= cx.now || is_stopping).is_some() {
            self.state.log_progress();
            self.state.store_mut().write_soon();
        }
        self.state.maintain(cx.now);
        self.publish_summary();
    }

    /// For the engine, which connects the store to the shard's journal.
    #[inline]
    pub fn store_mut(&mut self) -> &mut Store {
        self.state.store_mut()
    }

    pub fn poll_request(&mut self) -> Option<Request> {
        self.state.store_mut().poll_request()
    }

    pub fn deadline(&self) -> Option<SteadyTime> {
        let timers = [
            self.cleanup.deadline().filter(|_| !self.is_midway()),
            self.state.consumers().deadline(),
            self.sourcing_deadline(),
        ];
        let own = timers.into_iter().filter(|_| self.role.is_leader()).chain([self.flush_at]);
        let own = own.filter(|_| *self.state.store().condition() == Condition::Ready);
        own.chain([self.retry_at, self.batches.deadline(), self.state.store().deadline(), self.transfer_deadline()])
            .flatten()
            .min()
    }

    pub fn cache_bytes(&self) -> usize {
        self.state.store().cache_bytes()
    }

    /// Returns the bytes that are left in the cache.
    pub fn trim_cache(&mut self, bytes_max: usize) -> usize {
        self.state.store_mut().trim_cache(bytes_max);
        self.state.store().cache_bytes()
    }

    pub fn has_answered_all(&self) -> bool {
        self.inbox.is_empty() && self.outbox.bytes() == 0
    }

    pub fn has_stopped(&self) -> bool {
        self.has_stopped
    }

    /// Whether the stream has left the catalog, and has no request under way.
    pub fn is_gone(&self) -> bool {
        matches!(self.role, Role::Gone)
    }
}
