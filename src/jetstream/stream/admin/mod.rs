//! Answers the API's requests to one stream. An answer leaves once all that it confirms is durable.

mod deletion;
pub mod update;

use super::error::{CommandError, refuse_if};
use super::query::stored_message;
use super::retention::Removal;
use super::{Stage, Stream};
use crate::base::ids::StreamSeq;
use crate::jetstream::address::CommandKind;
use crate::jetstream::api::advisory::Client;
use crate::jetstream::api::message::status;
use crate::jetstream::api::response::{Consumers, Deleted, Found, NAMES_MAX, Page, Purged, StreamCreated, StreamInfo};
use crate::jetstream::api::{ApiError, Body, Purge, Request, Storage};
use crate::jetstream::context::{Answer, Command, Context};
use crate::jetstream::output::{OutputKind, Parts};
use crate::store::{Access, Filter, Wait};

/// What parsing a request and writing its answer are charged, besides a unit per byte.
const REQUEST_COST: u32 = 5_000;
pub(super) const DELETED: Deleted = Deleted { success: true };

pub(super) fn parse(cx: &Context, Command { message, .. }: &Command<'_>) -> Request {
    let request =
        Request::parse(message.subject, message.headers(), message.payload(), cx.host.startup_settings().strict);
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
        if self.consumer_manager().serve_copy(cx, command, (kind, &consumer), &body)? {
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
                Answer::new(kind, &self.consumer_manager().create(cx, *config, action, pedantic)?)
            }
            Body::ConsumerDelete => {
                let mut consumers = self.consumer_manager();
                consumers.delete(cx, consumers.find(consumer)?);
                Answer::new(kind, &DELETED)
            }
            Body::ConsumerInfo => {
                let mut consumers = self.consumer_manager();
                Answer::new(kind, &consumers.describe(cx, consumers.find(consumer)?)?)
            }
            Body::ConsumerControl(control) => self.consumer_manager().control(cx, kind, consumer, control)?,
            Body::ConsumerNames { offset } => {
                let page = Page::new(self.state.consumers().listed_len(), offset, NAMES_MAX);
                let names = self.state.consumers().page(page).into_iter().map(|id| self.state.consumers()[id].name());
                Answer::new(kind, &Consumers { page, consumers: names.collect() })
            }
            Body::ConsumerList { offset } => Answer::new(kind, &self.consumer_manager().list(cx, offset)?),
            Body::AccountInfo | Body::StreamNames { .. } | Body::StreamList { .. } => {
                unreachable!("it names no stream")
            }
        })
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
            let cursor = self.stage.build_cursor(self.state.store(), StreamSeq::NONE, StreamSeq::NONE, &filter)?;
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
            self.state.store_mut().prepare_erasure(seq)?.map_err(ApiError::message_delete_failed)?;
            self.remove_from_consumers(cx, &found, Removal::Announced);
            self.state.erase(cx.now, &found, &id.unwrap_or_default());
            self.stage = Stage::Erasing;
        }
        Ok(self.state.store_mut().erasure()?.map_err(ApiError::message_delete_failed)?)
    }

    /// A stream that has failed can be deleted, and refuses everything else.
    #[cold]
    pub(super) fn attempt_unready(&mut self, cx: &mut Context, command: &Command<'_>) -> Result<(), Wait> {
        let error = self.failure().filter(|_| !self.role.is_leaving()).ok_or(Wait)?;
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
