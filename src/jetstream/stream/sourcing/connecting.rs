//! Asks each origin for a consumer, and asks again for as long as it has none that works.

use super::link::{Link, Phase};
use super::{BUSY_RETRY, Positions, Sourcing, next_tick, sourcing_stream};
use crate::base::ids::StreamSeq;
use crate::base::time::{SteadyTime, Timestamp};
use crate::jetstream::address::CommandKind;
use crate::jetstream::api::message::source_wire::{self, CreatedConsumer, LastCopied, OriginIdentity};
use crate::jetstream::api::{AckSubject, ApiError, SourcingMode};
use crate::jetstream::context::Context;
use crate::jetstream::host::Host;
use crate::jetstream::output::{OutputKind, Parts};
use crate::jetstream::stream::Stream;
use crate::protocol::Message;
use crate::store::Wait;
use std::sync::Arc;

/// What making a request is charged.
const REQUEST_COST: u32 = 10_000;
const TOKEN_LEN: usize = 16;

impl Stream {
    pub(super) fn review_links(&mut self, cx: &mut Context, sourcing: &mut Sourcing) {
        if self.find_positions(cx.time_of_day(), sourcing).is_err() {
            return sourcing.wake_by(if self.state.store().is_spent() { cx.now } else { cx.now + BUSY_RETRY });
        }
        for index in 0..sourcing.links.len() {
            let link = &sourcing.links[index];
            match link.phase {
                // What it holds comes first, and others may make room for that without a word.
                _ if link.is_behind() => sourcing.wake_by(next_tick(cx.now)),
                Phase::Down { .. } if self.state.config().sealed => {}
                _ if link.deadline() > cx.now => sourcing.wake_by(link.deadline()),
                _ if self.state.store().spend(REQUEST_COST).is_err() => return sourcing.wake_by(cx.now),
                Phase::Down { .. } => match self.last_copied(sourcing.role, link) {
                    Ok(last_copied) => self.ask_origin(cx, sourcing, index, last_copied),
                    Err(Wait) => sourcing.wake_by(cx.now + BUSY_RETRY),
                },
                Phase::Asking { .. } | Phase::Up | Phase::Overrun => {
                    let error = ApiError::copying_not_set_up(sourcing.role, "nothing comes from the origin's consumer");
                    self.drop_link(cx, sourcing, index, Some(error));
                }
            }
        }
        // These follow the requests above, so that an origin's messages are wanted all the while.
        self.send_consumer_deletions(cx, sourcing);
    }

    pub(super) fn send_consumer_deletions(&mut self, cx: &mut Context, sourcing: &mut Sourcing) {
        for destination in sourcing.consumer_deletions.drain(..) {
            self.state.store_mut().require();
            self.send(cx, OutputKind::ToOrigin, Parts { destination: destination.as_bytes(), ..Parts::default() });
        }
    }

    fn ask_origin(&mut self, cx: &mut Context, sourcing: &mut Sourcing, index: usize, last_copied: Option<LastCopied>) {
        let (host, link) = (Arc::clone(&cx.host), &mut sourcing.links[index]);
        if link.source.external.is_none() && !host.has_stream(self.address.account, &link.source.name) {
            link.set_error(&self.state.config().name, Some(ApiError::stream_not_found()));
            let retry_at = link.back_off(cx.now, true);
            return sourcing.wake_by(retry_at);
        }
        if sourcing.inbox.is_empty() {
            sourcing.inbox = self.subscriptions.open_inbox(cx, CommandKind::Copy);
        }
        // A request to reset a consumer gets the origin's identity if it gives any.
        let identity = if link.source.consumer.is_some() { "-" } else { &link.position.identity };
        let block = source_wire::expectations(identity, last_copied.as_ref());
        let (destination, payload) = if let Some(consumer) = &link.source.consumer {
            link.deliver_subject.clone_from(&consumer.deliver_subject);
            (link.source.request_subject("RESET", &consumer.name), Vec::new())
        } else {
            link.deliver_subject = link.source.deliver_subject(sourcing.role, &cx.random_name(TOKEN_LEN));
            let last_seq = sourcing.role.pick(self.state.store().totals().last_seq.0, link.position.span.last_seq());
            let sourcing_stream = sourcing_stream(self.state.config(), &self.js_account.name, &*host);
            link.source.creation(&sourcing_stream, &link.stable_name, &link.deliver_subject, last_seq)
        };
        link.reply_subject = sourcing.inbox.clone() + &cx.random_name(TOKEN_LEN);
        link.phase = Phase::Asking { since: cx.now };
        // The stream subscribes first: the answer comes ahead of the deliveries that follow from it.
        let listeners = sourcing.links_by_subject.entry(link.deliver_subject.as_bytes().into()).or_default();
        if listeners.is_empty() {
            self.subscriptions.open(&*host, link.deliver_subject.clone(), CommandKind::Copy);
        }
        listeners.push(index);
        sourcing.links_by_subject.insert(link.reply_subject.as_bytes().into(), vec![index]);
        let (destination, reply) = (destination.as_bytes(), link.reply_subject.as_bytes());
        self.send(
            cx,
            OutputKind::ToOrigin,
            Parts { destination, reply, headers: &block, payload: &payload, ..Parts::default() },
        );
        let deadline = link.deadline();
        sourcing.wake_by(deadline);
    }

    #[cold]
    pub(super) fn receive_grant(
        &mut self,
        cx: &mut Context,
        sourcing: &mut Sourcing,
        index: usize,
        answer: &Message<'_>,
    ) {
        let (role, link) = (sourcing.role, &mut sourcing.links[index]);
        sourcing.links_by_subject.remove(std::mem::take(&mut link.reply_subject).as_bytes());
        let consumer_created = match CreatedConsumer::read(role, answer.payload()) {
            _ if answer.payload().is_empty() => {
                Err(ApiError::copying_not_set_up(role, "no account's API takes requests for the origin's consumers"))
            }
            Ok(consumer_created) if link.source.consumer.is_some() && !consumer_created.takes_acks => {
                Err(ApiError::copying_needs_flow_control_acks(role))
            }
            outcome => outcome,
        };
        let origin = OriginIdentity::read(answer.headers());
        let CreatedConsumer { consumer, takes_acks, filters, delivered, pending } = match consumer_created {
            Ok(consumer_created) => consumer_created,
            Err(error) if error.err_code != ApiError::IDENTITY_MISMATCH => {
                return self.drop_link(cx, sourcing, index, Some(error));
            }
            Err(_) if role == SourcingMode::Mirror => {
                let error = ApiError::mirror_has_diverged(self.state.store().totals().last_seq.0);
                return self.drop_link(cx, sourcing, index, Some(error));
            }
            Err(_) => {
                self.start_again(&mut sourcing.positions, link, &origin);
                return self.drop_link(cx, sourcing, index, None);
            }
        };
        if role == SourcingMode::Source {
            self.accept_origin(cx.time_of_day(), &mut sourcing.positions, link, &origin, filters);
        }
        link.ack_prefix = AckSubject::prefix(&link.source.name, &consumer);
        link.flow_prefix = format!("$JS.FC.{}.{consumer}.", link.source.name);
        (link.consumer, link.takes_acks, link.phase) = (consumer, takes_acks, Phase::Up);
        (link.received, link.done, link.confirmed, link.pending) =
            (delivered.consumer_seq, delivered, delivered, pending);
        link.note_contact(cx.clock());
        link.show_lag();
        link.forget_refusal(&self.state.config().name);
        let totals = *self.state.store().totals();
        if role == SourcingMode::Mirror && delivered.stream_seq > totals.last_seq.0 && !self.state.config().sealed {
            // The origin had issued those sequences by now, so a later message under one of them is another.
            self.state.store_mut().set_last(StreamSeq(delivered.stream_seq), totals.last_time.max(cx.time_of_day()));
        }
        let deadline = link.deadline();
        sourcing.wake_by(deadline);
    }

    /// Logs what a source learns of the origin that has given it a consumer with these `filters`.
    fn accept_origin(
        &mut self,
        now: Timestamp,
        positions: &mut Positions,
        link: &mut Link,
        origin: &OriginIdentity<'_>,
        filters: Vec<String>,
    ) {
        let mut position = link.position.clone();
        if !position.identity.is_empty() && position.identity != origin.identity {
            self.start_again(positions, link, origin);
        } else {
            position.identity = origin.identity.into();
            position.span.date(now);
            if position != link.position {
                link.position = position;
                self.log_position(link);
            }
        }
        if link.source.consumer.is_some() {
            self.state.set_source_filters(link.key, filters);
        }
    }

    /// Gives up a link's consumer, and asks for another after a while.
    #[cold]
    pub(super) fn drop_link(&mut self, cx: &Context, sourcing: &mut Sourcing, index: usize, error: Option<ApiError>) {
        self.disconnect(&*cx.host, sourcing, index);
        let link = &mut sourcing.links[index];
        link.set_error(&self.state.config().name, error);
        let retry_at = link.back_off(cx.now, false);
        sourcing.wake_by(retry_at);
    }

    /// A link keeps the messages that it holds: its origin may have gone with the originals.
    pub(super) fn disconnect(&mut self, host: &dyn Host, sourcing: &mut Sourcing, index: usize) {
        let link = &mut sourcing.links[index];
        if link.is_connected() && !link.takes_acks {
            sourcing.consumer_deletions.push(link.source.request_subject("DELETE", &link.consumer));
        }
        (link.phase, link.owes_answer, link.answers) = (Phase::Down { retry_at: SteadyTime::ZERO }, false, 0);
        sourcing.links_by_subject.remove(std::mem::take(&mut link.reply_subject).as_bytes());
        let subject = std::mem::take(&mut link.deliver_subject);
        if let Some(listeners) = sourcing.links_by_subject.get_mut(subject.as_bytes()) {
            listeners.retain(|&other| other != index);
            if listeners.is_empty() {
                sourcing.links_by_subject.remove(subject.as_bytes());
                self.subscriptions.close_one(host, &subject, CommandKind::Copy);
            }
        }
    }
}
