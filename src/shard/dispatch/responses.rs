//! Requests that have gone to another account, and the reply subjects that stand in for their own there.
//!
//! The shard that sent a request on remembers it. The stand-in names that shard, a slot and a secret, and works only in
//! the account that got the request, until its responses are done or its threshold has passed. No request is forgotten
//! sooner: at a limit, it is the new one that is refused.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use slab::Slab;
use smallvec::SmallVec;
use tracing::error;

use super::service_latency::Measurement;
use crate::base::ids::{AccountId, ConnId, ImportId, ShardId};
use crate::base::log_throttle::LogThrottle;
use crate::config::ResponseType;
use crate::rings::RequestKey;

/// The memory for one account's requests through one import, on one shard. It holds some 1,600,000.
const IMPORT_BYTES_MAX: usize = 256 << 20;
/// The same for all of its imports together, so that one service that never answers leaves room for the others.
const ACCOUNT_BYTES_MAX: usize = 2 * IMPORT_BYTES_MAX;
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
    pub measurement: Option<Box<Measurement>>,
}

impl Request {
    fn bytes(&self) -> usize {
        size_of::<Self>() + self.reply.len() + self.measurement.as_ref().map_or(0, |it| it.bytes)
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

/// The memory that requests take, by the requester's account.
#[derive(Default)]
struct Usage {
    by_account: Vec<usize>,
    /// An import has an entry only while it has requests.
    by_import: HashMap<(AccountId, ImportId), usize>,
}

impl Usage {
    fn has_room(&self, account: AccountId, import: ImportId) -> bool {
        let bytes = self.by_account.get(account.index()).copied().unwrap_or(0);
        bytes < IMPORT_BYTES_MAX
            || bytes < ACCOUNT_BYTES_MAX
                && self.by_import.get(&(account, import)).is_none_or(|&it| it < IMPORT_BYTES_MAX)
    }

    fn add(&mut self, &Request { account, import, .. }: &Request, bytes: usize) {
        if self.by_account.len() <= account.index() {
            self.by_account.resize(account.index() + 1, 0);
        }
        self.by_account[account.index()] += bytes;
        *self.by_import.entry((account, import)).or_default() += bytes;
    }

    fn subtract(&mut self, &Request { account, import, .. }: &Request, bytes: usize) {
        self.by_account[account.index()] -= bytes;
        self.by_import
            .entry((account, import))
            .and_replace_entry_with(|_, before| (before > bytes).then_some(before - bytes));
    }
}

#[derive(Default)]
pub struct Requests {
    slots: Slab<Request>,
    usage: Usage,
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

    /// Whether one more request of this account can be remembered.
    pub fn has_room(&self, account: AccountId, import: ImportId) -> bool {
        self.slots.len() < SLOTS_MAX && self.usage.has_room(account, import)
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
        self.usage.add(&request, request.bytes());
        let first = self.sweep.as_mut().map_or(&mut self.sweep_at, |(_, first)| first);
        *first = earlier(*first, request.expires_at);
        self.slots.insert(request) as u32
    }

    /// The request that a response in account `responder` may answer now.
    pub fn find(&mut self, now: Instant, key: RequestKey, responder: AccountId) -> Option<&mut Request> {
        let request = self.slots.get_mut(key.slot as usize)?;
        (request.secret == key.secret && request.responder == responder && now < request.expires_at).then_some(request)
    }

    pub fn take_measurement(&mut self, slot: u32) -> Option<Box<Measurement>> {
        let request = self.slots.get_mut(slot as usize)?;
        let measurement = request.measurement.take()?;
        self.usage.subtract(request, measurement.bytes);
        Some(measurement)
    }

    pub fn remove(&mut self, slot: u32) -> Option<Request> {
        let request = self.slots.try_remove(slot as usize)?;
        self.usage.subtract(&request, request.bytes());
        Some(request)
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
        let Requests { slots, usage, .. } = requests;
        assert_eq!((slots.capacity(), usage.by_account[1], usage.by_import.len()), (0, 0, 0));
    }

    #[test]
    fn a_full_import_leaves_room_for_another_and_a_full_account_for_other_accounts() {
        let (mut usage, at) = (Usage::default(), Instant::now());
        let through = |import| Request { import: ImportId(import), ..request(1, 5, at) };
        let room = |usage: &Usage| [(1, 1), (1, 3), (2, 1)].map(|it| usage.has_room(AccountId(it.0), ImportId(it.1)));
        usage.add(&through(1), IMPORT_BYTES_MAX);
        assert_eq!(room(&usage), [false, true, true]);
        usage.add(&through(2), IMPORT_BYTES_MAX);
        assert_eq!(room(&usage), [false, false, true]);
        usage.subtract(&through(1), 1);
        assert_eq!(room(&usage), [true; 3]);
    }
}
