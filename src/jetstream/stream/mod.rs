//! A stream: its store and its consumers, as one state machine that takes commands in order.
//!
//! A command that needs the disk, or more than a slice of the turn, returns [`Wait`] and is tried again from the head of
//! the inbox. It changes nothing before its last wait, unless it keeps a [`Stage`]; while it does, nothing else touches
//! the store.

mod admin;
pub mod backup;
mod consumers;
mod inbox;
mod ingest;
mod notes;
pub mod offline;
mod outputs;
mod pacing;
mod query;
mod retention;
mod sourcing;
mod subscriptions;
mod timesheets;

use self::ingest::atomic;
use self::query::direct;
use std::collections::VecDeque;
use std::sync::Arc;

use self::inbox::Inbox;
use self::ingest::Intake;
use self::ingest::batches::Batches;
pub use self::notes::Saved;
use self::outputs::Outline;
pub use self::pacing::PACING_POLL;
use self::retention::Backlog;
use self::retention::agenda::Agenda;
use self::retention::sweep::Sweeps;
use self::subscriptions::Subscriptions;
use super::address::{Address, CommandKind};
use super::api::advisory::{Action, Advisory};
use super::api::{Compression, PubAck, Retention, Storage, StreamConfig};
use super::catalog::account::JetStreamAccount;
use super::catalog::listing::{Listing, StreamSummary};
use super::catalog::registry::Place;
use super::consumer::{ConsumerId, ConsumerTable};
use super::context::{Command, Context, Subscribers};
use super::host::{Host, StreamUsage};
use super::output::Outbox;
use crate::base::ids::StreamSeq;
use crate::base::time::{Nanos, SteadyTime, Timestamp};
use crate::rings::Senders;
use crate::store::{
    CommitId, Completion, Condition, Cursor, Folder, LastSearch, NextSearch, Request, Store, SubjectListing, Survey,
    Wait,
};

/// Consumers' progress and unconfirmed removals go to the log within this.
const FLUSH_AFTER: Nanos = Nanos::from_millis(200);
/// What a command from the inbox is charged, and what one that comes straight from a connection may use.
const COMMAND_COST: u32 = 100;
const COMMAND_GRANT: u32 = 400;

/// How far the command at the head of the inbox has come.
#[derive(Default)]
enum Stage {
    #[default]
    Start,
    FindingLast(LastSearch),
    /// Its search is over, and it may still have to wait for something else.
    Found(StreamSeq),
    /// A cursor is being made from this sequence.
    Surveying(StreamSeq, Box<Survey>),
    Seeking(NextSearch),
    Purging {
        cursor: Cursor,
        left: u64,
        purged: u64,
    },
    Describing {
        subjects: Option<SubjectListing>,
        next: StreamSeq,
        deleted: Vec<u64>,
    },
    Serving(Box<direct::Serving>),
    Committing(Box<atomic::Commit>),
    Erasing,
    /// Its change is made, and this commit covers it.
    Applied(CommitId),
}

pub struct Stream {
    address: Address,
    js_account: Arc<JetStreamAccount>,
    subscriptions: Subscriptions,
    listing: Arc<Listing>,
    config: Arc<StreamConfig>,
    created: Timestamp,
    /// It has issued all its sequences itself, unlike a mirror and a stream that was restored or imported.
    began_empty: bool,
    pub_ack: PubAck,
    /// The lower of `max_bytes` and the server's cap.
    bytes_max: u64,
    store: Store,
    consumers: ConsumerTable,
    transfers: backup::Transfers,

    inbox: Inbox,
    senders: Senders,
    stage: Stage,
    backlog: Backlog,
    sweeps: Sweeps,
    batches: Batches,
    intake: Intake,
    agenda: Agenda,
    sourcing: Option<Box<sourcing::Sourcing>>,
    outbox: Outbox,
    /// Summaries for the listing, each waiting for its commit; one per commit.
    summaries: VecDeque<(CommitId, StreamSummary)>,
    /// What the last summary was drawn from; `None` if it must be drawn again.
    drawn: Option<Outline>,

    flush_at: Option<SteadyTime>,
    retry_at: Option<SteadyTime>,
    /// When the oldest message or id is next looked at.
    expire_at: Option<SteadyTime>,
    /// What the quotas count for the stream.
    reported: StreamUsage,
    is_congested: bool,
    /// A message has gone for another reason than a limit, since the last publish.
    has_made_room: bool,
    /// Its creation has yet to be announced.
    is_new: bool,
    /// It has left the trie, on its way to being deleted.
    is_unsubscribed: bool,
    has_stopped: bool,
    is_gone: bool,
    /// It only keeps its memory between uses.
    matched: Vec<ConsumerId>,
}

impl Stream {
    pub fn create(
        host: &dyn Host,
        place: Place,
        config: Arc<StreamConfig>,
        created: Timestamp,
        (folder, seed): (Folder, u64),
    ) -> Self {
        let last_seq = StreamSeq(config.first_seq.saturating_sub(1));
        let began_empty = config.mirror.is_none();
        let store = match config.storage {
            Storage::Memory => Store::in_memory_after(last_seq),
            Storage::File => {
                let mut first_notes = vec![notes::of_stream(&place.js_account.name, &config, created)];
                first_notes.extend(began_empty.then(notes::of_empty_beginning));
                Store::create_after(last_seq, folder, seed, first_notes)
            }
        };
        Self { is_new: true, began_empty, ..Self::new(host, place, config, created, store, ConsumerTable::default()) }
    }

    fn new(
        host: &dyn Host,
        Place { address, js_account, listing }: Place,
        config: Arc<StreamConfig>,
        created: Timestamp,
        mut store: Store,
        consumers: ConsumerTable,
    ) -> Self {
        store.set_durability(host.durability(&config));
        listing.consumers().extend(consumers.iter().map(|consumer| consumer.name().into()));
        let mut stream = Self {
            address,
            js_account,
            subscriptions: Subscriptions::new(address),
            listing,
            created,
            began_empty: false,
            pub_ack: PubAck::new(&config.name).in_domain(host.domain()),
            bytes_max: config.bytes_max(&host.settings().into()).unwrap_or(u64::MAX),
            backlog: Backlog::after_change(&config),
            sweeps: Sweeps::default(),
            intake: Intake::new(&config, created.0 as u64),
            agenda: Agenda::default(),
            sourcing: None,
            config,
            store,
            consumers,
            transfers: Default::default(),
            inbox: Inbox::default(),
            senders: Senders::default(),
            stage: Stage::Start,
            batches: Batches::default(),
            outbox: Outbox::default(),
            summaries: VecDeque::new(),
            drawn: None,
            flush_at: None,
            retry_at: None,
            expire_at: None,
            reported: StreamUsage::default(),
            is_congested: false,
            has_made_room: false,
            is_new: false,
            is_unsubscribed: false,
            has_stopped: false,
            is_gone: false,
            matched: Vec::new(),
        };
        stream.follow_origins(host);
        stream.follow_account(host);
        stream
    }

    #[inline]
    pub fn address(&self) -> Address {
        self.address
    }

    /// Carries out a command now if it can, and otherwise in its turn. `run` must follow.
    #[inline]
    pub fn handle(&mut self, cx: &mut Context, command: &Command<'_>) {
        self.store.grant(COMMAND_GRANT);
        if !self.inbox.is_empty() || self.key_to_warm(command).is_some() || self.attempt(cx, command).is_err() {
            self.inbox.push(command);
        }
        if self.is_congested {
            self.count_sender(cx, command);
        }
        self.update_congestion(cx);
    }

    #[inline]
    fn attempt(&mut self, cx: &mut Context, command: &Command<'_>) -> Result<(), Wait> {
        if self.sourcing.is_some() && command.kind != CommandKind::Copy {
            self.pause_sourcing();
        }
        if self.transfers.is_restoring() {
            return self.attempt_restoring(cx, command);
        }
        if *self.store.condition() != Condition::Ready {
            return self.attempt_unready(cx, command);
        }
        if !self.is_storing_batch() {
            self.wait_for_output_room(cx)?;
        }
        if !self.is_midway() {
            self.catch_up(cx)?;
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
        !matches!(self.stage, Stage::Start)
    }

    /// Finishes what must come before any command or delivery.
    #[inline]
    fn catch_up(&mut self, cx: &mut Context) -> Result<(), Wait> {
        if std::mem::take(&mut self.is_new) {
            self.advise(cx, &Advisory::Stream { stream: &self.config.name.clone(), action: Action::Create });
        }
        if self.consumers.is_rebuilding() {
            self.consumers.continue_rebuild(&self.store)?;
        }
        if self.store.recount()? {
            self.consumers.forget_cursors();
        }
        self.enforce_limits(cx)
    }

    pub fn handle_completion(&mut self, now: SteadyTime, completion: Completion) {
        self.store.handle_completion(now, completion);
        self.consumers.wake_stalled();
    }

    /// Does a slice of each kind of work, and returns whether any is left that waits for nothing.
    pub fn run(&mut self, cx: &mut Context, subscribers: &mut impl Subscribers, is_stopping: bool) -> bool {
        if self.retry_at.take_if(|at| *at <= cx.now).is_some() | self.store.take_has_fetched() {
            self.consumers.wake_stalled();
        }
        if self.failure().is_some() {
            self.release(cx);
        }
        self.store.refuel();
        self.drain_inbox(cx);
        self.expire_batches(cx);
        self.pause_sourcing();
        let mut has_more = self.store.is_spent() | self.run_transfers(cx, subscribers, is_stopping);
        if *self.store.condition() == Condition::Ready && self.subscriptions.is_dormant() {
            self.persist(cx, is_stopping);
        } else if *self.store.condition() == Condition::Ready {
            self.store.refuel();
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
            has_more |= self.store.is_spent() || is_caught_up && !is_stopping && self.consumers.has_awake();
            self.persist(cx, is_stopping);
        }
        self.has_stopped = is_stopping && self.store.sync_all(cx.now);
        self.store.advance(cx.now);
        has_more |= self.store.has_fetched();
        self.release(cx);
        if matches!(self.store.condition(), Condition::Destroyed | Condition::NotCreated(_)) {
            self.leave(cx);
        }
        self.report_usage(&*cx.host);
        self.update_congestion(cx);
        has_more
    }

    fn drain_inbox(&mut self, cx: &mut Context) {
        let mut inbox = std::mem::take(&mut self.inbox);
        while let Some(command) = inbox.front()
            && let bytes_before = self.outbox.bytes()
            && self.store.spend(COMMAND_COST).is_ok()
        {
            self.look_ahead(&inbox);
            if self.attempt(cx, &command).is_err() {
                break;
            }
            if let Some((came, sheet)) = inbox.pop() {
                self.outbox.attach(bytes_before, &sheet, (cx.now - came).0 as u64);
            }
        }
        self.inbox = inbox;
    }

    /// Logs what is due, and notes what lists are to say once it is durable.
    fn persist(&mut self, cx: &Context, is_stopping: bool) {
        if self.consumers.has_dirty() || self.store.has_uncommitted() {
            self.flush_at.get_or_insert(cx.now + FLUSH_AFTER);
        }
        if self.flush_at.take_if(|at| *at <= cx.now || is_stopping).is_some() {
            self.log_progress();
            self.store.hurry();
        }
        if self.store.wants_checkpoint() {
            self.log_progress();
            self.store.checkpoint_with(cx.now, self.all_notes(), self.agenda.snapshot());
        }
        self.store.set_compression(self.config.compression == Compression::S2);
        let is_read = self.consumers.len() > 0 || self.config.allow_direct || self.config.allow_msg_counter;
        self.store.expect_readers(is_read);
        self.publish_summary();
    }

    fn keeps_for_consumers(&self) -> bool {
        self.config.retention != Retention::Limits
    }

    pub fn poll_request(&mut self) -> Option<Request> {
        self.store.poll_request()
    }

    pub fn deadline(&self) -> Option<SteadyTime> {
        let timers =
            [self.expire_at.filter(|_| !self.is_midway()), self.consumers.deadline(), self.sourcing_deadline()];
        let own = timers.into_iter().filter(|_| !self.subscriptions.is_dormant()).chain([self.flush_at]);
        let own = own.filter(|_| *self.store.condition() == Condition::Ready);
        own.chain([self.retry_at, self.batches.expire_at, self.store.deadline(), self.transfers.deadline()])
            .flatten()
            .min()
    }

    pub fn cache_bytes(&self) -> usize {
        self.store.cache_bytes()
    }

    /// Returns what is left.
    pub fn trim_cache(&mut self, bytes_max: usize) -> usize {
        self.store.trim_cache(bytes_max);
        self.store.cache_bytes()
    }

    pub fn has_answered_all(&self) -> bool {
        self.inbox.is_empty() && self.outbox.bytes() == 0
    }

    pub fn has_stopped(&self) -> bool {
        self.has_stopped
    }

    /// It has left the registry, and has no request under way.
    pub fn is_gone(&self) -> bool {
        self.is_gone
    }
}
