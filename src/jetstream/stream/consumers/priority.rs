//! Chooses among the pulls of a consumer with priority groups, and pins one client where its policy says so.

use super::delivery::Stop;
use crate::jetstream::api::PriorityPolicy;
use crate::jetstream::api::advisory::Advisory;
use crate::jetstream::api::consumer::priority::PinId;
use crate::jetstream::api::message::status::PullEnd;
use crate::jetstream::consumer::{ConsumerId, Pin};
use crate::jetstream::context::{Context, Readiness, Subscribers};
use crate::jetstream::stream::Stream;

impl Stream {
    /// Brings the pull that is to get the next message to the front. `pending` counts that message too.
    pub(super) fn choose_pull(
        &mut self,
        cx: &mut Context,
        subscribers: &mut impl Subscribers,
        id: ConsumerId,
        pending: u64,
    ) -> Result<(), Stop> {
        let (mut place, mut busy_rank) = (0, None);
        loop {
            let consumer = &mut self.consumers[id];
            let Some(pull) = consumer.pulls.get(place) else { break };
            self.store.charge(4);
            let (claim, pin) = (&pull.claim, consumer.pin.as_ref().map(|pin| pin.id));
            let is_eligible = match consumer.config.priority_policy {
                PriorityPolicy::Overflow => claim.is_met_by(pending, consumer.progress.pending().len() as u64),
                PriorityPolicy::PinnedClient => claim.pin == pin,
                // A reader that is only slow keeps its precedence.
                _ => busy_rank.is_none_or(|rank| rank == claim.rank()),
            };
            let end = if pull.has_expired(cx.now) {
                Some(PullEnd::Timeout)
            } else if claim.pin.is_some() && claim.pin != pin {
                Some(PullEnd::WrongPinId)
            } else if !is_eligible {
                place += 1;
                continue;
            } else {
                let (account, inbox) = pull.interest(self.address.account);
                match subscribers.readiness(account, inbox, pull.reader) {
                    Readiness::NoInterest => None,
                    Readiness::Busy => {
                        (place, busy_rank) = (place + 1, Some(claim.rank()));
                        continue;
                    }
                    Readiness::Ready => {
                        consumer.pulls.remove(place).into_iter().for_each(|pull| consumer.pulls.push_front(pull));
                        return Ok(());
                    }
                }
            };
            consumer.pulls.remove(place).zip(end).inspect(|(pull, end)| self.end_pull(cx, pull, *end));
        }
        Err(if busy_rank.is_some() { Stop::Paced } else { Stop::Declined })
    }

    /// Pins the client of the first pull, and ends the pulls of those that were pinned before it.
    #[cold]
    pub(super) fn pin_first(&mut self, cx: &mut Context, id: ConsumerId) {
        let consumer = &mut self.consumers[id];
        let group = consumer.config.priority_groups[consumer.pulls[0].claim.group.unwrap_or(0) as usize].clone();
        let pin_id = PinId::new(&cx.random_name(PinId::LEN));
        let advisory = Advisory::Pinned {
            account: &self.js_account.name,
            stream: &self.config.name,
            consumer: &consumer.config.name,
            group: &group,
            pinned_id: pin_id.as_str(),
        };
        cx.advise(&mut self.outbox, self.store.required(), &advisory);
        let mut pulls = std::mem::take(&mut consumer.pulls);
        let expires_at = cx.now.saturating_add(consumer.config.priority_timeout);
        consumer.pin = Some(Box::new(Pin { id: pin_id, group, since: cx.time_of_day(), expires_at }));
        pulls.retain(|pull| pull.claim.pin.inspect(|_| self.end_pull(cx, pull, PullEnd::WrongPinId)).is_none());
        pulls[0].claim.pin = Some(pin_id);
        self.consumers[id].pulls = pulls;
        self.consumers.wake_by(id, expires_at);
    }

    pub(super) fn unpin(&mut self, cx: &mut Context, id: ConsumerId, group: &str, reason: &str) {
        self.consumers[id].pin = None;
        let (account, stream, consumer) = (&self.js_account.name, &self.config.name, &self.consumers[id].config.name);
        let advisory = Advisory::Unpinned { account, stream, consumer, group, reason };
        cx.advise(&mut self.outbox, self.store.required(), &advisory);
        self.consumers.wake(id);
    }
}
