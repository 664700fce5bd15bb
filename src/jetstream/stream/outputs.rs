//! What a stream says, and when: each output, and each state that lists show, waits for the commit that covers it.

use std::sync::Arc;

use super::{Stage, Stream};
use crate::jetstream::Service;
use crate::jetstream::context::{Answer, Command, Context};
use crate::jetstream::post::{Parts, Way};
use crate::jetstream::registry::Card;
use crate::jetstream::schema::ApiError;
use crate::jetstream::schema::advisory::Advisory;
use crate::store::{Condition, Wait};

impl Stream {
    /// Sends an output once everything that it may have observed is durable.
    #[inline]
    pub(super) fn send(&mut self, cx: &mut Context, way: Way, parts: Parts<'_>) {
        self.outbox.push(&mut cx.post, self.store.required(), way, parts);
    }

    /// Sends a message that is only a status.
    pub(super) fn send_status(&mut self, cx: &mut Context, route: &[u8], headers: &[u8]) {
        self.send(cx, Way::Publish, Parts { route, headers, ..Parts::default() });
    }

    pub(super) fn advise(&mut self, cx: &mut Context, advisory: &Advisory<'_>) {
        cx.advise(advisory, |post, parts| self.outbox.push(post, self.store.required(), Way::Publish, parts));
    }

    /// An answer of the API confirms everything so far, consumers' progress included.
    pub(super) fn answer(&mut self, cx: &mut Context, command: &Command<'_>, answer: &Answer) {
        self.log_progress();
        self.store.require();
        cx.answer(command, answer, |post, way, parts| self.outbox.push(post, self.store.required(), way, parts));
    }

    /// For a stream from the disk, which is durable as it is.
    pub(super) fn show_at_once(&mut self, service: &Service) {
        self.draw_card();
        self.cards.drain(..).for_each(|(_, card)| self.listing.set(card));
        self.reported_bytes = self.store.totals().bytes;
        service.registry.report_usage(self.config.storage, 0, self.reported_bytes);
    }

    pub(super) fn draw_card(&mut self) {
        let (ticket, config, created) = (self.store.covering(), Arc::clone(&self.config), self.created);
        let card = Card { config, created, state: self.state().unwrap_or_else(|Wait| self.rough_state()) };
        if self.cards.back().is_some_and(|(other, _)| *other == ticket) {
            self.cards.pop_back();
        }
        self.cards.push_back((ticket, card));
    }

    /// Lets go of what was waiting for commits that are done. Lists come first, so they never lag behind an ack.
    pub(super) fn release(&mut self, cx: &mut Context) {
        let durable = self.store.durable();
        while self.cards.front().is_some_and(|(ticket, _)| *ticket <= durable) {
            self.cards.pop_front().into_iter().for_each(|(_, card)| self.listing.set(card));
        }
        self.outbox.release(&mut cx.post, durable);
        if let Some(error) = self.failure() {
            self.outbox.abandon(&mut cx.post, &self.refusal(&error));
            self.stage = Stage::Start;
        }
    }

    pub(super) fn failure(&self) -> Option<ApiError> {
        let Condition::Failed(cause) = self.store.condition() else { return None };
        Some(ApiError::store_failed(format_args!("the stream has stopped after a disk error: {cause}")))
    }
}
