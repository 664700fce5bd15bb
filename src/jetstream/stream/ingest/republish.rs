//! Publishes each stored message again under another subject, once it is durable.
//!
//! No message is dropped for a stream that is slow to take it: that stream holds this one until it has caught up. Only
//! a cycle of streams stops messages: those that keep going round, and surplus copies where it multiplies them.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;
use hashbrown::HashSet;
use smallvec::SmallVec;

use super::Producer;
use crate::base::ids::{ClientId, StreamSeq};
use crate::jetstream::api::message::headers;
use crate::jetstream::api::response::StoredMessage;
use crate::jetstream::api::{Renaming, Republish, decimal};
use crate::jetstream::context::Context;
use crate::jetstream::output::{OutputKind, Parts};
use crate::jetstream::stream::Stream;
use crate::rings::Hold;
use crate::store::{Content, Wait};
use crate::subject::filter_matches;

/// Counts the streams that have republished what another had republished.
const HOPS: &str = "Corelay-Republish-Hops";
/// A message that has made this many goes no further. That ends a cycle which changes the subject on every round.
const HOPS_MAX: u64 = 1024;
/// A hash of the stream and subject where a message was at its last hop whose count is a power of two. A message that
/// comes back there is in a cycle. This is Brent's method, which finds a cycle of any length with one number.
const VISITED: &str = "Corelay-Republish-Visited";
/// Shorter chains go without that header.
const HOPS_UNWATCHED: u64 = 16;
/// A random number that a message gets with its first hop, and that all its later copies keep.
const CHAIN: &str = "Corelay-Republish-Chain";
/// With this many, a stream forgets the hops that it has passed on in a runaway cycle.
const REMEMBERED_HOPS_MAX: usize = 1 << 16;

/// One step of a message from stream to stream. Two messages have the same one only if they are copies of one.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Hop {
    chain: u64,
    count: u64,
}

impl Hop {
    /// The hop that a stored message would make next; `None` if no stream has sent it. A client that forwards a message
    /// with its headers starts the count again.
    #[inline]
    fn next(block: &[u8], producer: Producer, cx: &mut Context) -> Option<Self> {
        let number = |name: &str| headers::find(block, name.as_bytes()).and_then(decimal::number);
        let is_from_client = producer == Producer::Publisher && cx.client != ClientId::BROKER;
        let (chain, count) = match number(HOPS) {
            Some(_) if is_from_client => (None, 0),
            Some(made) => (number(CHAIN), made.saturating_add(1)),
            None if !is_from_client && headers::find(block, b"Nats-Stream").is_some() => (None, 1),
            None => return None,
        };
        Some(Self { chain: chain.unwrap_or_else(|| cx.random()), count })
    }

    /// Whether the message has come back to `place`, or has gone too far to tell.
    fn is_in_cycle(self, block: &[u8], place: u64) -> bool {
        let visited = || headers::find(block, VISITED.as_bytes()).and_then(decimal::number);
        self.count > HOPS_MAX || self.count > HOPS_UNWATCHED && visited() == Some(place)
    }

    fn fields(self, place: u64) -> impl Iterator<Item = (&'static str, u64)> {
        let is_remembered = self.count >= HOPS_UNWATCHED && self.count.is_power_of_two();
        [(HOPS, self.count), (CHAIN, self.chain)].into_iter().chain(is_remembered.then_some((VISITED, place)))
    }
}

pub struct Republisher {
    renaming: Renaming,
    is_headers_only: bool,
    /// The destination has placeholders, so the config's check for a cycle proves nothing.
    may_loop: bool,
    /// The hops that the stream has passed on since its cycle ran away. Otherwise it is empty, and takes no memory.
    passed: HashSet<Hop>,
    has_warned: bool,
}

impl Republisher {
    pub fn new(config: &Republish) -> Option<Self> {
        let may_loop = config.dest.split('.').any(|token| token.starts_with(['$', '{']));
        let renaming = config.transform().compile()?;
        Some(Self {
            renaming,
            is_headers_only: config.headers_only,
            may_loop,
            passed: HashSet::new(),
            has_warned: false,
        })
    }

    /// Whether a copy of the same message has made this hop before.
    #[cold]
    fn is_surplus(&mut self, hop: Hop) -> bool {
        if self.passed.len() == REMEMBERED_HOPS_MAX {
            self.passed.clear();
        }
        !self.passed.insert(hop)
    }

    #[cold]
    fn warn_of_cycle(&mut self, stream: &str) {
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!("Stream '{stream}' republishes in a cycle, and stops the messages that keep coming back");
        }
    }
}

impl Stream {
    #[inline]
    pub(in crate::jetstream::stream) fn republishes(&self, subject: &[u8]) -> bool {
        self.ingest.republisher.as_ref().is_some_and(|republisher| republisher.renaming.matches(subject))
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
        producer: Producer,
        previous: StreamSeq,
    ) {
        let is_runaway = self.hold(cx) == Some(Hold::Shed);
        let slot = self.address().slot;
        let Some(republisher) = &mut self.ingest.republisher else { return };
        if !is_runaway && !republisher.passed.is_empty() {
            republisher.passed = HashSet::new();
        }
        let hop = Hop::next(content.headers, producer, cx);
        let place = hop.map_or(0, |_| FixedState::default().hash_one((slot.0, content.subject)));
        if hop.is_some_and(|hop| hop.is_in_cycle(content.headers, place) || is_runaway && republisher.is_surplus(hop)) {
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
        let mut numbers = SmallVec::<[_; 5]>::from_slice(&[(headers::LAST_SEQUENCE, previous.0)]);
        numbers.extend(is_headers_only.then_some((headers::MSG_SIZE, content.payload.len() as u64)));
        numbers.extend(hop.into_iter().flat_map(|hop| hop.fields(place)));
        block.clear();
        headers::write_located(block, &self.state.config().name, &message, &numbers);
        let payload = if *is_headers_only { &[] } else { content.payload };
        let parts = Parts { destination, headers: block, payload, ..Parts::default() };
        self.outbox.push(&mut cx.outputs, self.state.store().required(), OutputKind::Publish, parts);
    }
}
