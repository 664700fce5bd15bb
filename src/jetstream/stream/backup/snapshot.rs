//! Sends a snapshot: the stream and its consumers exactly as they were at the request, whatever happens to them since.
//!
//! A worker reads and packs a step at a time, and the stream only cuts that into chunks. It holds two steps and a chunk at
//! most, and sends no faster than its receiver reads and acknowledges.

use std::io;

use tracing::{info, warn};

use crate::base::ids::{ConnAddr, StreamSeq};
use crate::base::time::{Nanos, SteadyTime, Timestamp};
use crate::jetstream::address::CommandKind;
use crate::jetstream::api::advisory::{Advisory, Client};
use crate::jetstream::api::response::StateInfo;
use crate::jetstream::api::stream::transfer::{Event, SnapshotRequest, Transfer};
use crate::jetstream::archive::Writer;
use crate::jetstream::context::{Context, Readiness, Subscribers};
use crate::jetstream::output::{OutputKind, Parts};
use crate::jetstream::stream::access::StreamAccess;
use crate::jetstream::stream::state::{StreamState, consumer_note};
use crate::store::{Access, CommitId, Condition, Delegated, Found, Wait};

/// Clients subscribe after the answer, and until then a wildcard of theirs would swallow the chunks.
const SUBSCRIBER_TIMEOUT: Nanos = Nanos::from_secs(2);
const ACK_TIMEOUT: Nanos = Nanos::from_secs(5);
const POLL: Nanos = Nanos::from_millis(2);
/// The next step is made while less than this, or than a chunk, is left of the last.
const PACKED_BYTES_ENOUGH: usize = 512 << 10;
/// No chunk is added while the stream and its shard have this much to send.
const UNSENT_BYTES_ENOUGH: usize = 1 << 20;
const CHUNK_COST: u32 = 2_000;

/// The writer, and the bytes that it has made.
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

/// What the stream's commands mean for a snapshot.
#[derive(Clone, Copy)]
pub struct CommandStatus {
    /// A command is midway, so no message may be removed.
    pub is_midway: bool,
    /// Commands wait in the inbox, and the ack of a chunk may be among them.
    pub are_waiting: bool,
}

/// Why a snapshot goes no further for now, or at all.
pub enum SnapshotStop {
    Wait,
    /// The stream must remove this message, and then let the snapshot go on.
    Damaged(Found),
    Ended(SnapshotEnd),
}

pub enum SnapshotEnd {
    Complete,
    NoInterest,
    NoFlow,
    Failed(String),
}

impl From<Wait> for SnapshotStop {
    fn from(Wait: Wait) -> Self {
        Self::Wait
    }
}

fn failed(cause: impl ToString) -> SnapshotStop {
    SnapshotStop::Ended(SnapshotEnd::Failed(cause.to_string()))
}

pub struct Snapshot {
    request: SnapshotRequest,
    client: Client,
    started: Timestamp,
    /// What the subjects start with on which chunks are acknowledged.
    ack_prefix: String,
    /// Nothing is read before this commit is done.
    commit: CommitId,
    receiver: Receiver,
    packing: Packing,
    packed: Vec<u8>,
    /// How much of `packed` has gone.
    sent_bytes: usize,
    sent_chunks: usize,
    unacked_chunks: usize,
    /// The damaged message that fails a snapshot with `jsck`.
    damaged: Option<StreamSeq>,
    /// When the snapshot last sent a chunk, or had none to send.
    moved_at: SteadyTime,
    wake_at: Option<SteadyTime>,
}

impl Snapshot {
    /// Freezes the stream, whose state `info` describes, and subscribes to the acks of the chunks.
    pub fn begin(
        cx: &mut Context,
        stream: &mut StreamAccess<'_>,
        request: SnapshotRequest,
        client: Client,
        info: &StateInfo,
    ) -> Result<Self, Wait> {
        let frozen = stream.state.store_mut().freeze(cx.now)?;
        let mut notes = Vec::from_iter(stream.state.positions().notes());
        let position_count = notes.len();
        // A mirror or a source makes its hidden consumer again when it needs one.
        let consumers = stream.state.consumers().iter().filter(|it| !request.no_consumers && !it.config().direct);
        notes.extend(consumers.map(consumer_note));
        let archived = StateInfo { consumer_count: notes.len() - position_count, ..info.clone() };
        let (name, commit) = (stream.name().to_owned(), frozen.commit);
        info!("Starting snapshot for stream '{} > {name}'", stream.account.name.escape_debug());
        let ack_prefix = format!("$JS.SNAPSHOT.ACK.{name}.{}.", cx.random_name(22));
        stream.subscriptions.open(&*cx.host, format!("{ack_prefix}>"), CommandKind::Transfer);
        let snapshot = Self {
            request,
            client,
            started: cx.time_of_day(),
            ack_prefix,
            commit,
            receiver: Receiver::AwaitedUntil(cx.now + SUBSCRIBER_TIMEOUT),
            packing: Packing::Idle(Box::new(Writer::new(name, archived, notes, frozen, cx.time_of_day()))),
            packed: Vec::new(),
            sent_bytes: 0,
            sent_chunks: 0,
            unacked_chunks: 0,
            damaged: None,
            moved_at: cx.now,
            wake_at: None,
        };
        snapshot.advise(cx, stream, Event::SnapshotCreate { state: info });
        Ok(snapshot)
    }

    pub fn deadline(&self) -> Option<SteadyTime> {
        self.wake_at
    }

    /// Ignores the acks of other snapshots' chunks.
    pub fn handle_ack(&mut self, subject: &[u8]) {
        if subject.starts_with(self.ack_prefix.as_bytes()) {
            self.unacked_chunks = self.unacked_chunks.saturating_sub(1);
        }
    }

    /// Sends chunks for as long as it can.
    pub fn run(
        &mut self,
        cx: &mut Context,
        stream: &mut StreamAccess<'_>,
        subscribers: &mut impl Subscribers,
        commands: CommandStatus,
    ) -> SnapshotStop {
        self.wake_at = None;
        if let Some(seq) = self.damaged {
            return failed(format_args!("message {} is damaged", seq.0));
        }
        self.send_chunks(cx, stream, subscribers, commands).err().unwrap_or(SnapshotStop::Ended(SnapshotEnd::Complete))
    }

    /// Returns `Ok` once the last chunk has gone.
    fn send_chunks(
        &mut self,
        cx: &mut Context,
        stream: &mut StreamAccess<'_>,
        subscribers: &mut impl Subscribers,
        commands: CommandStatus,
    ) -> Result<(), SnapshotStop> {
        let (reader, chunk_bytes) = (self.find_receiver(cx, stream)?, self.request.chunk_bytes());
        loop {
            let is_packing_held = match self.pack_more(stream.state, commands) {
                Ok(()) => false,
                Err(SnapshotStop::Wait) => true,
                Err(stop) => return Err(stop),
            };
            let (rest, destination) = (&self.packed[self.sent_bytes..], self.request.deliver_subject.as_bytes());
            let is_last = rest.len() < chunk_bytes && matches!(self.packing, Packing::Done);
            let is_held_up = stream.outbox.bytes() + cx.outputs.ready_bytes() > UNSENT_BYTES_ENOUGH;
            if is_last && rest.is_empty() {
                return Ok(());
            } else if rest.len() < chunk_bytes && !is_last || is_held_up {
                self.wake_at = (is_held_up || is_packing_held).then_some(cx.now + POLL);
                self.moved_at = cx.now;
                return Err(SnapshotStop::Wait);
            }
            let is_window_full = self.unacked_chunks >= self.request.chunks_max();
            if is_window_full || subscribers.readiness(stream.address.account, destination, reader) == Readiness::Busy {
                if cx.now >= self.moved_at + ACK_TIMEOUT && !commands.are_waiting {
                    return Err(SnapshotStop::Ended(SnapshotEnd::NoFlow));
                }
                self.wake_at = Some(cx.now + if is_window_full { 50 * POLL } else { POLL });
                return Err(SnapshotStop::Wait);
            }
            let payload = &rest[..rest.len().min(chunk_bytes)];
            stream.state.store().spend(CHUNK_COST + payload.len() as u32 / 4)?;
            let reply = format!("{}{}.{}", self.ack_prefix, payload.len(), self.sent_chunks + 1);
            let reply = if is_last { b"" } else { reply.as_bytes() };
            send(cx, stream, Parts { destination, reply, payload, ..Parts::default() });
            self.sent_bytes += payload.len();
            self.sent_chunks += usize::from(!is_last);
            self.unacked_chunks += 1;
            self.moved_at = cx.now;
        }
    }

    /// Returns the connection that sets the pace.
    fn find_receiver(&mut self, cx: &Context, stream: &StreamAccess<'_>) -> Result<ConnAddr, SnapshotStop> {
        let subscriber = stream.subscriptions.deliver_subjects().find_subscriber(cx, &self.request.deliver_subject, "");
        self.receiver = match (&self.receiver, subscriber) {
            (_, Some(reader)) => Receiver::Subscribed(reader),
            (Receiver::Subscribed(_), None) => return Err(SnapshotStop::Ended(SnapshotEnd::NoInterest)),
            (&Receiver::AwaitedUntil(until), None) if cx.now < until => {
                self.wake_at = Some(cx.now + POLL);
                self.moved_at = cx.now;
                return Err(SnapshotStop::Wait);
            }
            _ => Receiver::Unknown,
        };
        Ok(if let Receiver::Subscribed(reader) = self.receiver { reader } else { stream.address.conn() })
    }

    /// Takes the step that has been made, and has the next made in good time. It waits only to look into damage.
    fn pack_more(&mut self, state: &mut StreamState, commands: CommandStatus) -> Result<(), SnapshotStop> {
        if let Packing::Busy(step) = &self.packing
            && let Some((writer, bytes)) = step.take()
        {
            self.packed.drain(..std::mem::take(&mut self.sent_bytes));
            self.packed.extend(bytes.map_err(failed)?);
            state.store().charge(self.packed.len() as u32 / 16);
            self.packing = Packing::Idle(writer);
        }
        let Packing::Idle(writer) = &mut self.packing else { return Ok(()) };
        while let Some(&seq) = writer.unreadable.last() {
            let damaged = find_damaged(state, seq, commands)?;
            writer.unreadable.pop();
            if let Some(found) = damaged {
                self.damaged = self.request.jsck.then_some(seq);
                return Err(SnapshotStop::Damaged(found));
            }
        }
        if writer.lost_count() > 0 && self.request.jsck {
            return Err(failed("a message and its index are damaged"));
        }
        let has_enough = self.packed.len() - self.sent_bytes >= PACKED_BYTES_ENOUGH.max(self.request.chunk_bytes());
        if !writer.is_done() && (has_enough || state.store().committed() < self.commit) {
            return Ok(());
        }
        let Packing::Idle(mut writer) = std::mem::replace(&mut self.packing, Packing::Done) else { return Ok(()) };
        if writer.is_done() {
            state.store_mut().discard(writer);
        } else {
            self.packing = Packing::Busy(state.store_mut().delegate(move |disk| {
                let bytes = writer.step(disk);
                (writer, bytes)
            }));
        }
        Ok(())
    }

    /// Tells the receiver and whoever watches how the snapshot has ended.
    pub fn end(self, cx: &mut Context, stream: &mut StreamAccess<'_>, end: SnapshotEnd) {
        let (status, error) = match end {
            SnapshotEnd::Complete => ("204".into(), String::new()),
            SnapshotEnd::NoInterest => ("408 No Interest".into(), "no interest".into()),
            SnapshotEnd::NoFlow => ("408 No Flow Response".into(), "no flow response".into()),
            SnapshotEnd::Failed(cause) => (format!("500 {}", cause.replace(char::is_control, " ")), cause),
        };
        // nats-server ends a snapshot of less than a chunk without a status.
        let is_bare = error.is_empty() && self.sent_chunks == 0;
        let headers = if is_bare { String::new() } else { format!("NATS/1.0 {status}\r\n\r\n") };
        let destination = self.request.deliver_subject.as_bytes();
        send(cx, stream, Parts { destination, headers: headers.as_bytes(), ..Parts::default() });
        stream.subscriptions.close(&*cx.host, &self.ack_prefix);
        self.advise(cx, stream, Event::SnapshotComplete { start: self.started, end: cx.time_of_day(), error: &error });
        let (account, name) = (stream.account.name.escape_debug(), stream.name());
        match error.as_str() {
            "" => info!("Completed snapshot for stream '{account} > {name}'"),
            _ => warn!("Snapshot for stream '{account} > {name}' failed: {error}"),
        }
        // A store that is on its way out takes no more requests.
        if *stream.state.store().condition() == Condition::Ready {
            stream.state.store_mut().discard(self.packing);
        }
    }

    fn advise(&self, cx: &mut Context, stream: &mut StreamAccess<'_>, event: Event<'_>) {
        let name = stream.name().to_owned();
        let advisory = Advisory::Transfer(Transfer { stream: &name, event, client: &self.client });
        match stream.state.store().condition() {
            Condition::Ready => stream.advise(cx, &advisory),
            _ => cx.compose(&advisory, |outputs, parts| outputs.push(OutputKind::Publish, parts)),
        }
    }
}

/// Sends an output behind the stream's earlier ones, unless those will never leave.
fn send(cx: &mut Context, stream: &mut StreamAccess<'_>, parts: Parts<'_>) {
    match stream.state.store().condition() {
        Condition::Ready => stream.send(cx, OutputKind::Publish, parts),
        _ => cx.outputs.push(OutputKind::Publish, parts),
    }
}

/// A message that the snapshot could not read was erased meanwhile, unless the stream still has it.
fn find_damaged(state: &StreamState, seq: StreamSeq, commands: CommandStatus) -> Result<Option<Found>, SnapshotStop> {
    if commands.is_midway || state.consumers().is_rebuilding() {
        return Err(SnapshotStop::Wait);
    }
    state.store().spend(CHUNK_COST)?;
    let Some(found) = state.store().find(seq)? else { return Ok(None) };
    // The cache has it, or the disk failed only for a moment. A backup must not lack what the stream still serves.
    if state.store().read(&found, Access::Single)?.is_some() {
        return Err(failed(format_args!("message {} cannot be read from the disk", seq.0)));
    }
    Ok(Some(found))
}
