//! Sends a snapshot: the stream and its consumers exactly as they were at the request, whatever happens to them since.
//!
//! A worker reads and packs a step at a time, and the stream only cuts that into chunks. It holds two steps and a chunk at
//! most, and sends no faster than its receiver reads and acknowledges.

use std::io;

use tracing::{info, warn};

use crate::base::ids::{ConnAddr, StreamSeq};
use crate::base::time::{Nanos, SteadyTime, Timestamp};
use crate::jetstream::address::CommandKind;
use crate::jetstream::api::ApiError;
use crate::jetstream::api::advisory::Client;
use crate::jetstream::api::response::StateInfo;
use crate::jetstream::api::stream::transfer::{Event, SnapshotBegun, SnapshotRequest};
use crate::jetstream::archive::Writer;
use crate::jetstream::context::{Answer, Command, Context, Readiness, Subscribers};
use crate::jetstream::output::Parts;
use crate::jetstream::stream::Stream;
use crate::jetstream::stream::error::{CommandError, refuse_if};
use crate::jetstream::stream::query::state_info;
use crate::jetstream::stream::state::consumer_note;
use crate::store::{Access, CommitId, Condition, Delegated, Wait};

/// Of one stream at once.
const BACKUPS_MAX: usize = 8;
/// Clients subscribe after the answer, and until then a wildcard of theirs would swallow the chunks.
const SUBSCRIBER_TIMEOUT: Nanos = Nanos::from_secs(2);
const ACK_TIMEOUT: Nanos = Nanos::from_secs(5);
const POLL: Nanos = Nanos::from_millis(2);
/// The next step is made while less than this, or than a chunk, is left of the last.
const PACKED_BYTES_ENOUGH: usize = 512 << 10;
/// No chunk is added while the stream and its shard have this much to send.
const UNSENT_BYTES_ENOUGH: usize = 1 << 20;
const CHUNK_COST: u32 = 2_000;

/// The writer, and what it made.
type Step = (Box<Writer>, io::Result<Vec<u8>>);

enum Packing {
    Idle(Box<Writer>),
    Busy(Delegated<Step>),
    Done,
}

enum Receiver {
    AwaitedUntil(SteadyTime),
    Subscribed(ConnAddr),
    /// Nobody subscribed to the very subject in time. The chunks go out all the same.
    Unknown,
}

/// Why a snapshot goes no further for now, or at all.
enum SnapshotStop {
    Wait,
    NoInterest,
    NoFlow,
    Failed(String),
}

impl From<Wait> for SnapshotStop {
    fn from(Wait: Wait) -> Self {
        Self::Wait
    }
}

pub struct Backup {
    request: SnapshotRequest,
    client: Client,
    started: Timestamp,
    /// Of the subjects on which chunks are acknowledged.
    prefix: String,
    /// Nothing is read before this commit is done.
    commit: CommitId,
    receiver: Receiver,
    packing: Packing,
    packed: Vec<u8>,
    /// How much of `packed` has gone.
    sent_bytes: usize,
    sent_chunks: usize,
    unacked_chunks: usize,
    /// When it last sent, or had nothing to send.
    moved_at: SteadyTime,
    wake_at: Option<SteadyTime>,
}

impl Backup {
    pub fn deadline(&self) -> Option<SteadyTime> {
        self.wake_at
    }
}

impl Stream {
    pub(in crate::jetstream::stream) fn begin_backup(
        &mut self,
        cx: &mut Context,
        kind: &str,
        client: Client,
        request: SnapshotRequest,
    ) -> Result<Answer, CommandError> {
        request.check()?;
        refuse_if(self.transfers.backups.len() >= BACKUPS_MAX, || {
            ApiError::snapshot_failed(format_args!("the stream has {BACKUPS_MAX} snapshots under way"))
        })?;
        let state = state_info(&mut self.state)?;
        let (frozen, mut notes) =
            (self.state.store_mut().freeze(cx.now)?, Vec::from_iter(self.state.positions().notes()));
        let mut consumer_count = 0;
        // A mirror or a source makes its hidden consumer again when it needs one.
        for consumer in
            self.state.consumers().iter().filter(|consumer| !request.no_consumers && !consumer.config().direct)
        {
            notes.push(consumer_note(consumer));
            consumer_count += 1;
        }
        let (name, commit) = (self.state.config().name.clone(), frozen.commit);
        info!("Starting snapshot for stream '{} > {name}'", self.js_account.name.escape_debug());
        let prefix = format!("$JS.SNAPSHOT.ACK.{name}.{}.", cx.random_name(22));
        self.subscriptions.open(&*cx.host, format!("{prefix}>"), CommandKind::Transfer);
        let writer = Writer::new(name, StateInfo { consumer_count, ..state.clone() }, notes, frozen, cx.time_of_day());
        self.transfers.backups.push(Backup {
            request,
            client: client.clone(),
            started: cx.time_of_day(),
            prefix,
            commit,
            receiver: Receiver::AwaitedUntil(cx.now + SUBSCRIBER_TIMEOUT),
            packing: Packing::Idle(Box::new(writer)),
            packed: Vec::new(),
            sent_bytes: 0,
            sent_chunks: 0,
            unacked_chunks: 0,
            moved_at: cx.now,
            wake_at: None,
        });
        self.advise_of_transfer(cx, &client, Event::SnapshotCreate { state: &state });
        Ok(Answer::new(kind, &SnapshotBegun { config: self.state.config(), state: &state }))
    }

    pub(in crate::jetstream::stream) fn receive_chunk_ack(&mut self, Command { message, .. }: &Command<'_>) {
        let backups = self.transfers.backups.iter_mut();
        for backup in backups.filter(|backup| message.subject.starts_with(backup.prefix.as_bytes())) {
            backup.unacked_chunks = backup.unacked_chunks.saturating_sub(1);
        }
    }

    pub(super) fn run_backups(&mut self, cx: &mut Context, subscribers: &mut impl Subscribers, is_stopping: bool) {
        if self.transfers.backups.is_empty() {
            return;
        }
        let obstacle = match self.state.store().condition() {
            Condition::Failed(_) => Some("the stream has stopped after a disk error"),
            Condition::Ready if is_stopping => Some("the server is shutting down"),
            Condition::Ready => self.role.is_dormant().then_some("the account has lost JetStream"),
            _ => Some("the stream was deleted"),
        };
        let mut backups = std::mem::take(&mut self.transfers.backups);
        // The snapshots take turns at being the first to use the slice.
        backups.rotate_left(1);
        for mut backup in backups {
            backup.wake_at = None;
            match obstacle.map_or_else(
                || self.send_chunks(cx, subscribers, &mut backup),
                |it| Err(SnapshotStop::Failed(it.into())),
            ) {
                Err(SnapshotStop::Wait) => self.transfers.backups.push(backup),
                outcome => self.end_backup(cx, backup, outcome.err()),
            }
        }
        if self.transfers.backups.is_empty() {
            self.state.store_mut().thaw();
        }
    }

    /// `Ok` once the last has gone.
    fn send_chunks(
        &mut self,
        cx: &mut Context,
        subscribers: &mut impl Subscribers,
        backup: &mut Backup,
    ) -> Result<(), SnapshotStop> {
        let (reader, chunk_bytes) = (self.find_receiver(cx, backup)?, backup.request.chunk_bytes());
        loop {
            let packed = self.pack_more(cx, backup);
            if let Err(SnapshotStop::Failed(cause)) = packed {
                return Err(SnapshotStop::Failed(cause));
            }
            let (rest, destination) = (&backup.packed[backup.sent_bytes..], backup.request.deliver_subject.as_bytes());
            let is_last = rest.len() < chunk_bytes && matches!(backup.packing, Packing::Done);
            let is_held_up = self.outbox.bytes() + cx.outputs.ready_bytes() > UNSENT_BYTES_ENOUGH;
            if is_last && rest.is_empty() {
                return Ok(());
            } else if rest.len() < chunk_bytes && !is_last || is_held_up {
                backup.wake_at = (is_held_up || packed.is_err()).then_some(cx.now + POLL);
                backup.moved_at = cx.now;
                return Err(SnapshotStop::Wait);
            }
            let is_window_full = backup.unacked_chunks >= backup.request.chunks_max();
            if is_window_full || subscribers.readiness(self.address.account, destination, reader) == Readiness::Busy {
                // An ack may be waiting behind another command.
                if cx.now >= backup.moved_at + ACK_TIMEOUT && self.inbox.is_empty() {
                    return Err(SnapshotStop::NoFlow);
                }
                backup.wake_at = Some(cx.now + if is_window_full { 50 * POLL } else { POLL });
                return Err(SnapshotStop::Wait);
            }
            let payload = &rest[..rest.len().min(chunk_bytes)];
            self.state.store().spend(CHUNK_COST + payload.len() as u32 / 4)?;
            let reply = format!("{}{}.{}", backup.prefix, payload.len(), backup.sent_chunks + 1);
            let reply = if is_last { b"" } else { reply.as_bytes() };
            self.send_for_transfer(cx, Parts { destination, reply, payload, ..Parts::default() });
            backup.sent_bytes += payload.len();
            backup.sent_chunks += usize::from(!is_last);
            (backup.unacked_chunks, backup.moved_at) = (backup.unacked_chunks + 1, cx.now);
        }
    }

    /// The connection that sets the pace.
    fn find_receiver(&mut self, cx: &Context, backup: &mut Backup) -> Result<ConnAddr, SnapshotStop> {
        let subscriber = self.subscriptions.deliver_subjects().find_subscriber(cx, &backup.request.deliver_subject, "");
        backup.receiver = match (&backup.receiver, subscriber) {
            (_, Some(reader)) => Receiver::Subscribed(reader),
            (Receiver::Subscribed(_), None) => return Err(SnapshotStop::NoInterest),
            (&Receiver::AwaitedUntil(until), None) if cx.now < until => {
                (backup.wake_at, backup.moved_at) = (Some(cx.now + POLL), cx.now);
                return Err(SnapshotStop::Wait);
            }
            _ => Receiver::Unknown,
        };
        Ok(if let Receiver::Subscribed(reader) = backup.receiver { reader } else { self.address.conn() })
    }

    /// Takes the step that has been made, and has the next made in good time. It waits only to look into damage.
    fn pack_more(&mut self, cx: &mut Context, backup: &mut Backup) -> Result<(), SnapshotStop> {
        if let Packing::Busy(step) = &backup.packing
            && let Some((writer, bytes)) = step.take()
        {
            backup.packed.drain(..std::mem::take(&mut backup.sent_bytes));
            backup.packed.extend(bytes.map_err(|error| SnapshotStop::Failed(error.to_string()))?);
            self.state.store().charge(backup.packed.len() as u32 / 16);
            backup.packing = Packing::Idle(writer);
        }
        let Packing::Idle(writer) = &mut backup.packing else { return Ok(()) };
        while let Some(&seq) = writer.unreadable.last() {
            if self.drop_if_damaged(cx, seq)? && backup.request.jsck {
                return Err(SnapshotStop::Failed(format!("message {} is damaged", seq.0)));
            }
            writer.unreadable.pop();
        }
        if writer.lost_count() > 0 && backup.request.jsck {
            return Err(SnapshotStop::Failed("a message and its index are damaged".into()));
        }
        let has_enough =
            backup.packed.len() - backup.sent_bytes >= PACKED_BYTES_ENOUGH.max(backup.request.chunk_bytes());
        if !writer.is_done() && (has_enough || self.state.store().committed() < backup.commit) {
            return Ok(());
        }
        let Packing::Idle(mut writer) = std::mem::replace(&mut backup.packing, Packing::Done) else { return Ok(()) };
        if writer.is_done() {
            self.state.store_mut().discard(writer);
        } else {
            backup.packing = Packing::Busy(self.state.store_mut().delegate(move |disk| {
                let bytes = writer.step(disk);
                (writer, bytes)
            }));
        }
        Ok(())
    }

    /// A message that the snapshot could not read was erased meanwhile, unless the stream still has it.
    fn drop_if_damaged(&mut self, cx: &mut Context, seq: StreamSeq) -> Result<bool, SnapshotStop> {
        if self.is_midway() || self.state.consumers().is_rebuilding() {
            return Err(SnapshotStop::Wait);
        }
        self.state.store().spend(CHUNK_COST)?;
        let Some(found) = self.state.store().find(seq)? else { return Ok(false) };
        // The cache has it, or the disk failed only for a moment. A backup must not lack what the stream still serves.
        if self.state.store().read(&found, Access::Single)?.is_some() {
            return Err(SnapshotStop::Failed(format!("message {} cannot be read from the disk", seq.0)));
        }
        self.remove_damaged(cx, &found);
        Ok(true)
    }

    fn end_backup(&mut self, cx: &mut Context, backup: Backup, stop: Option<SnapshotStop>) {
        let (status, error) = match stop {
            Some(SnapshotStop::NoInterest) => ("408 No Interest".into(), "no interest".into()),
            Some(SnapshotStop::NoFlow) => ("408 No Flow Response".into(), "no flow response".into()),
            Some(SnapshotStop::Failed(cause)) => (format!("500 {}", cause.replace(char::is_control, " ")), cause),
            _ => ("204".into(), String::new()),
        };
        // nats-server ends a snapshot of less than a chunk without a status.
        let is_bare = error.is_empty() && backup.sent_chunks == 0;
        let headers = if is_bare { String::new() } else { format!("NATS/1.0 {status}\r\n\r\n") };
        let destination = backup.request.deliver_subject.as_bytes();
        self.send_for_transfer(cx, Parts { destination, headers: headers.as_bytes(), ..Parts::default() });
        self.subscriptions.close(&*cx.host, &backup.prefix);
        let event = Event::SnapshotComplete { start: backup.started, end: cx.time_of_day(), error: &error };
        self.advise_of_transfer(cx, &backup.client, event);
        let (account, stream) = (self.js_account.name.escape_debug(), &self.state.config().name);
        match error.as_str() {
            "" => info!("Completed snapshot for stream '{account} > {stream}'"),
            _ => warn!("Snapshot for stream '{account} > {stream}' failed: {error}"),
        }
        // A store that is on its way out takes no more requests.
        if *self.state.store().condition() == Condition::Ready {
            self.state.store_mut().discard(backup.packing);
        }
    }
}
