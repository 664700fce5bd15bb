//! Publishes each stored message again under another subject, once it is durable, and without allocating.
//!
//! A stream that takes those messages cannot pause their sender as it does a client. So the sender looks for one that has
//! fallen behind and waits for it, though not for ever: two streams may be waiting for each other.

use std::cell::Cell;

use super::{PACING_POLL, Stream};
use crate::ids::{ConnAddr, StreamSeq};
use crate::jetstream::address::{Address, Door};
use crate::jetstream::context::Context;
use crate::jetstream::post::{Parts, Way};
use crate::jetstream::schema::response::StoredMessage;
use crate::jetstream::schema::{Renaming, Republish, Timestamp, headers};
use crate::routing::Target;
use crate::store::{Content, Nanos, SECOND, Wait};
use crate::subject::filter_matches;

/// Looking for a stream that has fallen behind takes a walk of the trie, so it is done once for this much.
const LOOK_EVERY_BYTES: usize = 256 << 10;
const WAIT_MAX: Nanos = 2 * SECOND;
/// What is republished after that wait, before messages for a stream that is still behind are dropped.
const OVERRUN_BYTES_MAX: usize = 64 << 20;

pub struct Republisher {
    renaming: Renaming,
    is_headers_only: bool,
    /// Its destination has placeholders, so the config's check for a cycle proves nothing.
    may_loop: bool,
    pace: Pace,
}

#[derive(Default)]
struct Pace {
    /// A stream that has fallen behind, and until when to wait for it.
    laggard: Option<(ConnAddr, Nanos)>,
    /// Republished since the last look, or since the laggard was found.
    bytes: usize,
    has_dropped: bool,
}

impl Pace {
    fn must_wait(&mut self, now: Nanos, is_behind: impl FnOnce(ConnAddr) -> bool) -> bool {
        if self.laggard.is_some_and(|(stream, _)| !is_behind(stream)) {
            *self = Self::default();
        }
        self.laggard.is_some_and(|(_, until)| now < until)
    }

    /// Whether a message may go. `look` finds a stream that takes it and has fallen behind.
    #[inline]
    fn admits(&mut self, now: Nanos, bytes: usize, look: impl FnOnce() -> Option<ConnAddr>) -> bool {
        self.bytes = self.bytes.saturating_add(bytes);
        if self.laggard.is_some() {
            return self.bytes <= OVERRUN_BYTES_MAX || look().is_none();
        }
        if self.bytes >= LOOK_EVERY_BYTES {
            *self = Self { laggard: look().map(|stream| (stream, now + WAIT_MAX)), ..Self::default() };
        }
        true
    }
}

fn laggard_on(cx: &Context, route: &[u8], sender: ConnAddr) -> Option<ConnAddr> {
    let found = Cell::new(None);
    cx.service.router.has_plain(cx.shard, cx.post.account, route, |&Target { sub, conn }: &Target| {
        let is_stream = !sub.is_crossing() && sub.is_service() && Address::parts(sub).0 == Door::Publish;
        let is_behind = is_stream && conn != sender && cx.service.mesh.is_congested(conn);
        found.set(found.get().or(is_behind.then_some(conn)));
        is_behind
    });
    found.get()
}

impl Republisher {
    pub fn new(config: &Republish) -> Option<Self> {
        let may_loop = config.dest.split('.').any(|token| token.starts_with(['$', '{']));
        let renaming = config.transform().compile()?;
        Some(Self { renaming, is_headers_only: config.headers_only, may_loop, pace: Pace::default() })
    }
}

impl Stream {
    #[inline]
    pub(super) fn republishes(&self, subject: &[u8]) -> bool {
        self.intake.republisher.as_ref().is_some_and(|republisher| republisher.renaming.matches(subject))
    }

    /// Call before storing a message.
    #[inline]
    pub(super) fn pace_republishing(&mut self, cx: &Context) -> Result<(), Wait> {
        let is_behind = |stream| cx.service.mesh.is_congested(stream);
        if self.intake.republisher.as_mut().is_some_and(|it| it.pace.must_wait(cx.now, is_behind)) {
            self.retry_at = Some(cx.now + PACING_POLL);
            return Err(Wait);
        }
        Ok(())
    }

    /// For the message that was just stored. `previous` is the one before it on its subject.
    pub(super) fn republish(&mut self, cx: &mut Context, content: &Content<'_>, previous: StreamSeq) {
        let Some(Republisher { renaming, is_headers_only, may_loop, pace }) = &mut self.intake.republisher else {
            return;
        };
        let [route, block] = &mut cx.scratch;
        let is_own = |route: &[u8]| self.config.subjects.iter().any(|own| filter_matches(own.as_bytes(), route));
        if !renaming.apply(content.subject, &mut self.intake.rng, route)
            || *may_loop && renaming.matches(route) && is_own(route)
        {
            return;
        }
        let totals = self.store.totals();
        let (subject, seq, time) = (content.subject, totals.last_seq.0, Timestamp(totals.last_time));
        let message = StoredMessage { subject, seq, headers: content.headers, payload: content.payload, time };
        let numbers = [(headers::LAST_SEQUENCE, previous.0), (headers::MSG_SIZE, content.payload.len() as u64)];
        block.clear();
        headers::write_located(
            block,
            &self.config.name,
            &message,
            if *is_headers_only { &numbers } else { &numbers[..1] },
        );
        let payload = if *is_headers_only { &[] } else { content.payload };
        let [route, block] = &cx.scratch;
        let bytes = route.len() + block.len() + payload.len();
        if !pace.admits(cx.now, bytes, || laggard_on(cx, route, self.address.conn())) {
            if !std::mem::replace(&mut pace.has_dropped, true) {
                let (name, seq) = (&self.config.name, totals.last_seq.0);
                tracing::warn!(
                    "Stream '{name}' drops republishes from message {seq} on: their stream is too far behind"
                );
            }
            return;
        }
        let parts = Parts { route, headers: block, payload, ..Parts::default() };
        self.outbox.push(&mut cx.post, self.store.required(), Way::Publish, parts);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_laggard_is_waited_for_then_overrun_within_a_limit_and_forgotten_once_it_catches_up() {
        let (mut pace, laggard) = (Pace::default(), Some(ConnAddr::from_bits(1)));
        assert!(pace.admits(0, LOOK_EVERY_BYTES - 1, || laggard) && !pace.must_wait(0, |_| true));
        assert!(pace.admits(0, 1, || laggard));
        assert!(pace.must_wait(WAIT_MAX - 1, |_| true) && !pace.must_wait(WAIT_MAX, |_| true));
        assert!(pace.admits(WAIT_MAX, OVERRUN_BYTES_MAX, || laggard));
        assert!(!pace.admits(WAIT_MAX, 1, || laggard) && pace.admits(WAIT_MAX, 1, || None));
        assert!(!pace.must_wait(WAIT_MAX, |_| false) && pace.admits(WAIT_MAX, 1, || laggard));
    }
}
