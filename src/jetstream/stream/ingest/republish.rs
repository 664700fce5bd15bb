//! Publishes each stored message again under another subject, once it is durable, and without allocating.
//!
//! No message is dropped for a stream that is slow to take it: that stream holds this one until it has caught up.

use smallvec::SmallVec;

use crate::base::ids::{ClientId, StreamSeq};
use crate::jetstream::api::message::headers;
use crate::jetstream::api::response::StoredMessage;
use crate::jetstream::api::{Renaming, Republish, decimal};
use crate::jetstream::context::{Command, Context};
use crate::jetstream::output::{OutputKind, Parts};
use crate::jetstream::stream::Stream;
use crate::store::{Content, Wait};
use crate::subject::filter_matches;

/// Counts the streams that have republished what another had republished.
const HOPS: &str = "Corelay-Republish-Hops";
/// A message that has made this many is taken to be going round in a cycle, and goes no further.
const HOPS_MAX: u64 = 16;

pub struct Republisher {
    renaming: Renaming,
    is_headers_only: bool,
    /// The destination has placeholders, so the config's check for a cycle proves nothing.
    may_loop: bool,
    has_warned: bool,
}

impl Republisher {
    pub fn new(config: &Republish) -> Option<Self> {
        let may_loop = config.dest.split('.').any(|token| token.starts_with(['$', '{']));
        let renaming = config.transform().compile()?;
        Some(Self { renaming, is_headers_only: config.headers_only, may_loop, has_warned: false })
    }

    #[cold]
    pub fn warn_of_cycle(&mut self, stream: &str) {
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!("Stream '{stream}' republishes in a cycle, and stops the messages that keep coming back");
        }
    }
}

/// What [`HOPS`] is to say, if anything. A client that forwards a message with its headers starts the count again.
#[inline]
fn next_hop(block: &[u8], sender: ClientId) -> Option<u64> {
    headers::find(block, b"Nats-Stream")?;
    let made = headers::find(block, HOPS.as_bytes()).and_then(decimal::number);
    if sender == ClientId::BROKER { Some(made.unwrap_or(0).saturating_add(1)) } else { made.map(|_| 0) }
}

impl Stream {
    #[inline]
    pub(in crate::jetstream::stream) fn republishes(&self, subject: &[u8]) -> bool {
        self.ingest.republisher.as_ref().is_some_and(|republisher| republisher.renaming.matches(subject))
    }

    /// Whether the message has been republished twice or more, and would be again. Streams that merely wait for each
    /// other form a cycle too, but their messages do not.
    #[cold]
    pub(in crate::jetstream::stream) fn continues_cycle(
        &mut self,
        Command { message, client, .. }: &Command<'_>,
    ) -> bool {
        let subject = self.ingest.rename(message.subject);
        self.republishes(&subject) && next_hop(message.headers(), *client).is_some_and(|hop| hop > 1)
    }

    /// Call before storing a message.
    #[inline]
    pub(in crate::jetstream::stream) fn pace_republishing(&mut self, cx: &Context) -> Result<(), Wait> {
        if self.ingest.republisher.is_some() { self.wait_for_receivers(cx) } else { Ok(()) }
    }

    /// For the message that was just stored. `previous` is the one before it on its subject.
    pub(in crate::jetstream::stream) fn republish(
        &mut self,
        cx: &mut Context,
        content: &Content<'_>,
        previous: StreamSeq,
    ) {
        let Some(republisher) = &mut self.ingest.republisher else { return };
        let hop = next_hop(content.headers, cx.client);
        if hop.is_some_and(|hop| hop > HOPS_MAX) {
            return republisher.warn_of_cycle(&self.state.config().name);
        }
        let Republisher { renaming, is_headers_only, may_loop, .. } = republisher;
        let [destination, block] = &mut cx.scratch;
        let is_own = |destination: &[u8]| {
            self.state.config().subjects.iter().any(|own| filter_matches(own.as_bytes(), destination))
        };
        if !renaming.apply(content.subject, &mut self.ingest.rng, destination)
            || *may_loop && renaming.matches(destination) && is_own(destination)
        {
            return;
        }
        let totals = self.state.store().totals();
        let (subject, seq, time) = (content.subject, totals.last_seq.0, totals.last_time);
        let message = StoredMessage { subject, seq, headers: content.headers, payload: content.payload, time };
        let mut numbers = SmallVec::<[_; 3]>::from_slice(&[(headers::LAST_SEQUENCE, previous.0)]);
        numbers.extend(is_headers_only.then_some((headers::MSG_SIZE, content.payload.len() as u64)));
        numbers.extend(hop.map(|hop| (HOPS, hop)));
        block.clear();
        headers::write_located(block, &self.state.config().name, &message, &numbers);
        let payload = if *is_headers_only { &[] } else { content.payload };
        let parts = Parts { destination, headers: block, payload, ..Parts::default() };
        self.outbox.push(&mut cx.outputs, self.state.store().required(), OutputKind::Publish, parts);
    }
}
