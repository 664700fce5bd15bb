//! A push consumer delivers while somebody subscribes to its deliver subject, as fast as flow control allows.
//!
//! With `ack_policy: flow_control`, which mirrors and sources use, an answer to flow control is also an ack.

mod deliver_subjects;
mod pace;

pub use self::deliver_subjects::DeliverSubjects;
pub(super) use self::pace::Push;
use super::{Consumer, ConsumerContext, Step, Stop};
use crate::base::ids::{ConnAddr, StreamSeq};
use crate::jetstream::api::AckPolicy;
use crate::jetstream::api::message::source_wire::Delivered;
use crate::jetstream::api::message::status;
use crate::jetstream::context::{Readiness, Subscribers};
use crate::jetstream::output::{OutputKind, Parts};
use crate::protocol::Message;
use crate::store::Wait;

/// The random characters that end the reply subject of a flow-control request.
const FLOW_TOKEN_LEN: usize = 4;

/// A reader's answer to a flow-control request.
pub struct FlowAnswer<'a> {
    subject: &'a [u8],
    /// The last message that the answer acknowledges, if it acknowledges any that was unsettled.
    acks_until: Option<StreamSeq>,
}

impl Consumer {
    /// Whether this is a push consumer whose deliver subject had a subscriber when it last looked.
    pub fn is_bound(&self) -> bool {
        self.push.is_bound()
    }

    /// Looks for a subscriber to the deliver subject. Call when one may have come or gone.
    pub fn refresh_subscriber(&mut self, cx: &mut ConsumerContext<'_>) {
        let (subject, group) = (&self.config.deliver_subject, &self.config.deliver_group);
        let find = || cx.stream.deliver_subjects.find_subscriber(cx.shard, subject, group);
        let subscriber = self.config.is_push().then(find).flatten();
        if self.push.is_bound() == subscriber.is_some() {
            return self.push.replace_subscriber(subscriber);
        }
        self.push.bind(cx.now(), subscriber);
        self.active_at = cx.now();
        cx.set_timer(self.deadline());
        cx.wake();
    }

    /// Whether the deliver subject can take a message now.
    #[inline]
    pub(super) fn check_subscriber(
        &mut self,
        cx: &mut ConsumerContext<'_>,
        subscribers: &mut impl Subscribers,
        subscriber: ConnAddr,
    ) -> Result<(), Stop> {
        match subscribers.readiness(cx.stream.account, self.config.deliver_subject.as_bytes(), subscriber) {
            Readiness::Ready => Ok(()),
            Readiness::Busy => Err(Stop::Paced),
            Readiness::NoInterest => {
                self.refresh_subscriber(cx);
                Err(Stop::Paced)
            }
        }
    }

    pub(super) fn flow_control_prefix(&self, stream: &str) -> String {
        format!("$JS.FC.{stream}.{}.", self.name())
    }

    #[inline]
    pub(super) fn count_for_flow_control(&mut self, cx: &mut ConsumerContext<'_>, size: u64) {
        self.push.count_unanswered(size);
        if self.push.needs_request() || self.wants_acks_now() {
            self.request_flow_answer(cx);
        }
    }

    fn request_flow_answer(&mut self, cx: &mut ConsumerContext<'_>) {
        let reply = self.flow_control_prefix(cx.stream_name()) + &cx.shard.random_name(FLOW_TOKEN_LEN);
        let (destination, headers) = (self.config.deliver_subject.as_bytes(), status::FLOW_CONTROL);
        cx.send(OutputKind::Publish, Parts { destination, reply: reply.as_bytes(), headers, ..Parts::default() });
        self.push.handle_request(reply);
    }

    /// Reads an answer once, for all the calls of [`Consumer::handle_flow_answer`] that it takes.
    pub fn read_flow_answer<'a>(&self, message: &Message<'a>) -> FlowAnswer<'a> {
        let is_ack =
            self.config.ack_policy == AckPolicy::FlowControl && self.push.open_request() == Some(message.subject);
        let until = is_ack.then(|| StreamSeq(Delivered::read(message.headers()).stream_seq));
        let settles_any = |until: &StreamSeq| self.progress.oldest_unsettled().is_some_and(|oldest| oldest <= *until);
        FlowAnswer { subject: message.subject, acks_until: until.filter(settles_any) }
    }

    /// Settles what the answer acknowledges, and then opens the window.
    pub fn handle_flow_answer(&mut self, cx: &mut ConsumerContext<'_>, answer: &FlowAnswer<'_>) -> Result<Step, Wait> {
        if let Some(until) = answer.acks_until
            && let Some(step) = self.settle_oldest(cx, until)?
        {
            return Ok(step);
        }
        self.push.handle_answer(answer.subject);
        // A reader that confirms nothing is asked again with the next heartbeat, and not in a loop.
        if self.push.needs_request() || answer.acks_until.is_some() && self.wants_acks_now() {
            self.request_flow_answer(cx);
        }
        cx.wake();
        Ok(Step { removal: None, is_done: true })
    }

    /// Before a heartbeat to a mirror or a source, checks that it is still there and asks for the acks that it owes.
    pub(super) fn prepare_push_heartbeat(&mut self, cx: &mut ConsumerContext<'_>) {
        if !self.config.feeds_a_copy() && self.config.ack_policy != AckPolicy::FlowControl {
            return;
        }
        // A stream that unsubscribes sends no notice, as a client does.
        self.refresh_subscriber(cx);
        if self.push.is_bound() && self.is_owed_acks() {
            self.request_flow_answer(cx);
        }
    }

    /// Whether to ask the reader how far it has stored the messages, without waiting for a heartbeat.
    #[inline]
    fn wants_acks_now(&self) -> bool {
        let is_drained = || self.config.sourcing && self.undelivered_count() == 0;
        let is_half_full = || self.progress.pending().len() as i64 * 2 >= self.config.max_ack_pending;
        self.is_owed_acks() && (is_half_full() || is_drained())
    }

    #[inline]
    fn is_owed_acks(&self) -> bool {
        self.config.ack_policy == AckPolicy::FlowControl
            && self.push.open_request().is_none()
            && self.progress.pending().len() > 0
    }
}
