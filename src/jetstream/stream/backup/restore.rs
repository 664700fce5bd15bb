//! Restores a stream from the chunks of an archive. The stream appears whole and durable, or not at all: until then it
//! only holds its name, its subjects and its space, and a failure or a crash leaves none of them taken.
//!
//! A worker unpacks a step at a time, and the stream loads it in slices. A chunk is acknowledged once there is room
//! for it. As in nats-server, a failure is the answer to the empty chunk that ends the archive.

use std::collections::VecDeque;

use tracing::{info, warn};

use super::loading::{Loader, MessageIds};
use crate::base::ids::{ClientId, StreamSeq};
use crate::base::time::{Nanos, SteadyTime, Timestamp};
use crate::jetstream::address::CommandKind;
use crate::jetstream::api::advisory::{Action, Advisory, Client};
use crate::jetstream::api::message::headers;
use crate::jetstream::api::response::{self, StateInfo, StreamInfo};
use crate::jetstream::api::stream::transfer::{Event, RESTORED_RESPONSE, RestoreBegun, Transfer};
use crate::jetstream::api::{ApiError, Body, Request, Storage};
use crate::jetstream::archive::{Entry, Fault, Item, Reader, Summary};
use crate::jetstream::catalog::account::JetStreamAccount;
use crate::jetstream::catalog::memory_limit::Pressure;
use crate::jetstream::context::{Answer, Command, Context};
use crate::jetstream::host::{Host, StreamUsage};
use crate::jetstream::output::{OutputKind, Parts};
use crate::jetstream::stream::access::StreamAccess;
use crate::jetstream::stream::admin::parse;
use crate::jetstream::stream::error::{CommandError, refuse_if};
use crate::jetstream::stream::flow_control::inbox::Inbox;
use crate::jetstream::stream::state::{Change, StreamState};
use crate::store::{Condition, Delegated, Store, Wait};

/// How long the next chunk may take.
const CHUNK_TIMEOUT: Nanos = Nanos::from_secs(5);
/// With this much not yet unpacked, the next chunk waits.
const INPUT_BYTES_ENOUGH: usize = 512 << 10;

/// The reader, and the items that it has found.
type Step = (Box<Reader>, Result<Vec<Item>, Fault>);

enum Unpacking {
    Idle(Box<Reader>),
    Busy(Delegated<Step>),
    Done,
}

pub struct Restore {
    client: ClientId,
    /// What advisories say of that client; `None` until the request has been answered.
    requester: Option<Client>,
    started: Timestamp,
    /// Where chunks go; empty until the request has been answered.
    subject: String,
    /// When the restore last had a chunk, or work.
    active_at: SteadyTime,
    received_bytes: u64,
    input: Vec<u8>,
    /// The subject that awaits the outcome, once no chunk will follow. It may be empty.
    last_reply: Option<Vec<u8>>,
    unpacking: Unpacking,
    items: VecDeque<Item>,
    /// How much of the first item has been loaded.
    loaded_bytes: usize,
    /// What the archive says of the stream as a whole.
    summary: Summary,
    /// corelay's own archives list the ids, and give the last one here.
    last_id: Option<Vec<u8>>,
    /// All is loaded, and only the checkpoint is missing.
    is_loaded: bool,
    failure: Option<ApiError>,
}

/// How far a stream that is being restored may grow.
#[derive(Clone, Copy)]
pub struct RestoreLimits {
    /// The lower of the stream's `max_bytes` and the server's cap.
    pub bytes_max: u64,
    /// What the quotas count for the stream so far.
    pub reported: StreamUsage,
}

/// How a restore stands after a slice of its work.
#[derive(Clone, Copy, PartialEq)]
pub enum RestoreStatus {
    Waiting,
    /// The input has been taken, so a chunk that waits in the inbox has room now.
    MadeRoom,
    /// All of the archive is durable.
    Complete,
}

impl Restore {
    /// The restore that `client` has asked for, which begins once [`Restore::handle_request`] has that request.
    pub fn new(host: &dyn Host, stream: &str, client: ClientId, now: Timestamp) -> Self {
        // A stream adds headers to some messages, so they may be a little larger than a client could send.
        let reader = Reader::new(stream.into(), host.max_payload() + headers::BLOCK_BYTES_MAX, now);
        Self {
            client,
            requester: None,
            started: now,
            subject: String::new(),
            active_at: SteadyTime::starting_at(now),
            received_bytes: 0,
            input: Vec::new(),
            last_reply: None,
            unpacking: Unpacking::Idle(Box::new(reader)),
            items: VecDeque::new(),
            loaded_bytes: 0,
            summary: Summary::default(),
            last_id: None,
            is_loaded: false,
            failure: None,
        }
    }

    pub fn deadline(&self) -> Option<SteadyTime> {
        self.last_reply.is_none().then_some(self.active_at + CHUNK_TIMEOUT)
    }

    /// Whether the restore has failed and no chunk will follow, so that the stream's files can go.
    pub fn is_over(&self) -> bool {
        self.failure.is_some() && self.last_reply.is_some()
    }

    /// Takes a chunk, and turns away any other command but a request.
    pub fn handle_chunk(&mut self, cx: &mut Context, command: &Command<'_>) -> Result<(), Wait> {
        let message = &command.message;
        if command.kind != CommandKind::Transfer || self.last_reply.is_some() {
            cx.turn_away(command);
        } else if message.reply().is_empty() {
            self.abandon("each chunk requires a reply subject");
        } else if message.payload().is_empty() {
            self.last_reply = Some(message.reply().into());
        } else if self.input.len() >= INPUT_BYTES_ENOUGH {
            return Err(Wait);
        } else {
            self.input.extend_from_slice(if self.failure.is_none() { message.payload() } else { b"" });
            self.received_bytes += message.payload().len() as u64;
            self.active_at = cx.now;
            cx.outputs.push(OutputKind::Publish, Parts { destination: message.reply(), ..Parts::default() });
        }
        Ok(())
    }

    /// Answers the request that made the stream, and any other as if the stream were not there.
    pub fn handle_request(&mut self, cx: &mut Context, stream: &StreamAccess<'_>, command: &Command<'_>) {
        let request = parse(cx, command);
        let response_type = request.endpoint.response_type;
        if self.is_own(&request, command) {
            let (name, account) = (stream.name(), &stream.account.name);
            self.requester = Some(Client::of(command.message.headers(), account));
            info!("Starting restore for stream '{} > {name}'", account.escape_debug());
            self.subject = format!("$JS.SNAPSHOT.RESTORE.{name}.{}", cx.random_name(22));
            self.active_at = cx.now;
            cx.host.set_subscription(&self.subject, stream.address, CommandKind::Transfer, true);
            self.advise_now(cx, name, Event::RestoreCreate {});
            let begun = RestoreBegun { deliver_subject: &self.subject };
            return cx.answer_now(command, &Answer::new(response_type, &begun));
        }
        let error = match request.body {
            Ok(Body::StreamRestore(_)) => ApiError::restore_name_in_use(),
            Ok(Body::StreamCreate { .. }) => ApiError::stream_name_in_use(),
            body => body.err().unwrap_or_else(ApiError::stream_not_found),
        };
        cx.answer_now(command, &Answer::error(response_type, &error));
    }

    /// Whether this is the request that made the stream, and has yet to be answered.
    fn is_own(&self, request: &Request, command: &Command<'_>) -> bool {
        matches!(request.body, Ok(Body::StreamRestore(_))) && self.subject.is_empty() && command.client == self.client
    }

    /// Gives up if the client has stalled, or if there is an `obstacle` and the archive is not all loaded.
    pub fn check_health(&mut self, now: SteadyTime, are_commands_waiting: bool, obstacle: Option<&str>) {
        let is_starved = matches!(self.unpacking, Unpacking::Idle(_)) && self.items.is_empty() && self.input.is_empty();
        if !(is_starved || self.failure.is_some()) || are_commands_waiting {
            self.active_at = now;
        }
        let is_whole = self.is_loaded && self.failure.is_none();
        if let Some(obstacle) = obstacle.filter(|_| !is_whole) {
            self.abandon(obstacle);
        } else if self.deadline().is_some_and(|at| at <= now) {
            self.abandon("it is stalled");
        }
    }

    /// No more chunks are taken, and nobody is told.
    fn abandon(&mut self, cause: &str) {
        self.failure.get_or_insert_with(|| ApiError::restore_failed(cause));
        self.last_reply.get_or_insert_default();
    }

    /// Loads a slice of the archive. `store_failure` says why the store has stopped, if it has.
    pub fn run(
        &mut self,
        cx: &Context,
        stream: &mut StreamAccess<'_>,
        limits: RestoreLimits,
        store_failure: Option<ApiError>,
    ) -> RestoreStatus {
        let is_ready = *stream.state.store().condition() == Condition::Ready;
        let had_input = !self.input.is_empty();
        let outcome = match store_failure {
            Some(error) => Err(error.into()),
            None if is_ready && self.failure.is_none() => self.load_archive(cx, stream, limits),
            None => Err(CommandError::Wait),
        };
        match outcome {
            Ok(()) => return RestoreStatus::Complete,
            Err(CommandError::Wait) => {}
            Err(CommandError::Refused(error)) => {
                self.failure.get_or_insert(as_failure(error));
                self.input = Vec::new();
                self.items = VecDeque::new();
                self.unpacking = Unpacking::Done;
                if is_ready && !self.is_loaded {
                    stream.state.store_mut().clear();
                }
            }
        }
        if self.failure.is_some() && !stream.state.is_unfinished() {
            stream.state.change(Change::Unfinished);
        }
        if had_input && self.input.is_empty() { RestoreStatus::MadeRoom } else { RestoreStatus::Waiting }
    }

    /// Returns `Ok` once all of the archive is durable.
    fn load_archive(
        &mut self,
        cx: &Context,
        stream: &mut StreamAccess<'_>,
        limits: RestoreLimits,
    ) -> Result<(), CommandError> {
        if !self.is_loaded {
            stream.state.store_mut().recount()?;
        }
        while !self.is_loaded {
            self.unpack_more(stream.state.store_mut())?;
            self.load_item(cx, &mut Loader::new(stream.state, cx.clock()), stream.account, limits)?;
        }
        Loader::new(stream.state, cx.clock()).finish()
    }

    /// Loads the first item, or what is left of it.
    fn load_item(
        &mut self,
        cx: &Context,
        loader: &mut Loader<'_>,
        account: &JetStreamAccount,
        limits: RestoreLimits,
    ) -> Result<(), CommandError> {
        match self.items.front().ok_or(Wait)? {
            Item::Messages(bytes) => {
                let from_headers = MessageIds::FromHeaders { takes_short_ids: cx.limits.takes_short_ids };
                let ids = if self.last_id.is_none() { from_headers } else { MessageIds::Ignored };
                while let Some((entry, rest)) = Entry::read(&bytes[self.loaded_bytes..]) {
                    let size = loader.state().store().size_of(entry.content.len(), !entry.content.headers.is_empty());
                    limits.check(cx, account, loader.state(), size)?;
                    loader.load_message(&entry, ids)?;
                    self.loaded_bytes = bytes.len() - rest.len();
                }
            }
            Item::Ids(bytes) => {
                let mut rest = &bytes[self.loaded_bytes..];
                let loaded = loader.load_ids(&mut rest);
                self.loaded_bytes = bytes.len() - rest.len();
                loaded?;
                refuse_if(!rest.is_empty(), || {
                    ApiError::restore_failed(Fault::Damaged("an id cannot be read".into()))
                })?;
            }
            _ => loader.state().store().spend(0)?,
        }
        self.loaded_bytes = 0;
        match self.items.pop_front().expect("it was just seen") {
            Item::Messages(_) | Item::Ids(_) => {}
            Item::State(summary) => {
                limits.check(cx, account, loader.state(), summary.bytes)?;
                self.summary = summary;
            }
            Item::Native(last_id) => self.last_id = Some(last_id),
            Item::Note(note) => loader.load_note(&note)?,
            Item::Consumer(consumer) => {
                let name = consumer.config().name.clone();
                let loaded = loader.load_consumer(*consumer, &account.effective_limits().consumers);
                loaded.map_err(|it| ApiError::restore_failed(format_args!("consumer {name:?}: {}", it.description)))?;
            }
            Item::End => {
                loader.load_last(StreamSeq(self.summary.last_seq), self.summary.last_ts);
                if let Some(id) = self.last_id.take() {
                    loader.load_last_id(&id);
                }
                self.is_loaded = true;
            }
        }
        Ok(())
    }

    /// Takes the step that has been unpacked once the last is loaded, and starts the next.
    fn unpack_more(&mut self, store: &mut Store) -> Result<(), ApiError> {
        if let Unpacking::Busy(step) = &self.unpacking
            && self.items.is_empty()
            && let Some((reader, items)) = step.take()
        {
            self.items = items.map_err(ApiError::restore_failed)?.into();
            let is_end = matches!(self.items.back(), Some(Item::End));
            self.unpacking = if is_end { Unpacking::Done } else { Unpacking::Idle(reader) };
        }
        self.unpacking = match std::mem::replace(&mut self.unpacking, Unpacking::Done) {
            Unpacking::Idle(mut reader) if reader.has_more() || !self.input.is_empty() || self.last_reply.is_some() => {
                let input = if reader.has_more() { Vec::new() } else { std::mem::take(&mut self.input) };
                let is_last = self.last_reply.is_some() && self.input.is_empty();
                Unpacking::Busy(store.delegate(move |_| {
                    let items = reader.step(&input, is_last);
                    (reader, items)
                }))
            }
            other => other,
        };
        Ok(())
    }

    /// Ends the subscription to the chunks, if the request has been answered.
    pub fn unsubscribe(&self, host: &dyn Host, stream: &StreamAccess<'_>) {
        if !self.subject.is_empty() {
            host.set_subscription(&self.subject, stream.address, CommandKind::Transfer, false);
        }
    }

    /// Announces the restored stream and its consumers, and answers the last chunk with the stream's info.
    pub fn finish(self, cx: &mut Context, stream: &mut StreamAccess<'_>, state: StateInfo) {
        let config = (**stream.state.config()).clone();
        let name = &config.name;
        stream.advise(cx, &Advisory::Stream { stream: name, action: Action::Create });
        for id in stream.state.consumers().ids().collect::<Vec<_>>() {
            let consumer = stream.state.consumers()[id].name().to_owned();
            stream.advise(cx, &Advisory::Consumer { stream: name, consumer: &consumer, action: Action::Create });
        }
        let account = stream.account.name.escape_debug();
        info!("Completed restore of {} messages for stream '{account} > {name}'", state.messages);
        if let Some(client) = &self.requester {
            stream.advise(cx, &Advisory::Transfer(Transfer { stream: name, event: self.end_event(cx), client }));
        }
        let (created, ts) = (stream.state.created(), cx.time_of_day());
        let info = StreamInfo { config, created, state, domain: String::new(), origins: Default::default(), ts };
        let mut payload = Vec::new();
        response::write(&mut payload, RESTORED_RESPONSE, &info);
        let destination = self.last_reply.as_deref().unwrap_or_default();
        stream.send(cx, OutputKind::Answer, Parts { destination, payload: &payload, ..Parts::default() });
    }

    /// Says why the restore has failed. Of the commands in `inbox`, the request that made the stream gets the failure,
    /// and other requests go to the API again.
    pub fn report_failure(&self, cx: &mut Context, stream: &StreamAccess<'_>, mut inbox: Inbox) {
        let failure = match stream.state.store().condition() {
            Condition::NotCreated(cause) => ApiError::restore_failed(format_args!("cannot store it: {cause}")),
            _ => self.failure.clone().expect("only a failure ends a restore in this way"),
        };
        let (account, name) = (stream.account.name.escape_debug(), stream.name());
        warn!("Stream '{account} > {name}' was not restored: {}", failure.description);
        while let Some(command) = inbox.front() {
            if command.kind == CommandKind::Request {
                let request = parse(cx, &command);
                if self.is_own(&request, &command) {
                    cx.answer_now(&command, &Answer::error(request.endpoint.response_type, &failure));
                } else {
                    cx.turn_away(&command);
                }
            }
            inbox.pop();
        }
        self.unsubscribe(&*cx.host, stream);
        self.advise_now(cx, name, self.end_event(cx));
        let (destination, mut payload) = (self.last_reply.as_deref().unwrap_or_default(), Vec::new());
        response::write_error(&mut payload, RESTORED_RESPONSE, &failure);
        cx.outputs.push(OutputKind::Publish, Parts { destination, payload: &payload, ..Parts::default() });
    }

    fn end_event(&self, cx: &Context) -> Event<'static> {
        Event::RestoreComplete { start: self.started, end: cx.time_of_day(), bytes: self.received_bytes }
    }

    /// Sends an advisory that waits for no commit, if the request has been answered.
    fn advise_now(&self, cx: &mut Context, stream: &str, event: Event<'_>) {
        if let Some(client) = &self.requester {
            let advisory = Advisory::Transfer(Transfer { stream, event, client });
            cx.compose(&advisory, |outputs, parts| outputs.push(OutputKind::Publish, parts));
        }
    }
}

impl RestoreLimits {
    /// Whether the account and the server let the stream grow by this much.
    fn check(
        self,
        cx: &Context,
        account: &JetStreamAccount,
        state: &StreamState,
        more_bytes: u64,
    ) -> Result<(), ApiError> {
        let (storage, store) = (state.config().storage, state.store());
        let bytes = store.totals().bytes + more_bytes.min(u64::MAX / 4);
        let quotas = [&*cx.limits.quota, &account.quota];
        let memory_pressure = || cx.limits.memory.pressure(self.reported.memory_bytes, store.memory_bytes());
        match storage {
            // The stream's own limit would drop the oldest messages, as its config asks. The server's cap must not.
            _ if bytes > self.bytes_max && state.config().max_bytes <= 0 => Err(ApiError::max_stream_bytes_exceeded()),
            Storage::Memory if memory_pressure() != Pressure::Below => Err(ApiError::memory_exceeded()),
            _ if !quotas.iter().any(|quota| quota.is_exceeded_by(storage, self.reported.stored_bytes, bytes)) => Ok(()),
            Storage::File => Err(ApiError::storage_exceeded()),
            Storage::Memory => Err(ApiError::memory_exceeded()),
        }
    }
}

/// Errors of space keep their codes, as in nats-server.
fn as_failure(error: ApiError) -> ApiError {
    let kept = [ApiError::storage_exceeded, ApiError::memory_exceeded, ApiError::max_stream_bytes_exceeded];
    let is_kept = kept.iter().any(|other| other() == error) || error.err_code == ApiError::restore_failed("").err_code;
    if is_kept { error } else { ApiError::restore_failed(error.description) }
}
