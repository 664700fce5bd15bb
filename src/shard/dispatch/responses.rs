//! Requests that have gone to another account, and the reply subjects that stand in for their own there.
//!
//! The shard that sent a request on remembers it. The stand-in names that shard, a slot and a secret, and works only in
//! the account that got the request, until its responses are done or its threshold has passed.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use slab::Slab;
use smallvec::SmallVec;
use tracing::error;

use super::request_room::{Answered, Charge, Unanswered};
use super::service_latency::Measurement;
use crate::base::ids::{AccountId, ConnId, ImportId, ShardId};
use crate::base::log_throttle::LogThrottle;
use crate::config::ResponseType;
use crate::rings::RequestKey;

/// The requests of one shard that a [`RequestId`] can name.
const SLOTS_MAX: usize = 1 << 28;
const SLOTS_PER_TURN_MAX: usize = 1024;
/// Between two sweeps for expired requests: this much, and a microsecond more for each slot.
const SWEEP_REST_MIN: Duration = Duration::from_millis(20);

pub struct Request {
    /// The requester's account, and its reply subject there.
    pub account: AccountId,
    pub reply: SmallVec<[u8; 48]>,
    pub responder: AccountId,
    /// The request is answered only for as long as this import stands.
    pub import: ImportId,
    pub response_type: ResponseType,
    pub threshold: Duration,
    pub expires_at: Instant,
    pub secret: u32,
    /// The request has had a response, or is itself a response that invites an answer.
    pub is_answered: bool,
    pub measurement: Option<Box<Measurement>>,
}

impl Request {
    fn charge(&self) -> Charge {
        let bytes = size_of::<Self>() + self.reply.len() + self.measurement.as_ref().map_or(0, |it| it.bytes);
        Charge { account: self.account, import: self.import, bytes }
    }
}

/// Where a request is remembered.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RequestId {
    pub shard: ShardId,
    /// Only so that a responder on another shard can pause while this connection is congested.
    pub requester: ConnId,
    pub key: RequestKey,
    /// That shard will pass the response on to another, so the responder must wait until it has.
    pub is_relayed: bool,
}

impl RequestId {
    const DIGITS: usize = 23;

    pub fn is_measured(self) -> bool {
        self.key.secret % 2 == 1
    }

    /// Appends the last token of the stand-in.
    pub fn write(self, out: &mut Vec<u8>) {
        let place = u128::from(self.requester.0 % ConnId::COUNT_MAX as u32) << 8 | u128::from(self.shard.0);
        let bits = u128::from(self.is_relayed) << 88
            | place << 60
            | u128::from(self.key.slot) << 32
            | u128::from(self.key.secret);
        out.extend((0..Self::DIGITS).map(|place| b'A' + (bits >> (4 * place)) as u8 % 16));
    }

    pub fn read(token: &[u8]) -> Option<Self> {
        let push = |bits: u128, byte: &u8| (b'A'..=b'P').contains(byte).then(|| bits << 4 | u128::from(byte - b'A'));
        let bits = token.iter().rev().try_fold(0, push).filter(|_| token.len() == Self::DIGITS)?;
        let slot = (bits >> 32) as u32 % SLOTS_MAX as u32;
        let (shard, requester) = (ShardId((bits >> 60) as u8), ConnId((bits >> 68) as u32 % ConnId::COUNT_MAX as u32));
        Some(Self { shard, requester, key: RequestKey { slot, secret: bits as u32 }, is_relayed: bits >> 88 != 0 })
    }
}

#[derive(Default)]
pub struct Requests {
    slots: Slab<Request>,
    unanswered: Unanswered,
    answered: Answered,
    /// At or after the first expiry.
    sweep_at: Option<Instant>,
    /// In a sweep: its next slot, and the first expiry among the requests that it has left or not seen.
    sweep: Option<(usize, Option<Instant>)>,
    refusals: LogThrottle,
    /// Secrets are SipHashes of a count, so that some say nothing about the next.
    secrets: (RandomState, u64),
}

impl Requests {
    pub fn next_secret(&mut self, is_measured: bool) -> u32 {
        let (hasher, count) = &mut self.secrets;
        *count += 1;
        (hasher.hash_one(*count) as u32) << 1 | u32::from(is_measured)
    }

    /// Whether one more unanswered request of this account can be remembered.
    pub fn has_room(&self, account: AccountId, import: ImportId) -> bool {
        self.has_free_slot() && self.unanswered.has_room(account, import)
    }

    pub fn has_free_slot(&self) -> bool {
        self.slots.len() < SLOTS_MAX
    }

    #[cold]
    pub fn log_refusal(&mut self, now: Instant, account: &str) {
        if self.refusals.allows(now) {
            error!(
                "Requests of account {account:?} through a service import are refused, because too many earlier ones \
                 await a response; a shorter response_threshold on the export ends those sooner"
            );
        }
    }

    /// Call only if there is room. Returns the request's slot.
    pub fn insert(&mut self, request: Request) -> u32 {
        let first = self.sweep.as_mut().map_or(&mut self.sweep_at, |(_, first)| first);
        *first = earlier(*first, request.expires_at);
        let slot = self.slots.insert(request) as u32;
        self.count(slot);
        slot
    }

    /// Counts a request against its limit, and forgets the answered requests that must make room for it.
    fn count(&mut self, slot: u32) {
        let request = &self.slots[slot as usize];
        let charge = request.charge();
        if !request.is_answered {
            return self.unanswered.add(charge);
        }
        self.answered.add(slot, charge);
        while let Some(oldest) = self.answered.surplus(charge.account) {
            self.remove(oldest);
        }
    }

    fn uncount(&mut self, slot: u32) {
        let request = &self.slots[slot as usize];
        if request.is_answered {
            self.answered.remove(slot, request.charge());
        } else {
            self.unanswered.remove(request.charge());
        }
    }

    /// The request that a response in account `responder` may answer now.
    pub fn find(&mut self, now: Instant, key: RequestKey, responder: AccountId) -> Option<&mut Request> {
        let request = self.slots.get_mut(key.slot as usize)?;
        (request.secret == key.secret && request.responder == responder && now < request.expires_at).then_some(request)
    }

    /// Notes a response to a request that `find` has returned. The first response takes the request's measurement.
    pub fn note_response(&mut self, slot: u32, is_last: bool) -> Option<Box<Measurement>> {
        if is_last {
            return self.remove(slot)?.measurement;
        }
        self.uncount(slot);
        let request = &mut self.slots[slot as usize];
        request.is_answered = true;
        let measurement = request.measurement.take();
        self.count(slot);
        measurement
    }

    pub fn remove(&mut self, slot: u32) -> Option<Request> {
        self.slots.get(slot as usize)?;
        self.uncount(slot);
        Some(self.slots.remove(slot as usize))
    }

    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.sweep_at
    }

    /// Looks at some slots, and returns the measurements of the requests that expired there.
    #[expect(clippy::vec_box, reason = "they are boxed already")]
    pub fn sweep(&mut self, now: Instant) -> Vec<Box<Measurement>> {
        let (start, mut first) = self.sweep.take().unwrap_or_default();
        let (end, mut expired) = (self.slots.capacity().min(start + SLOTS_PER_TURN_MAX), Vec::new());
        for slot in start..end {
            match self.slots.get(slot).map(|request| request.expires_at) {
                Some(at) if at <= now => expired.extend(self.remove(slot as u32).and_then(|it| it.measurement)),
                Some(at) => first = earlier(first, at),
                None => {}
            }
        }
        if end < self.slots.capacity() {
            self.sweep = Some((end, first));
        } else {
            self.sweep_at = first.map(|at| at.max(now + SWEEP_REST_MIN + Duration::from_micros(end as u64)));
            if self.slots.is_empty() {
                self.slots = Slab::new();
                self.answered = Answered::default();
            }
        }
        expired
    }
}

fn earlier(one: Option<Instant>, other: Instant) -> Option<Instant> {
    Some(one.map_or(other, |one| one.min(other)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn request(account: u32, reply_len: usize, expires_at: Instant) -> Request {
        Request {
            account: AccountId(account),
            reply: vec![b'r'; reply_len].into(),
            responder: AccountId(9),
            import: ImportId(1),
            response_type: ResponseType::Singleton,
            threshold: SECOND,
            expires_at,
            secret: 7,
            is_answered: false,
            measurement: None,
        }
    }

    #[test]
    fn a_request_id_reads_back_and_nothing_else_reads() {
        let (request_id, mut token) = (
            RequestId {
                shard: ShardId(255),
                requester: ConnId((1 << 20) - 1),
                key: RequestKey { slot: (1 << 28) - 1, secret: 0x8000_0001 },
                is_relayed: true,
            },
            Vec::new(),
        );
        request_id.write(&mut token);
        assert_eq!(RequestId::read(&token), Some(request_id));
        assert_eq!([&token[1..], &[b'A'; 40], &[b'Q'; 23]].map(RequestId::read), [None; 3]);
    }

    #[test]
    fn a_response_needs_the_secret_the_account_and_time_left() {
        let (mut requests, start) = (Requests::default(), Instant::now());
        let key = RequestKey { slot: requests.insert(request(1, 5, start + SECOND)), secret: 7 };
        assert!(requests.find(start, key, AccountId(9)).is_some());
        assert!(requests.find(start, RequestKey { secret: 8, ..key }, AccountId(9)).is_none());
        assert!(requests.find(start, key, AccountId(1)).is_none());
        assert!(requests.find(start + SECOND, key, AccountId(9)).is_none());
    }

    #[test]
    fn sweeps_free_everything_and_then_stop() {
        let (mut requests, start) = (Requests::default(), Instant::now());
        (0..3000).for_each(|count| _ = requests.insert(request(1, 5, start + SECOND * (1 + count % 3))));
        let sweeps = std::iter::from_fn(|| requests.deadline().map(|at| requests.sweep(at))).take(100).count();
        assert!(sweeps <= 12, "{sweeps}");
        assert_eq!(requests.slots.capacity(), 0);
    }

    #[test]
    fn requests_that_are_answered_as_they_come_never_fill_their_import_and_push_out_no_unanswered_one() {
        let (mut requests, start) = (Requests::default(), Instant::now());
        let waiting = RequestKey { slot: requests.insert(request(1, 5, start + SECOND)), secret: 7 };
        for _ in 0..300 {
            assert!(requests.has_room(AccountId(1), ImportId(1)));
            let slot = requests.insert(request(1, 1 << 20, start + SECOND));
            requests.note_response(slot, false);
        }
        assert_eq!(requests.slots.len(), 128);
        assert!(!requests.find(start, waiting, AccountId(9)).unwrap().is_answered);
    }
}
