//! Publishes each stored message again under another subject, once it is durable, and without allocating.

use super::Stream;
use crate::ids::StreamSeq;
use crate::jetstream::context::Context;
use crate::jetstream::post::{Parts, Way};
use crate::jetstream::schema::{Renaming, Republish, Timestamp, headers};
use crate::store::Content;
use crate::subject::filter_matches;

pub struct Republisher {
    renaming: Renaming,
    is_headers_only: bool,
    /// Its destination has placeholders, so the config's check for a cycle proves nothing.
    may_loop: bool,
}

impl Republisher {
    pub fn new(config: &Republish) -> Option<Self> {
        let may_loop = config.dest.split('.').any(|token| token.starts_with(['$', '{']));
        Some(Self { renaming: config.transform().compile()?, is_headers_only: config.headers_only, may_loop })
    }
}

impl Stream {
    #[inline]
    pub(super) fn republishes(&self, subject: &[u8]) -> bool {
        self.intake.republisher.as_ref().is_some_and(|republisher| republisher.renaming.matches(subject))
    }

    /// For the message that was just stored. `previous` is the one before it on its subject.
    pub(super) fn republish(&mut self, cx: &mut Context, content: &Content<'_>, previous: StreamSeq) {
        let Some(Republisher { renaming, is_headers_only, may_loop }) = &self.intake.republisher else { return };
        let [route, block] = &mut cx.scratch;
        let is_own = |route: &[u8]| self.config.subjects.iter().any(|own| filter_matches(own.as_bytes(), route));
        if !renaming.apply(content.subject, &mut self.intake.rng, route)
            || *may_loop && renaming.matches(route) && is_own(route)
        {
            return;
        }
        let totals = self.store.totals();
        block.clear();
        headers::reopen(block, content.headers);
        headers::write_field(block, "Nats-Stream", self.config.name.as_bytes());
        headers::write_field(block, "Nats-Subject", content.subject);
        headers::write_number(block, "Nats-Sequence", totals.last_seq.0);
        block.extend_from_slice(b"Nats-Time-Stamp: ");
        Timestamp(totals.last_time).write(block);
        block.extend_from_slice(headers::LINE_END);
        headers::write_number(block, "Nats-Last-Sequence", previous.0);
        if *is_headers_only {
            headers::write_number(block, "Nats-Msg-Size", content.payload.len() as u64);
        }
        block.extend_from_slice(headers::LINE_END);
        let payload = if *is_headers_only { &[] } else { content.payload };
        let parts = Parts { route, headers: block, payload, ..Parts::default() };
        self.outbox.push(&mut cx.post, self.store.required(), Way::Publish, parts);
    }
}
