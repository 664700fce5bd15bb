//! The pulls that wait on a consumer, at most `max_waiting` of them, and which of them gets the next message.
//!
//! Pulls take turns, message by message. A priority policy narrows that to the pulls whose thresholds are met, to those
//! of the pinned client, or to those of the best priority.

use std::collections::VecDeque;

use super::Pull;
use crate::base::time::{SteadyTime, Timestamp};
use crate::jetstream::api::advisory::Advisory;
use crate::jetstream::api::consumer::priority::PinId;
use crate::jetstream::api::message::status::{self, PullEnd};
use crate::jetstream::api::{ConsumerConfig, PriorityPolicy};
use crate::jetstream::consumer::{ConsumerContext, Stop};
use crate::jetstream::context::{Readiness, Subscribers};

/// What looking at one pull is charged.
const PULL_COST: u32 = 4;

/// The one client whose pulls are served. A restart forgets it.
pub struct Pin {
    pub id: PinId,
    pub since: Timestamp,
    group: String,
    /// Each of the client's pulls puts this off.
    expires_at: SteadyTime,
}

#[derive(Default)]
pub struct Pulls {
    /// The pulls, in the order in which they are to be served.
    waiting: VecDeque<Pull>,
    pin: Option<Box<Pin>>,
}

impl Pulls {
    #[inline]
    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// The pull that gets the next message, once one has been chosen.
    #[inline]
    pub fn first(&self) -> Option<&Pull> {
        self.waiting.front()
    }

    pub fn inboxes(&self) -> impl Iterator<Item = &[u8]> {
        self.waiting.iter().map(Pull::inbox)
    }

    /// The messages that all the pulls together still ask for.
    pub fn messages_wanted(&self) -> u64 {
        self.waiting.iter().map(Pull::messages_left).fold(0, u64::saturating_add)
    }

    /// When a pull or the pin next expires, or a heartbeat is due.
    pub fn deadline(&self) -> Option<SteadyTime> {
        self.waiting.iter().filter_map(Pull::deadline).chain(self.pin().map(|pin| pin.expires_at)).min()
    }

    /// Puts a pull behind those that are to be served before it.
    #[inline]
    pub fn push(&mut self, policy: PriorityPolicy, pull: Pull) {
        if policy == PriorityPolicy::Prioritized {
            self.waiting
                .insert(self.waiting.partition_point(|other| other.priority.rank() <= pull.priority.rank()), pull);
        } else {
            self.waiting.push_back(pull);
        }
    }

    /// Brings to the front the next pull whose reader has room, for a consumer without a priority policy.
    #[inline]
    pub fn choose_in_turn(
        &mut self,
        cx: &mut ConsumerContext<'_>,
        subscribers: &mut impl Subscribers,
    ) -> Result<(), Stop> {
        for _ in 0..self.waiting.len() {
            let pull = &self.waiting[0];
            match pull.readiness(cx.stream.account, subscribers) {
                Readiness::NoInterest => _ = self.waiting.pop_front(),
                _ if pull.has_expired(cx.now()) => self.end_first(cx, PullEnd::Timeout),
                Readiness::Ready => return Ok(()),
                Readiness::Busy => self.waiting.rotate_left(1),
            }
        }
        Err(if self.waiting.is_empty() { Stop::Idle } else { Stop::Paced })
    }

    /// Brings to the front the pull that the policy chooses. `pending` and `ack_pending` are the consumer's backlog.
    pub fn choose_by_priority(
        &mut self,
        cx: &mut ConsumerContext<'_>,
        subscribers: &mut impl Subscribers,
        policy: PriorityPolicy,
        pending: u64,
        ack_pending: u64,
    ) -> Result<(), Stop> {
        let (mut place, mut busy_rank, pin) = (0, None, self.pin().map(|pin| pin.id));
        while let Some(pull) = self.waiting.get(place) {
            cx.store().charge(PULL_COST);
            let priority = &pull.priority;
            let is_eligible = match policy {
                PriorityPolicy::Overflow => priority.is_met_by(pending, ack_pending),
                PriorityPolicy::PinnedClient => priority.pin == pin,
                // A reader that is only slow keeps its precedence.
                PriorityPolicy::Prioritized | PriorityPolicy::None => {
                    busy_rank.is_none_or(|rank| rank == priority.rank())
                }
            };
            if pull.has_expired(cx.now()) {
                self.end(cx, place, PullEnd::Timeout);
            } else if priority.pin.is_some() && priority.pin != pin {
                self.end(cx, place, PullEnd::WrongPinId);
            } else if !is_eligible {
                place += 1;
            } else {
                match pull.readiness(cx.stream.account, subscribers) {
                    Readiness::NoInterest => _ = self.waiting.remove(place),
                    Readiness::Busy => {
                        busy_rank = Some(priority.rank());
                        place += 1;
                    }
                    Readiness::Ready => {
                        let pull = self.waiting.remove(place).expect("the pull was just looked at");
                        self.waiting.push_front(pull);
                        return Ok(());
                    }
                }
            }
        }
        Err(if busy_rank.is_some() { Stop::Paced } else { Stop::Declined })
    }

    /// Counts a delivery to the first pull, which then ends or makes way for the others of its priority.
    #[inline]
    pub fn count_delivery(&mut self, cx: &mut ConsumerContext<'_>, policy: PriorityPolicy, size: u64) {
        if self.waiting[0].count_delivery(cx.now(), size) {
            self.waiting[0].complete(cx);
            self.waiting.pop_front();
        } else if self.waiting.len() > 1
            && let Some(pull) = self.waiting.pop_front()
        {
            self.push(policy, pull);
        }
    }

    fn end(&mut self, cx: &mut ConsumerContext<'_>, place: usize, why: PullEnd) {
        if let Some(pull) = self.waiting.remove(place) {
            pull.end(cx, why);
        }
    }

    pub fn end_first(&mut self, cx: &mut ConsumerContext<'_>, why: PullEnd) {
        self.end(cx, 0, why);
    }

    fn end_all_that(&mut self, cx: &mut ConsumerContext<'_>, why: PullEnd, must_end: impl Fn(&Pull) -> bool) {
        self.waiting.retain(|pull| {
            let ends = must_end(pull);
            if ends {
                pull.end(cx, why);
            }
            !ends
        });
    }

    /// Returns whether any pull had expired.
    pub fn end_expired(&mut self, cx: &mut ConsumerContext<'_>) -> bool {
        let (now, len_before) = (cx.now(), self.len());
        self.end_all_that(cx, PullEnd::Timeout, |pull| pull.has_expired(now));
        self.len() < len_before
    }

    /// Ends the `no_wait` pulls, now that the consumer has nothing more for them.
    pub fn end_no_wait(&mut self, cx: &mut ConsumerContext<'_>) {
        self.waiting.retain(|pull| {
            if pull.ends_when_drained() {
                cx.send_status(pull.inbox(), status::NO_MESSAGES);
            }
            !pull.ends_when_drained()
        });
    }

    /// Forgets the pulls whose inboxes have no subscriber any more.
    pub fn forget_abandoned(&mut self, cx: &mut ConsumerContext<'_>) {
        self.waiting.retain(|pull| {
            let (account, subject) = pull.subscription(cx.stream.account);
            cx.shard.has_interest(account, subject)
        });
    }

    /// Whether a `no_wait` pull has had nothing for so long that it is owed a heartbeat.
    pub fn has_silent_no_wait(&self, now: SteadyTime) -> bool {
        self.waiting.iter().any(|pull| pull.ends_when_drained() && pull.is_owed_heartbeat(now))
    }

    /// The inboxes to send a heartbeat to now.
    pub fn poll_heartbeats(&mut self, now: SteadyTime) -> impl Iterator<Item = &[u8]> {
        self.waiting.iter_mut().filter_map(move |pull| pull.poll_heartbeat(now).then(|| Pull::inbox(pull)))
    }

    /// Keeps the pulls, and the pin if it still applies, through an update of the consumer.
    pub fn follow_config(&mut self, old: &ConsumerConfig, new: &ConsumerConfig) {
        let pins = new.priority_policy == PriorityPolicy::PinnedClient;
        self.pin.take_if(|pin| !pins || !new.priority_groups.contains(&pin.group));
        for Pull { priority, .. } in &mut self.waiting {
            let name = priority.group.map(|place| &old.priority_groups[place as usize]);
            priority.group = new.priority_groups.iter().position(|group| Some(group) == name).map(|place| place as u32);
        }
        if new.priority_policy == PriorityPolicy::Prioritized {
            self.waiting.make_contiguous().sort_by_key(|pull| pull.priority.rank());
        }
    }

    #[inline]
    pub fn pin(&self) -> Option<&Pin> {
        self.pin.as_deref()
    }

    /// Whether no client is pinned, and that of the first pull could be.
    pub fn first_needs_pin(&self) -> bool {
        self.pin.is_none() && self.first().is_some_and(|pull| pull.priority.group.is_some())
    }

    /// Pins the client of the first pull, and ends the pulls of those that were pinned before it.
    #[cold]
    pub fn pin_first(&mut self, cx: &mut ConsumerContext<'_>, config: &ConsumerConfig) {
        let group = config.priority_groups[self.waiting[0].priority.group.unwrap_or(0) as usize].clone();
        let id = PinId::new(&cx.shard.random_name(PinId::LEN));
        let (account, stream, consumer) = (cx.stream.account_name, cx.stream_name(), &config.name);
        cx.advise(&Advisory::Pinned { account, stream, consumer, group: &group, pinned_id: id.as_str() });
        let expires_at = cx.now().saturating_add(config.priority_timeout);
        self.pin = Some(Box::new(Pin { id, group, since: cx.time_of_day(), expires_at }));
        self.end_all_that(cx, PullEnd::WrongPinId, |pull| pull.priority.pin.is_some());
        self.waiting[0].priority.pin = Some(id);
        cx.set_timer(Some(expires_at));
    }

    /// Puts off the end of the pin if a new pull has `claimed` it. Returns false if the pull claims another client's place.
    pub fn renew_pin(&mut self, cx: &mut ConsumerContext<'_>, config: &ConsumerConfig, claimed: Option<PinId>) -> bool {
        let Some((pin, claimed)) = self.pin.as_mut().zip(claimed) else { return true };
        if claimed == pin.id {
            pin.expires_at = cx.now().saturating_add(config.priority_timeout);
            cx.set_timer(Some(pin.expires_at));
        }
        claimed == pin.id
    }

    /// Unpins a client that has not pulled for `priority_timeout`.
    pub fn expire_pin(&mut self, cx: &mut ConsumerContext<'_>, config: &ConsumerConfig) {
        if let Some(pin) = self.pin.take_if(|pin| pin.expires_at <= cx.now()) {
            self.unpin(cx, config, &pin.group, "timeout");
        }
    }

    pub fn unpin(&mut self, cx: &mut ConsumerContext<'_>, config: &ConsumerConfig, group: &str, reason: &str) {
        self.pin = None;
        let (account, stream, consumer) = (cx.stream.account_name, cx.stream_name(), &config.name);
        cx.advise(&Advisory::Unpinned { account, stream, consumer, group, reason });
        cx.wake();
    }
}
