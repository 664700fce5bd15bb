//! Asks each origin for a consumer, and asks again for as long as it has none that works.

use std::sync::Arc;

use super::link::Phase;
use super::{BUSY_RETRY, Sourcing, next_tick, sourcing_stream};
use crate::base::ids::StreamSeq;
use crate::base::time::SteadyTime;
use crate::jetstream::address::CommandKind;
use crate::jetstream::api::message::source_wire::{self, CreatedConsumer, LastCopied, OriginIdentity};
use crate::jetstream::api::{AckSubject, ApiError, SourcingMode};
use crate::jetstream::context::Context;
use crate::jetstream::host::Host;
use crate::jetstream::output::{OutputKind, Parts};
use crate::jetstream::stream::access::StreamAccess;
use crate::protocol::Message;
use crate::store::Wait;

/// What making a request is charged.
const REQUEST_COST: u32 = 10_000;
const TOKEN_LEN: usize = 16;

impl Sourcing {
    pub(super) fn review_links(&mut self, cx: &mut Context, stream: &mut StreamAccess<'_>) {
        if self.role == SourcingMode::Source
            && self.positions.find(stream.state, &mut self.links, cx.time_of_day()).is_err()
        {
            return self.wake_by(if stream.state.store().is_spent() { cx.now } else { cx.now + BUSY_RETRY });
        }
        for index in 0..self.links.len() {
            let link = &self.links[index];
            match link.phase {
                // What the link holds comes first, and others may make room for that without a word.
                _ if link.is_behind() => self.wake_by(next_tick(cx.now)),
                Phase::Down { .. } if stream.state.config().sealed => {}
                _ if link.deadline() > cx.now => self.wake_by(link.deadline()),
                _ if stream.state.store().spend(REQUEST_COST).is_err() => return self.wake_by(cx.now),
                Phase::Down { .. } => match link.last_copied(self.role, stream.state.store()) {
                    Ok(last_copied) => self.ask_origin(cx, stream, index, last_copied),
                    Err(Wait) => self.wake_by(cx.now + BUSY_RETRY),
                },
                Phase::Asking { .. } | Phase::Up | Phase::Overrun => {
                    let error = ApiError::copying_not_set_up(self.role, "nothing comes from the origin's consumer");
                    self.drop_link(cx, stream, index, Some(error));
                }
            }
        }
        // These follow the requests above, so that an origin's messages are wanted all the while.
        self.send_consumer_deletions(cx, stream);
    }

    pub(super) fn send_consumer_deletions(&mut self, cx: &mut Context, stream: &mut StreamAccess<'_>) {
        for destination in self.consumer_deletions.drain(..) {
            stream.state.store_mut().require();
            stream.send(cx, OutputKind::ToOrigin, Parts { destination: destination.as_bytes(), ..Parts::default() });
        }
    }

    fn ask_origin(
        &mut self,
        cx: &mut Context,
        stream: &mut StreamAccess<'_>,
        index: usize,
        last_copied: Option<LastCopied>,
    ) {
        let (host, link) = (Arc::clone(&cx.host), &mut self.links[index]);
        if link.source.external.is_none() && !host.has_stream(stream.address.account, &link.source.name) {
            link.set_error(stream.name(), Some(ApiError::stream_not_found()));
            let retry_at = link.back_off(cx.now, true);
            return self.wake_by(retry_at);
        }
        if self.inbox.is_empty() {
            self.inbox = stream.subscriptions.open_inbox(cx, CommandKind::Copy);
        }
        // A request to reset a consumer gets the origin's identity if it gives any.
        let identity = if link.source.consumer.is_some() { "-" } else { &link.position.identity };
        let block = source_wire::expectations(identity, last_copied.as_ref());
        let (destination, payload) = if let Some(consumer) = &link.source.consumer {
            link.deliver_subject.clone_from(&consumer.deliver_subject);
            (link.source.request_subject("RESET", &consumer.name), Vec::new())
        } else {
            link.deliver_subject = link.source.deliver_subject(self.role, &cx.random_name(TOKEN_LEN));
            let last_seq = self.role.pick(stream.state.store().totals().last_seq.0, link.position.span.last_seq());
            let sourcing_stream = sourcing_stream(stream.state.config(), &stream.account.name, &*host);
            link.source.creation(&sourcing_stream, &link.stable_name, &link.deliver_subject, last_seq)
        };
        link.reply_subject = self.inbox.clone() + &cx.random_name(TOKEN_LEN);
        link.phase = Phase::Asking { since: cx.now };
        // The stream subscribes first: the answer comes ahead of the deliveries that follow from it.
        let listeners = self.links_by_subject.entry(link.deliver_subject.as_bytes().into()).or_default();
        if listeners.is_empty() {
            stream.subscriptions.open(&*host, link.deliver_subject.clone(), CommandKind::Copy);
        }
        listeners.push(index);
        self.links_by_subject.insert(link.reply_subject.as_bytes().into(), vec![index]);
        let (destination, reply) = (destination.as_bytes(), link.reply_subject.as_bytes());
        stream.send(
            cx,
            OutputKind::ToOrigin,
            Parts { destination, reply, headers: &block, payload: &payload, ..Parts::default() },
        );
        let deadline = link.deadline();
        self.wake_by(deadline);
    }

    /// Takes an origin's answer to the request for a consumer.
    #[cold]
    pub(super) fn receive_consumer(
        &mut self,
        cx: &mut Context,
        stream: &mut StreamAccess<'_>,
        index: usize,
        answer: &Message<'_>,
    ) {
        let (role, link) = (self.role, &mut self.links[index]);
        self.links_by_subject.remove(std::mem::take(&mut link.reply_subject).as_bytes());
        let created = match CreatedConsumer::read(role, answer.payload()) {
            _ if answer.payload().is_empty() => {
                Err(ApiError::copying_not_set_up(role, "no account's API takes requests for the origin's consumers"))
            }
            Ok(created) if link.source.consumer.is_some() && !created.takes_acks => {
                Err(ApiError::copying_needs_flow_control_acks(role))
            }
            outcome => outcome,
        };
        let origin = OriginIdentity::read(answer.headers());
        let CreatedConsumer { consumer, takes_acks, filters, delivered, pending } = match created {
            Ok(created) => created,
            Err(error) if error.err_code != ApiError::IDENTITY_MISMATCH => {
                return self.drop_link(cx, stream, index, Some(error));
            }
            Err(_) if role == SourcingMode::Mirror => {
                let error = ApiError::mirror_has_diverged(stream.state.store().totals().last_seq.0);
                return self.drop_link(cx, stream, index, Some(error));
            }
            Err(_) => {
                self.positions.start_again(stream.state, link, &origin);
                return self.drop_link(cx, stream, index, None);
            }
        };
        if role == SourcingMode::Source {
            self.positions.accept_origin(stream.state, cx.time_of_day(), link, &origin, filters);
        }
        link.ack_prefix = AckSubject::prefix(&link.source.name, &consumer);
        link.flow_prefix = format!("$JS.FC.{}.{consumer}.", link.source.name);
        (link.consumer, link.takes_acks, link.phase) = (consumer, takes_acks, Phase::Up);
        (link.received, link.done, link.confirmed, link.pending) =
            (delivered.consumer_seq, delivered, delivered, pending);
        link.note_contact(cx.clock());
        link.show_lag();
        link.forget_refusal(stream.name());
        let totals = *stream.state.store().totals();
        if role == SourcingMode::Mirror && delivered.stream_seq > totals.last_seq.0 && !stream.state.config().sealed {
            // The origin had issued those sequences by now, so a later message under one of them is another.
            stream.state.store_mut().set_last(StreamSeq(delivered.stream_seq), totals.last_time.max(cx.time_of_day()));
        }
        let deadline = link.deadline();
        self.wake_by(deadline);
    }

    /// Gives up a link's consumer, and asks for another after a while.
    #[cold]
    pub(super) fn drop_link(
        &mut self,
        cx: &Context,
        stream: &mut StreamAccess<'_>,
        index: usize,
        error: Option<ApiError>,
    ) {
        self.disconnect(&*cx.host, stream, index);
        let link = &mut self.links[index];
        link.set_error(stream.name(), error);
        let retry_at = link.back_off(cx.now, false);
        self.wake_by(retry_at);
    }

    /// A link keeps the messages that it holds: its origin may have gone with the originals.
    pub(super) fn disconnect(&mut self, host: &dyn Host, stream: &mut StreamAccess<'_>, index: usize) {
        let link = &mut self.links[index];
        if link.is_connected() && !link.takes_acks {
            self.consumer_deletions.push(link.source.request_subject("DELETE", &link.consumer));
        }
        (link.phase, link.owes_answer, link.answers) = (Phase::Down { retry_at: SteadyTime::ZERO }, false, 0);
        self.links_by_subject.remove(std::mem::take(&mut link.reply_subject).as_bytes());
        let subject = std::mem::take(&mut link.deliver_subject);
        if let Some(listeners) = self.links_by_subject.get_mut(subject.as_bytes()) {
            listeners.retain(|&other| other != index);
            if listeners.is_empty() {
                self.links_by_subject.remove(subject.as_bytes());
                stream.subscriptions.close_one(host, &subject, CommandKind::Copy);
            }
        }
    }
}
