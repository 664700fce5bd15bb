//! Restores a stream from the chunks of an archive. The stream appears whole and durable, or not at all: until then it
//! only holds its name, its subjects and its space, and a failure or a crash leaves none of them taken.
//!
//! A worker unpacks a step at a time, and the stream loads it in slices. A chunk is acknowledged once there is room
//! for it. As in nats-server, a failure is the answer to the empty chunk that ends the archive.

use std::collections::VecDeque;
use std::sync::Arc;

use tracing::{info, warn};

use crate::base::ids::{ClientId, StreamSeq};
use crate::base::time::{Nanos, SteadyTime, Timestamp};
use crate::jetstream::address::CommandKind;
use crate::jetstream::api::advisory::Client;
use crate::jetstream::api::advisory::{Action, Advisory};
use crate::jetstream::api::message::headers;
use crate::jetstream::api::response::{self, StreamInfo};
use crate::jetstream::api::stream::transfer::{Event, RESTORED_RESPONSE, RestoreBegun};
use crate::jetstream::api::{ApiError, Body, Request, Storage, StreamConfig};
use crate::jetstream::archive::{Entry, Fault, Item, Reader, Summary};
use crate::jetstream::catalog::memory_limit::Pressure;
use crate::jetstream::catalog::registry::Place;
use crate::jetstream::context::{Answer, Command, Context};
use crate::jetstream::host::Host;
use crate::jetstream::output::{OutputKind, Parts};
use crate::jetstream::stream::error::{CommandError, refuse_if};
use crate::jetstream::stream::query::{rough_state_info, state_info};
use crate::jetstream::stream::state::{Change, StreamDefinition, StreamState};
use crate::jetstream::stream::{Role, Stream};
use crate::store::{Condition, Delegated, Folder, Wait};

/// How long the next chunk may take.
const CHUNK_TIMEOUT: Nanos = Nanos::from_secs(5);
/// With this much not yet unpacked, the next chunk waits.
const INPUT_BYTES_ENOUGH: usize = 512 << 10;

/// The reader, and what it found.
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
    /// When it last had a chunk, or work.
    active_at: SteadyTime,
    received_bytes: u64,
    input: Vec<u8>,
    /// Who awaits the outcome, once no chunk will follow. It may be empty.
    last_reply: Option<Vec<u8>>,
    unpacking: Unpacking,
    items: VecDeque<Item>,
    /// How much of the first item has been loaded.
    loaded_bytes: usize,
    state: Summary,
    /// corelay's own archives list the ids, and give the last one here.
    last_id: Option<Vec<u8>>,
    /// All is loaded, and only the checkpoint is missing.
    is_loaded: bool,
    failure: Option<ApiError>,
}

impl Restore {
    pub fn is_whole(&self) -> bool {
        self.is_loaded && self.failure.is_none()
    }

    pub fn deadline(&self) -> Option<SteadyTime> {
        self.last_reply.is_none().then_some(self.active_at + CHUNK_TIMEOUT)
    }

    /// No more chunks are taken, and nobody is told.
    fn abandon(&mut self, cause: &str) {
        self.failure.get_or_insert_with(|| ApiError::restore_failed(cause));
        self.last_reply.get_or_insert_default();
    }
}

/// Errors of space keep their codes, as in nats-server.
fn as_failure(error: ApiError) -> ApiError {
    let kept = [ApiError::storage_exceeded, ApiError::memory_exceeded, ApiError::max_stream_bytes_exceeded];
    let is_kept = kept.iter().any(|other| other() == error) || error.err_code == ApiError::restore_failed("").err_code;
    if is_kept { error } else { ApiError::restore_failed(error.description) }
}

impl Stream {
    /// A stream that waits for the chunks of this client's archive.
    pub fn to_restore(
        host: &dyn Host,
        place: Place,
        (config, client): (Arc<StreamConfig>, ClientId),
        created: Timestamp,
        (folder, seed): (Folder, u64),
    ) -> Self {
        let account = place.js_account.name.to_string();
        let mut state = StreamState::in_memory(StreamDefinition { account, created, config: Arc::clone(&config) });
        state.change(Change::Unfinished);
        if config.storage == Storage::File {
            state.create_files(folder, seed);
        }
        // A stream adds headers to some messages, so they may be a little larger than a client could send.
        let reader = Reader::new(config.name.clone(), host.max_payload() + headers::BLOCK_BYTES_MAX, created);
        let restore = Restore {
            client,
            requester: None,
            started: created,
            subject: String::new(),
            active_at: SteadyTime::starting_at(created),
            received_bytes: 0,
            input: Vec::new(),
            last_reply: None,
            unpacking: Unpacking::Idle(Box::new(reader)),
            items: VecDeque::new(),
            loaded_bytes: 0,
            state: Summary::default(),
            last_id: None,
            is_loaded: false,
            failure: None,
        };
        Self::new(host, place, state, Role::Restoring(Box::new(restore)))
    }

    /// In place of every command, while it is being restored.
    #[cold]
    pub(in crate::jetstream::stream) fn attempt_restoring(
        &mut self,
        cx: &mut Context,
        command: &Command<'_>,
    ) -> Result<(), Wait> {
        if !matches!(self.state.store().condition(), Condition::Ready | Condition::Failed(_)) {
            return Err(Wait);
        }
        let (restore, message) = (self.role.restore_mut().expect("it is being restored"), &command.message);
        if command.kind == CommandKind::Request {
            self.answer_unrestored(cx, command, None);
        } else if command.kind != CommandKind::Transfer || restore.last_reply.is_some() {
            cx.turn_away(command);
        } else if message.reply().is_empty() {
            restore.abandon("each chunk requires a reply subject");
        } else if message.payload().is_empty() {
            restore.last_reply = Some(message.reply().into());
        } else if restore.input.len() >= INPUT_BYTES_ENOUGH {
            return Err(Wait);
        } else {
            restore.input.extend_from_slice(if restore.failure.is_none() { message.payload() } else { b"" });
            (restore.received_bytes, restore.active_at) =
                (restore.received_bytes + message.payload().len() as u64, cx.now);
            cx.outputs.push(OutputKind::Publish, Parts { destination: message.reply(), ..Parts::default() });
        }
        Ok(())
    }

    /// With a `failure` it is leaving, and turns away all but the request that made it.
    fn answer_unrestored(&mut self, cx: &mut Context, command: &Command<'_>, failure: Option<&ApiError>) {
        let (restore, message) = (self.role.restore_mut().expect("it is being restored"), &command.message);
        let request = Request::parse(message.subject, message.headers(), message.payload(), cx.host.settings().strict);
        let Request { endpoint, body, .. } = request.expect("the API forwards only requests to its endpoints");
        let is_own = matches!(body, Ok(Body::StreamRestore(_)))
            && restore.subject.is_empty()
            && command.client == restore.client;
        let error = match (body, failure) {
            (_, Some(failure)) if is_own => failure.clone(),
            (_, Some(_)) => return cx.turn_away(command),
            _ if is_own => {
                let (name, client) = (&self.state.config().name, Client::of(message.headers(), &self.js_account.name));
                restore.requester = Some(client.clone());
                info!("Starting restore for stream '{} > {name}'", self.js_account.name.escape_debug());
                (restore.subject, restore.active_at) =
                    (format!("$JS.SNAPSHOT.RESTORE.{name}.{}", cx.random_name(22)), cx.now);
                cx.host.set_subscription(&restore.subject, self.address, CommandKind::Transfer, true);
                let answer = Answer::new(endpoint.response_type, &RestoreBegun { deliver_subject: &restore.subject });
                self.advise_of_transfer(cx, &client, Event::RestoreCreate {});
                return cx.answer_now(command, &answer);
            }
            (Ok(Body::StreamRestore(_)), _) => ApiError::restore_name_in_use(),
            (Ok(Body::StreamCreate { .. }), _) => ApiError::stream_name_in_use(),
            (body, _) => body.err().unwrap_or_else(ApiError::stream_not_found),
        };
        cx.answer_now(command, &Answer::error(endpoint.response_type, &error));
    }

    pub(super) fn run_restore(&mut self, cx: &mut Context, is_stopping: bool) {
        let Some(mut restore) = self.role.take_restore() else { return };
        let is_ready = *self.state.store().condition() == Condition::Ready;
        let is_starved =
            matches!(&restore.unpacking, Unpacking::Idle(_)) && restore.items.is_empty() && restore.input.is_empty();
        if !(is_starved || restore.failure.is_some()) || !self.inbox.is_empty() {
            restore.active_at = cx.now;
        }
        if is_stopping && !restore.is_whole() {
            restore.abandon("the server is shutting down");
        } else if !self.js_account.is_served() && !restore.is_whole() {
            restore.abandon("the account has lost JetStream");
        } else if restore.deadline().is_some_and(|at| at <= cx.now) {
            restore.abandon("it is stalled");
        }
        let had_input = !restore.input.is_empty();
        let outcome = match self.failure() {
            Some(error) => Err(error.into()),
            None if is_ready && restore.failure.is_none() => self.load_archive(cx, &mut restore),
            None => Err(CommandError::Wait),
        };
        match outcome {
            Ok(()) => return self.finish_restore(cx, &restore),
            Err(CommandError::Wait) => {}
            Err(CommandError::Refused(error)) => {
                restore.failure.get_or_insert(as_failure(error));
                (restore.input, restore.items, restore.unpacking) = (Vec::new(), VecDeque::new(), Unpacking::Done);
                if is_ready && !restore.is_loaded {
                    self.state.store_mut().clear();
                }
            }
        }
        if had_input && restore.input.is_empty() && !self.inbox.is_empty() {
            self.retry_at = Some(cx.now);
        }
        let may_go = matches!(self.state.store().condition(), Condition::Ready | Condition::Failed(_));
        let is_over = may_go && restore.failure.is_some() && restore.last_reply.is_some();
        if restore.failure.is_some() && !self.state.is_unfinished() {
            self.state.change(Change::Unfinished);
        }
        self.role = Role::Restoring(restore);
        // Files that cannot be removed now go at the next start.
        if self.state.store_mut().take_has_outlived_destroy() {
            self.unregister(cx);
        } else if is_over {
            self.state.store_mut().destroy();
        }
    }

    /// `Ok` once all of it is durable.
    fn load_archive(&mut self, cx: &mut Context, restore: &mut Restore) -> Result<(), CommandError> {
        if restore.is_loaded {
            return self.finish_loading(cx.now);
        }
        self.state.store_mut().recount()?;
        loop {
            self.unpack_more(restore)?;
            match restore.items.front_mut().ok_or(Wait)? {
                Item::Messages(bytes) => {
                    while let Some((entry, rest)) = Entry::read(&bytes[restore.loaded_bytes..]) {
                        self.check_quotas(
                            cx,
                            self.state.store().size_of(entry.content.len(), !entry.content.headers.is_empty()),
                        )?;
                        self.load_message(cx, &entry, restore.last_id.is_none())?;
                        restore.loaded_bytes = bytes.len() - rest.len();
                    }
                }
                Item::Ids(bytes) => {
                    let mut rest = &bytes[restore.loaded_bytes..];
                    let adopted = self.load_ids(cx, &mut rest);
                    restore.loaded_bytes = bytes.len() - rest.len();
                    adopted?;
                    refuse_if(!rest.is_empty(), || {
                        ApiError::restore_failed(Fault::Damaged("an id cannot be read".into()))
                    })?;
                }
                _ => self.state.store().spend(0)?,
            }
            restore.loaded_bytes = 0;
            match restore.items.pop_front().expect("it was just seen") {
                Item::Messages(_) | Item::Ids(_) => {}
                Item::State(state) => restore.state = self.check_quotas(cx, state.bytes).map(|()| state)?,
                Item::Native(last_id) => restore.last_id = Some(last_id),
                Item::Note(note) => self.load_note(cx.now, &note)?,
                Item::Consumer(consumer) => {
                    let name = consumer.config().name.clone();
                    let loaded = self.load_consumer(cx.now, *consumer, &self.js_account.effective_limits().consumers);
                    loaded.map_err(|it| {
                        ApiError::restore_failed(format_args!("consumer {name:?}: {}", it.description))
                    })?;
                }
                Item::End => {
                    self.load_last(cx.now, StreamSeq(restore.state.last_seq), restore.state.last_ts);
                    if let Some(id) = restore.last_id.take() {
                        self.load_last_id(cx.now, &id);
                    }
                    restore.is_loaded = true;
                    return self.finish_loading(cx.now);
                }
            }
        }
    }

    /// Takes the step that has been unpacked once the last is loaded, and starts the next.
    fn unpack_more(&mut self, restore: &mut Restore) -> Result<(), ApiError> {
        if let Unpacking::Busy(step) = &restore.unpacking
            && restore.items.is_empty()
            && let Some((reader, items)) = step.take()
        {
            restore.items = items.map_err(ApiError::restore_failed)?.into();
            let is_end = matches!(restore.items.back(), Some(Item::End));
            restore.unpacking = if is_end { Unpacking::Done } else { Unpacking::Idle(reader) };
        }
        restore.unpacking = match std::mem::replace(&mut restore.unpacking, Unpacking::Done) {
            Unpacking::Idle(mut reader)
                if reader.has_more() || !restore.input.is_empty() || restore.last_reply.is_some() =>
            {
                let input = if reader.has_more() { Vec::new() } else { std::mem::take(&mut restore.input) };
                let is_last = restore.last_reply.is_some() && restore.input.is_empty();
                Unpacking::Busy(self.state.store_mut().delegate(move |_| {
                    let items = reader.step(&input, is_last);
                    (reader, items)
                }))
            }
            other => other,
        };
        Ok(())
    }

    /// Whether the account and the server let the stream grow by this much.
    fn check_quotas(&self, cx: &Context, more_bytes: u64) -> Result<(), ApiError> {
        let (storage, bytes) =
            (self.state.config().storage, self.state.store().totals().bytes + more_bytes.min(u64::MAX / 4));
        let quotas = [&*cx.limits.quota, &self.js_account.quota];
        match storage {
            // The stream's own limit would drop the oldest messages, as its config asks. The server's cap must not.
            _ if bytes > self.ingest.bytes_max && self.state.config().max_bytes <= 0 => {
                Err(ApiError::max_stream_bytes_exceeded())
            }
            _ if self.memory_pressure(cx) != Pressure::Below => Err(ApiError::memory_exceeded()),
            _ if !quotas.iter().any(|quota| quota.is_exceeded_by(storage, self.reported.stored_bytes, bytes)) => Ok(()),
            Storage::File => Err(ApiError::storage_exceeded()),
            Storage::Memory => Err(ApiError::memory_exceeded()),
        }
    }

    fn finish_restore(&mut self, cx: &mut Context, restore: &Restore) {
        cx.host.set_subscription(&restore.subject, self.address, CommandKind::Transfer, false);
        self.follow_account(&*cx.host);
        let (stream, state) = (
            self.state.config().name.clone(),
            state_info(&mut self.state).unwrap_or_else(|Wait| rough_state_info(&self.state)),
        );
        self.advise(cx, &Advisory::Stream { stream: &stream, action: Action::Create });
        for id in self.state.consumers().ids().collect::<Vec<_>>() {
            let consumer = self.state.consumers()[id].config().name.clone();
            self.advise(cx, &Advisory::Consumer { stream: &stream, consumer: &consumer, action: Action::Create });
        }
        info!(
            "Completed restore of {} messages for stream '{} > {stream}'",
            state.messages,
            self.js_account.name.escape_debug()
        );
        self.show_at_once(&*cx.host);
        self.advise_of_end(cx, restore);
        let (config, created, ts) = ((**self.state.config()).clone(), self.state.created(), cx.time_of_day());
        let info = StreamInfo { config, created, state, domain: String::new(), origins: Default::default(), ts };
        let mut payload = Vec::new();
        response::write(&mut payload, RESTORED_RESPONSE, &info);
        let destination = restore.last_reply.as_deref().unwrap_or_default();
        self.send(cx, OutputKind::Answer, Parts { destination, payload: &payload, ..Parts::default() });
        self.retry_at = Some(cx.now);
    }

    fn advise_of_end(&mut self, cx: &mut Context, Restore { requester, started, received_bytes, .. }: &Restore) {
        let event = Event::RestoreComplete { start: *started, end: cx.time_of_day(), bytes: *received_bytes };
        if let Some(client) = requester {
            self.advise_of_transfer(cx, client, event);
        }
    }

    /// Tells the client why its restore has failed. The stream has given up its files and its name by now.
    pub(in crate::jetstream::stream) fn report_failed_restore(&mut self, cx: &mut Context, restore: Box<Restore>) {
        let failure = match (self.state.store().condition(), restore.failure.clone()) {
            (Condition::NotCreated(cause), _) => ApiError::restore_failed(format_args!("cannot store it: {cause}")),
            (_, failure) => failure.expect("only a failure ends it"),
        };
        warn!(
            "Stream '{} > {}' was not restored: {}",
            self.js_account.name.escape_debug(),
            self.state.config().name,
            failure.description
        );
        self.role = Role::Restoring(restore);
        let mut inbox = std::mem::take(&mut self.inbox);
        while let Some(command) = inbox.front() {
            if command.kind == CommandKind::Request {
                self.answer_unrestored(cx, &command, Some(&failure));
            }
            inbox.pop();
        }
        let restore = self.role.take_restore().expect("it is being restored");
        if !restore.subject.is_empty() {
            cx.host.set_subscription(&restore.subject, self.address, CommandKind::Transfer, false);
            self.advise_of_end(cx, &restore);
        }
        let (destination, mut payload) = (restore.last_reply.as_deref().unwrap_or_default(), Vec::new());
        response::write_error(&mut payload, RESTORED_RESPONSE, &failure);
        cx.outputs.push(OutputKind::Publish, Parts { destination, payload: &payload, ..Parts::default() });
    }
}
