//! The requests that wait on a pull consumer, at most `max_waiting` of them. They take turns, message by message.

use smallvec::SmallVec;

use crate::base::ids::{AccountId, ConnAddr};
use crate::base::time::{Nanos, SteadyTime, Timestamp};
use crate::jetstream::api::PullRequest;
use crate::jetstream::api::consumer::priority::{Claim, PinId};

pub struct Pull {
    pub inbox: SmallVec<[u8; 64]>,
    /// What `inbox` stands in for, if the pull came through an import.
    pub behind: Option<Box<Inbox>>,
    pub reader: ConnAddr,
    pub messages_left: u64,
    /// 0 if it set no limit.
    pub bytes_left: u64,
    pub expires_at: Option<SteadyTime>,
    /// It ends as soon as the consumer has nothing more for it.
    pub is_impatient: bool,
    pub claim: Claim,
    no_wait: bool,
    heartbeat: Option<Nanos>,
    last_heard_at: SteadyTime,
}

/// The one client whose pulls are served. A restart forgets it.
pub struct Pin {
    pub id: PinId,
    pub group: String,
    pub since: Timestamp,
    /// Each of the client's pulls puts this off.
    pub expires_at: SteadyTime,
}

/// Where the reader of a pull that came through an import listens.
pub struct Inbox {
    account: AccountId,
    subject: SmallVec<[u8; 64]>,
}

impl Inbox {
    /// No client can put a blank in a subject, so none can ask after another account's subscriptions.
    const MARK: &[u8] = b". ";

    /// Appends a pull's subject, with this behind it.
    pub fn write(out: &mut Vec<u8>, pull_subject: &[u8], account: AccountId, subject: &[u8]) {
        [pull_subject, Self::MARK, &account.0.to_ne_bytes(), subject].iter().for_each(|it| out.extend_from_slice(it));
    }

    #[inline]
    pub fn read(pull_subject: &[u8]) -> Option<Box<Self>> {
        let (account, subject) = pull_subject[memchr::memchr(b' ', pull_subject)? + 1..].split_first_chunk()?;
        Some(Box::new(Self { account: AccountId(u32::from_ne_bytes(*account)), subject: subject.into() }))
    }
}

impl Pull {
    /// The account and subject where its reader must be listening. `account` is its stream's.
    #[inline]
    pub fn interest(&self, account: AccountId) -> (AccountId, &[u8]) {
        self.behind.as_ref().map_or((account, &self.inbox), |inbox| (inbox.account, &inbox.subject))
    }

    pub fn new(now: SteadyTime, inbox: &[u8], reader: ConnAddr, request: &PullRequest) -> Self {
        Self {
            inbox: inbox.into(),
            behind: None,
            reader,
            messages_left: request.batch,
            bytes_left: request.max_bytes.unwrap_or(0),
            expires_at: request.expires.map(|expires| (now + super::TURN_SLACK).saturating_add(Nanos::from(expires))),
            is_impatient: request.no_wait && request.expires.is_none(),
            claim: request.claim,
            no_wait: request.no_wait,
            heartbeat: request.idle_heartbeat.map(Nanos::from),
            last_heard_at: now,
        }
    }

    #[inline]
    pub fn has_expired(&self, now: SteadyTime) -> bool {
        self.expires_at.is_some_and(|at| at <= now)
    }

    #[inline]
    pub fn has_room_for(&self, size: u64) -> bool {
        self.bytes_left == 0 || size <= self.bytes_left
    }

    /// Counts a delivery, and returns whether that was its last.
    #[inline]
    pub fn take(&mut self, now: SteadyTime, size: u64) -> bool {
        let is_out_of_bytes = self.bytes_left == size;
        (self.messages_left, self.bytes_left) = (self.messages_left - 1, self.bytes_left.saturating_sub(size));
        (self.last_heard_at, self.is_impatient) = (now, self.no_wait);
        is_out_of_bytes || self.messages_left == 0
    }

    fn heartbeat_at(&self) -> Option<SteadyTime> {
        self.heartbeat.map(|interval| self.last_heard_at.saturating_add(interval))
    }

    pub fn is_owed_heartbeat(&self, now: SteadyTime) -> bool {
        self.heartbeat_at().is_some_and(|at| at <= now)
    }

    /// Whether to send it a heartbeat now.
    pub fn poll_heartbeat(&mut self, now: SteadyTime) -> bool {
        let is_due = self.is_owed_heartbeat(now);
        self.last_heard_at = if is_due { now } else { self.last_heard_at };
        is_due
    }

    pub fn deadline(&self) -> Option<SteadyTime> {
        self.expires_at.into_iter().chain(self.heartbeat_at()).min()
    }
}
