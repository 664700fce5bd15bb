//! Answers the API's requests to one stream. An answer leaves once all that it confirms is durable.

use std::sync::Arc;

use super::error::{CommandError, refuse_if};
use super::ingest::Ingest;
use super::query::lookup::stored_message;
use super::retention::Removal;
use super::state::OwedSweep;
use super::{Role, Stage, Stream};
use crate::base::ids::StreamSeq;
use crate::jetstream::address::CommandKind;
use crate::jetstream::api::Retention;
use crate::jetstream::api::advisory::{Action, Advisory, Client};
use crate::jetstream::api::message::status;
use crate::jetstream::api::response::{Consumers, Deleted, Found, NAMES_MAX, Page, Purged, StreamCreated, StreamInfo};
use crate::jetstream::api::{ApiError, Body, Purge, Request, Storage, StreamConfig};
use crate::jetstream::context::{Answer, Command, Context};
use crate::jetstream::host::Host;
use crate::jetstream::output::{OutputKind, Parts};
use crate::store::{Access, Condition, Filter, Wait};

/// What parsing a request and writing its answer are charged, besides a unit per byte.
const REQUEST_COST: u32 = 5_000;
const DELETED: Deleted = Deleted { success: true };

fn parse(cx: &Context, Command { message, .. }: &Command<'_>) -> Request {
    let request = Request::parse(message.subject, message.headers(), message.payload(), cx.host.settings().strict);
    request.expect("the API forwards only requests to its endpoints")
}

impl Stream {
    pub(super) fn serve_request(&mut self, cx: &mut Context, command: &Command<'_>) -> Result<(), Wait> {
        self.state.store().spend(0)?;
        let outcome = self.try_request(cx, command);
        self.state.store().charge(REQUEST_COST.saturating_add(command.message.shape.body_len));
        outcome
    }

    fn try_request(&mut self, cx: &mut Context, command: &Command<'_>) -> Result<(), Wait> {
        let Request { endpoint, consumer, body, .. } = parse(cx, command);
        let kind = endpoint.response_type;
        if self.serve_copy(cx, command, (kind, &consumer), &body)? {
            return Ok(());
        }
        let answer =
            match body.map_err(CommandError::from).and_then(|body| self.execute(cx, command, kind, &consumer, body)) {
                Ok(answer) => answer,
                Err(CommandError::Refused(error)) => Answer::error(kind, &error),
                Err(CommandError::Wait) => return Err(Wait),
            };
        self.answer(cx, command, &answer);
        Ok(())
    }

    fn execute(
        &mut self,
        cx: &mut Context,
        command: &Command<'_>,
        kind: &str,
        consumer: &str,
        body: Body,
    ) -> Result<Answer, CommandError> {
        Ok(match body {
            Body::StreamCreate { config, pedantic } => {
                let config = config.checked(&self.js_account.effective_limits().streams, pedantic)?;
                let config = cx.host.check_origins(self.address.account, config, pedantic)?;
                refuse_if(config != **self.state.config(), ApiError::stream_name_in_use)?;
                // This one answer of nats-server's names no domain.
                let info = StreamInfo { domain: String::new(), ..self.info(cx)? };
                Answer::new(kind, &StreamCreated { info, did_create: true })
            }
            Body::StreamUpdate { config, pedantic } => Answer::new(kind, &self.update(cx, *config, pedantic)?),
            Body::StreamDelete | Body::AccountPurge => return Err(self.begin_deletion(cx).into()),
            Body::StreamInfo(query) => Answer::new(kind, &self.describe(cx, &query)?),
            Body::StreamPurge(purge) => Answer::new(kind, &Purged { success: true, purged: self.purge(cx, &purge)? }),
            Body::StreamSnapshot(request) => {
                self.begin_backup(cx, kind, Client::of(command.message.headers(), &self.js_account.name), request)?
            }
            Body::StreamRestore(_) => return Err(ApiError::restore_name_in_use().into()),
            Body::MessageGet(get) => {
                let found = self.look_up(cx, &get.lookup)?.ok_or_else(ApiError::no_message_found)?;
                self.state.store().charge(found.entry.content_len());
                Answer::new(kind, &Found { message: stored_message(self.state.store(), &found, get.no_headers) })
            }
            Body::MessageDelete { seq, erase } => {
                self.delete_message(cx, StreamSeq(seq), erase)?;
                Answer::new(kind, &DELETED)
            }
            Body::ConsumerCreate { config, action, pedantic } => {
                Answer::new(kind, &self.create_consumer(cx, *config, action, pedantic)?)
            }
            Body::ConsumerDelete => {
                self.delete_consumer(cx, self.find_consumer(consumer)?);
                Answer::new(kind, &DELETED)
            }
            Body::ConsumerInfo => Answer::new(kind, &self.describe_consumer(cx, self.find_consumer(consumer)?)?),
            Body::ConsumerControl(control) => self.control_consumer(cx, kind, consumer, control)?,
            Body::ConsumerNames { offset } => {
                let page = Page::new(self.state.consumers().listed_len(), offset, NAMES_MAX);
                let names = self.state.consumers().page(page).into_iter().map(|id| self.state.consumers()[id].name());
                Answer::new(kind, &Consumers { page, consumers: names.collect() })
            }
            Body::ConsumerList { offset } => Answer::new(kind, &self.list_consumers(cx, offset)?),
            Body::AccountInfo | Body::StreamNames { .. } | Body::StreamList { .. } => {
                unreachable!("it names no stream")
            }
        })
    }

    fn update(&mut self, cx: &mut Context, config: StreamConfig, pedantic: bool) -> Result<StreamInfo, CommandError> {
        if !self.is_midway() {
            let host = Arc::clone(&cx.host);
            let config = config.checked(&self.js_account.effective_limits().streams, pedantic)?;
            let config = host.check_origins(self.address.account, config, pedantic)?;
            StreamConfig::check_update(self.state.config(), &config)?;
            let config = Arc::new(config.settle_seal());
            config.check_consumers(self.state.consumers().iter().map(|consumer| consumer.config()))?;
            self.make_feeds_durable(cx, &config)?;
            host.begin_update(self.address, &config)?;
            self.subscriptions.listen(&*host, Some(self.state.config()), Some(&config));

            self.batches.follow(&config);
            self.ingest = Ingest::new(&*host, &config, cx.random());
            self.cleanup.follow_config(&config);
            self.summaries.invalidate();
            if config.retention != self.state.config().retention && config.retention == Retention::Interest {
                self.add_sweep(OwedSweep::of_everything());
            }
            self.prepare_promotion(&config);
            self.state.set_config(config);
            self.follow_origins(&*host);
            self.state.store_mut().require();
            self.stage = Stage::Applied(self.state.store().required());
            self.advise(cx, &Advisory::Stream { stream: &self.state.config().name.clone(), action: Action::Modify });
        }
        self.enforce_limits(cx)?;
        // On a full disk the old subjects stay claimed, so that a delete behind this can make room.
        if matches!(self.stage, Stage::Applied(commit) if commit <= self.state.store().committed()) {
            cx.host.confirm_update(self.address);
        } else if self.state.store().is_writing() {
            return Err(CommandError::Wait);
        }
        Ok(self.info(cx)?)
    }

    fn purge(&mut self, cx: &mut Context, request: &Purge) -> Result<u64, CommandError> {
        refuse_if(self.state.config().sealed, ApiError::stream_sealed)?;
        refuse_if(self.state.config().deny_purge, ApiError::purge_denied)?;
        let (filter, totals) = (Filter::new(&request.filter), *self.state.store().totals());
        let end = request.before_seq.map_or(StreamSeq::MAX, StreamSeq);
        if !self.is_midway() && filter.is_everything() && request.keep.is_none() && end > totals.last_seq {
            refuse_if(request.before_seq.is_some_and(|seq| seq > i64::MAX as u64), ApiError::bad_request)?;
            self.state.store_mut().clear();
            // nats-server's users move a stream's numbering on in this way.
            request.before_seq.inspect(|&seq| self.state.store_mut().skip_until(StreamSeq(seq).previous()));
            let first = self.state.store().totals().last_seq.next();
            self.state.consumers_mut().handle_purge(first, true);
            return Ok(totals.messages);
        }
        if !matches!(self.stage, Stage::Purging { .. }) {
            let cursor = self.build_cursor(StreamSeq::NONE, StreamSeq::NONE, &filter)?;
            self.stage =
                Stage::Purging { left: cursor.left().saturating_sub(request.keep.unwrap_or(0)), cursor, purged: 0 };
        }
        loop {
            let Stage::Purging { cursor, left, purged } = &mut self.stage else { unreachable!("it was set") };
            self.state.store().spend(0)?;
            let next = if *left > 0 { self.state.store().peek(cursor, &filter)? } else { None };
            let Some(found) = next.filter(|found| found.entry.seq < end) else {
                let (purged, first) = (*purged, self.state.store_mut().first()?);
                self.state
                    .consumers_mut()
                    .handle_purge(first.map_or(totals.last_seq.next(), |(first, _)| first), false);
                return Ok(purged);
            };
            cursor.pass(found.entry.seq);
            (*left, *purged) = (*left - 1, *purged + 1);
            self.remove(cx, &found, Removal::Silent);
        }
    }

    fn delete_message(&mut self, cx: &mut Context, seq: StreamSeq, erases: bool) -> Result<(), CommandError> {
        refuse_if(self.state.config().sealed, ApiError::stream_sealed)?;
        refuse_if(self.state.config().deny_delete, ApiError::delete_denied)?;
        if !self.is_midway() {
            let is_beyond = seq > self.state.store().totals().last_seq && self.state.config().storage == Storage::File;
            refuse_if(is_beyond, || ApiError::message_delete_failed("stream store EOF"))?;
            let found = self.state.store().find(seq)?.ok_or_else(|| ApiError::sequence_not_found(seq.0))?;
            if !erases {
                self.remove(cx, &found, Removal::Announced);
                return Ok(());
            }
            let id = self.state.store().read(&found, Access::Single)?.map(|stored| stored.content.id().to_vec());
            self.state.store_mut().prepare_erasure()?.map_err(ApiError::message_delete_failed)?;
            self.remove_from_consumers(cx, &found, Removal::Announced);
            self.state.erase(cx.now, &found, &id.unwrap_or_default());
            self.stage = Stage::Erasing;
        }
        Ok(self.state.store_mut().erasure()?.map_err(ApiError::message_delete_failed)?)
    }

    /// The request stays at the head of the inbox until `unregister` answers it.
    fn begin_deletion(&mut self, cx: &mut Context) -> Wait {
        // Earlier commands get their answers first.
        self.state.store_mut().require();
        if *self.state.store().condition() == Condition::Ready
            && self.state.store().is_writing()
            && self.state.store().required() > self.state.store().committed()
        {
            return Wait;
        }
        self.stage = Stage::Start;
        self.state.store_mut().destroy();
        self.release_subjects(&*cx.host);
        self.role = Role::Deleting;
        Wait
    }

    /// Unsubscribes from the subjects of the config, unless a deletion has done so.
    pub(super) fn release_subjects(&self, host: &dyn Host) {
        if self.role.captures_subjects() {
            self.subscriptions.listen(host, Some(self.state.config()), None);
        }
    }

    /// Takes a stream that has no files any more, or never had, out of the broker.
    pub(super) fn unregister(&mut self, cx: &mut Context) {
        if self.role.is_restoring() {
            return self.unregister_unrestored(cx);
        }
        let failure = match self.state.store().condition() {
            Condition::NotCreated(cause) => {
                Some(ApiError::stream_create_failed(format_args!("cannot store it: {cause}")))
            }
            _ => None,
        };
        self.outbox.abandon(&mut cx.outputs, &self.refusal(&ApiError::stream_not_found()));
        self.release_subjects(&*cx.host);
        self.end_sourcing(cx);
        self.subscriptions.close(&*cx.host, "");
        for id in self.state.consumers().ids().collect::<Vec<_>>() {
            let consumer = self.state.consumers_mut().remove(id);
            self.unregister_consumer(cx, consumer);
        }
        if failure.is_none() {
            self.advise(cx, &Advisory::Stream { stream: &self.state.config().name.clone(), action: Action::Delete });
        }
        self.outbox.release(&mut cx.outputs, self.state.store().required());
        cx.host.remove_stream(self.address);
        let mut is_deletion = failure.is_none();
        while let Some(command) = self.inbox.front() {
            match (command.kind == CommandKind::Request).then(|| parse(cx, &command)).zip(Some(&failure)) {
                Some((Request { endpoint, body: Ok(Body::StreamCreate { .. }), .. }, Some(error))) => {
                    cx.answer_now(&command, &Answer::error(endpoint.response_type, error));
                }
                Some((Request { body: Ok(Body::AccountPurge), .. }, _)) => {
                    is_deletion = false;
                    cx.turn_away(&command);
                }
                Some((Request { endpoint, .. }, _)) if std::mem::take(&mut is_deletion) => {
                    cx.answer_now(&command, &Answer::new(endpoint.response_type, &DELETED));
                }
                _ => cx.turn_away(&command),
            }
            self.inbox.pop();
        }
        self.role = Role::Gone;
    }

    /// A stream that has failed can be deleted, and refuses everything else.
    #[cold]
    pub(super) fn attempt_unready(&mut self, cx: &mut Context, command: &Command<'_>) -> Result<(), Wait> {
        let error = self.failure().ok_or(Wait)?;
        let is_deletion = command.kind == CommandKind::Request
            && matches!(parse(cx, command).body, Ok(Body::StreamDelete | Body::AccountPurge));
        if is_deletion && !self.state.store_mut().take_has_outlived_destroy() {
            return Err(self.begin_deletion(cx));
        }
        self.refuse_command(cx, command, &error);
        Ok(())
    }

    /// The refusal waits for no commit, so it may overtake the answers to earlier commands.
    #[cold]
    pub(super) fn refuse_command(&self, cx: &mut Context, command: &Command<'_>, error: &ApiError) {
        let to_sender = Parts { destination: command.message.reply(), ..Parts::default() };
        if command.kind == CommandKind::Traced {
            cx.outputs.refuse_traced(command.message.subject, &self.state.config().name, error);
        }
        match command.kind {
            CommandKind::Request | CommandKind::Api => {
                let response_type = parse(cx, command).endpoint.response_type;
                let answer = Answer::error(response_type, error);
                cx.as_sender_of(command.message.subject, |cx| cx.answer_now(command, &answer));
            }
            CommandKind::Publish | CommandKind::Traced if !self.state.config().no_ack => {
                cx.outputs.push(OutputKind::Publish, Parts { payload: &self.refusal(error), ..to_sender })
            }
            CommandKind::Ack | CommandKind::Pull | CommandKind::DirectGet => {
                cx.outputs.push(OutputKind::Publish, Parts { headers: status::UNAVAILABLE, ..to_sender })
            }
            CommandKind::Publish | CommandKind::Traced | CommandKind::FlowControl | CommandKind::Interest => {}
            CommandKind::DeadLetter | CommandKind::Transfer | CommandKind::Copy => {}
        }
    }

    pub(super) fn refusal(&self, error: &ApiError) -> Vec<u8> {
        let mut refusal = Vec::new();
        self.pub_ack.write_error(&mut refusal, error);
        refusal
    }
}
