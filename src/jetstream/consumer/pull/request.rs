//! One pull request that waits for messages.

use smallvec::SmallVec;

use crate::base::ids::{AccountId, ConnAddr};
use crate::base::time::{Nanos, SteadyTime};
use crate::jetstream::api::PullRequest;
use crate::jetstream::api::consumer::priority::PullPriority;
use crate::jetstream::api::message::status::{self, PullEnd};
use crate::jetstream::consumer::{ConsumerContext, TURN_SLACK};
use crate::jetstream::context::{Command, Readiness, Subscribers};

pub struct Pull {
    /// What the pull says of its priority group, its thresholds and its pin.
    pub(super) priority: PullPriority,
    inbox: SmallVec<[u8; 64]>,
    /// Where `inbox` leads, if the pull came through an import.
    imported: Option<Box<ImportedInbox>>,
    reader: ConnAddr,
    messages_left: u64,
    /// 0 if the pull set no limit.
    bytes_left: u64,
    expires_at: Option<SteadyTime>,
    no_wait: bool,
    /// A `no_wait` pull with an expiry waits for its first message, and only then becomes one of these.
    ends_when_drained: bool,
    heartbeat: Option<Nanos>,
    last_sent_at: SteadyTime,
}

/// The reader's own inbox, for a pull that came through an import and so has a substitute as its reply subject.
pub struct ImportedInbox {
    account: AccountId,
    subject: SmallVec<[u8; 64]>,
}

impl ImportedInbox {
    /// No client can put a blank in a subject, so none can ask after another account's subscriptions.
    const MARK: &[u8] = b". ";

    /// Appends a pull's subject, followed by the account and the subject of the reader's inbox.
    pub fn write(out: &mut Vec<u8>, pull_subject: &[u8], account: AccountId, subject: &[u8]) {
        [pull_subject, Self::MARK, &account.0.to_ne_bytes(), subject].iter().for_each(|it| out.extend_from_slice(it));
    }

    #[inline]
    fn read(pull_subject: &[u8]) -> Option<Box<Self>> {
        let (account, subject) = pull_subject[memchr::memchr(b' ', pull_subject)? + 1..].split_first_chunk()?;
        Some(Box::new(Self { account: AccountId(u32::from_ne_bytes(*account)), subject: subject.into() }))
    }
}

impl Pull {
    pub(super) fn new(now: SteadyTime, command: &Command<'_>, request: &PullRequest) -> Self {
        Self {
            priority: request.priority,
            inbox: command.message.reply().into(),
            imported: ImportedInbox::read(command.message.subject),
            reader: command.conn,
            messages_left: request.batch,
            bytes_left: request.max_bytes.unwrap_or(0),
            expires_at: request.expires.map(|expires| (now + TURN_SLACK).saturating_add(expires.into())),
            no_wait: request.no_wait,
            ends_when_drained: request.no_wait && request.expires.is_none(),
            heartbeat: request.idle_heartbeat.map(Nanos::from),
            last_sent_at: now,
        }
    }

    /// The subject that its messages are sent to.
    #[inline]
    pub fn inbox(&self) -> &[u8] {
        &self.inbox
    }

    /// The account and the subject that the reader must be subscribed to. `account` is the stream's.
    #[inline]
    pub(super) fn subscription(&self, account: AccountId) -> (AccountId, &[u8]) {
        self.imported.as_ref().map_or((account, &self.inbox), |inbox| (inbox.account, &inbox.subject))
    }

    #[inline]
    pub(super) fn readiness(&self, account: AccountId, subscribers: &mut impl Subscribers) -> Readiness {
        let (account, subject) = self.subscription(account);
        subscribers.readiness(account, subject, self.reader)
    }

    pub(super) fn messages_left(&self) -> u64 {
        self.messages_left
    }

    /// Whether the pull ends as soon as the consumer has nothing more for it.
    #[inline]
    pub(super) fn ends_when_drained(&self) -> bool {
        self.ends_when_drained
    }

    #[inline]
    pub(super) fn has_expired(&self, now: SteadyTime) -> bool {
        self.expires_at.is_some_and(|at| at <= now)
    }

    #[inline]
    pub fn has_room_for(&self, size: u64) -> bool {
        self.bytes_left == 0 || size <= self.bytes_left
    }

    /// Counts a delivery, and returns whether that was the pull's last.
    #[inline]
    pub(super) fn count_delivery(&mut self, now: SteadyTime, size: u64) -> bool {
        let is_out_of_bytes = self.bytes_left == size;
        self.messages_left -= 1;
        self.bytes_left = self.bytes_left.saturating_sub(size);
        self.last_sent_at = now;
        self.ends_when_drained = self.no_wait;
        is_out_of_bytes || self.messages_left == 0
    }

    /// Ends a pull that has had its last delivery. Its reader needs a status only to learn of bytes that are left over.
    #[inline]
    pub(super) fn complete(&self, cx: &mut ConsumerContext<'_>) {
        if self.bytes_left > 0 {
            self.end(cx, PullEnd::BatchCompleted);
        }
    }

    /// Tells the reader why the pull ends, and how much of what it asked for will not come.
    pub(super) fn end(&self, cx: &mut ConsumerContext<'_>, why: PullEnd) {
        cx.write_status(&self.inbox, |out| status::write_pull_end(out, why, self.messages_left, self.bytes_left));
    }

    fn heartbeat_at(&self) -> Option<SteadyTime> {
        self.heartbeat.map(|interval| self.last_sent_at.saturating_add(interval))
    }

    pub(super) fn is_owed_heartbeat(&self, now: SteadyTime) -> bool {
        self.heartbeat_at().is_some_and(|at| at <= now)
    }

    /// Whether to send the reader a heartbeat now.
    pub(super) fn poll_heartbeat(&mut self, now: SteadyTime) -> bool {
        let is_due = self.is_owed_heartbeat(now);
        if is_due {
            self.last_sent_at = now;
        }
        is_due
    }

    pub(super) fn deadline(&self) -> Option<SteadyTime> {
        self.expires_at.into_iter().chain(self.heartbeat_at()).min()
    }
}
